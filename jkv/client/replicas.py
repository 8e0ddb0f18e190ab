"""A client's connections to its servers. Tracks which of them are up, and retries failed calls."""

import asyncio
import contextlib
import functools
import logging
import random
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from jkv.client.forks import forked, refuse_if_forked
from jkv.client.options import ClientOptions
from jkv.client.routing import send_with_overflow
from jkv.client.security import authorization, channel_credentials
from jkv.errors import Error, InvalidConfig, Unavailable
from jkv.protocol import statuses
from jkv.protocol.limits import BATCH_WINDOW
from jkv.v1 import inference_pb2 as pb
from jkv.v1.inference_pb2_grpc import InferenceServiceStub

log = logging.getLogger(__name__)
T = TypeVar("T")

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    # A machine that crashes does not close its sockets, so only an unanswered ping reveals the loss.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_reconnect_backoff_ms": 2_000,
    "grpc.use_local_subchannel_pool": 1,
}
_PROBE_SECONDS, _PROBE_PAUSE = 20, 0.25
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Replica:
    """One server. It counts as up while it has `info`, which a probe sets and a failed call clears."""

    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.address, self._credentials = address, credentials
        self.load = 0
        self.info: pb.GetModelInfoResponse | None = None
        self.problem: Error | None = None
        self.probe: asyncio.Task[None] | None = None
        self.probe_after = 0.0

    @functools.cached_property
    def channel(self) -> grpc.aio.Channel:
        """Made on first use, since it belongs to the running event loop."""
        options = list(_CHANNEL_OPTIONS.items())
        if self._credentials:
            return grpc.aio.secure_channel(self.address, self._credentials, options)
        return grpc.aio.insecure_channel(self.address, options)

    @functools.cached_property
    def stub(self) -> InferenceServiceStub:
        return InferenceServiceStub(self.channel)

    @property
    def capacity(self) -> int:
        return min(BATCH_WINDOW, self.info.limits.max_requests) if self.info else 0

    def mark_down(self, problem: Error) -> None:
        if not self.problem and problem.retryable:
            log.warning("%s", problem)
        self.info, self.problem, self.probe_after = None, problem, time.monotonic() + _PROBE_PAUSE


class Replicas:
    """Servers of one model. It belongs to the event loop that first uses it."""

    def __init__(self, servers: str | Sequence[str], api_key: str | None, options: ClientOptions) -> None:
        addresses = list(dict.fromkeys([servers] if isinstance(servers, str) else servers))
        if not addresses:
            raise InvalidConfig("a client needs at least one server")
        for address in addresses:
            if not re.fullmatch(r"[^\s/,]+:\d{1,5}", str(address)):
                raise InvalidConfig(f"a server is given as HOST:PORT, not {str(address)[:100]!r}")
        credentials = channel_credentials(options)
        self.all = [Replica(address, credentials) for address in addresses]
        self.metadata = tuple(authorization(api_key).items())
        self.max_in_flight = options.max_in_flight or BATCH_WINDOW * len(addresses)
        self._in_flight = asyncio.Semaphore(self.max_in_flight)
        self._limited_by_servers = not options.max_in_flight
        self._calls, self._turn, self._freed = 0, asyncio.Lock(), asyncio.Event()
        self._retry_seconds = options.retry_seconds
        self._first_model: tuple[str, tuple[str, int]] | None = None  # the first to answer, and its model
        self._closed = False

    async def call(self, method: str, request: Any, prefix: bytes = b"") -> Any:
        """Makes a unary call, with retries, on the replica that `prefix` is routed to."""

        async def attempt(_: list[Replica]) -> Any:
            async with self._server_capacity():  # That wait may be long, so check again which are up.
                return await send_with_overflow(
                    await self._replicas_up(), prefix, lambda to: self.call_on(to, method, request)
                )

        refuse_if_forked()
        async with self._in_flight:
            return await self.retry(attempt)

    async def call_on(self, replica: Replica, method: str, request: Any, timeout: float | None = None) -> Any:
        with self._using(replica):
            return await getattr(replica.stub, method)(request, metadata=self.metadata, timeout=timeout)

    @contextlib.asynccontextmanager
    async def stream(
        self, request: pb.GenerateStreamRequest, prefix: bytes
    ) -> AsyncIterator[tuple[Any, Callable[[], Awaitable[Any]]]]:
        """Gives the first message and a function that reads the next. It retries only until the first."""

        async def start(replica: Replica) -> tuple[Any, Any, contextlib.ExitStack]:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._using(replica))
                call = replica.stub.GenerateStream(request, metadata=self.metadata)
                stack.callback(call.cancel)
                return call, await call.read(), stack.pop_all()

        refuse_if_forked()
        async with self._in_flight:
            call, first, stack = await self.retry(lambda up: send_with_overflow(up, prefix, start))
            with stack:
                yield first, call.read

    async def retry(self, attempt: Callable[[list[Replica]], Awaitable[T]], on: type[Error] = Error) -> T:
        """Calls `attempt` with the replicas that are up, and again after a retryable error of type `on`."""
        refuse_if_forked()
        seconds_left, pause = self._retry_seconds, _FIRST_PAUSE
        while True:
            since = time.monotonic()
            try:
                up = await self._replicas_up()
                # Only waiting counts against retry_seconds, so the clock stops while the attempt runs.
                seconds_left, since = seconds_left - (time.monotonic() - since), 0.0
                return await attempt(up)
            except on as error:
                seconds_left -= time.monotonic() - since if since else 0
                if not error.retryable or seconds_left <= 0 or self._closed:
                    raise
            sleep = min(random.uniform(pause / 2, pause), seconds_left)
            await asyncio.sleep(sleep)
            seconds_left, pause = seconds_left - sleep, min(2 * pause, _LONGEST_PAUSE)

    async def close(self) -> None:
        self._closed = True
        if forked():  # the connections are the parent's
            return
        for replica in self.all:
            if "channel" in vars(replica):
                await replica.channel.close()
            if replica.probe:
                await asyncio.wait([replica.probe])

    @contextlib.asynccontextmanager
    async def _server_capacity(self) -> AsyncIterator[None]:
        """Waits until the replicas that are up would accept one more of our calls.

        Streams are not counted, because an unread stream would block its reader's other calls for ever.
        """
        async with self._turn:
            while (
                self._limited_by_servers and 0 < sum(replica.capacity for replica in self.all) <= self._calls
            ):
                self._freed.clear()
                await self._freed.wait()
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._freed.set()

    async def _replicas_up(self) -> list[Replica]:
        if self._closed:
            raise Unavailable("the client is closed")
        for replica in self.all:
            if not (replica.info or replica.probe) and replica.probe_after <= time.monotonic():
                replica.probe = asyncio.create_task(self._probe(replica))
        # A replica that has failed before is waited for only if none is up, so a dead one delays no call.
        none_up = not any(replica.info for replica in self.all)
        if probes := [each.probe for each in self.all if each.probe and (none_up or not each.problem)]:
            await asyncio.wait(probes)
        problems = [replica.problem for replica in self.all if replica.problem]
        if permanent := [problem for problem in problems if not problem.retryable]:
            raise InvalidConfig(str(permanent[0]))
        if up := [replica for replica in self.all if replica.info]:
            return up
        raise Unavailable("; ".join(map(str, problems[:3])))

    async def _probe(self, replica: Replica) -> None:
        try:
            info = await self.call_on(replica, "GetModelInfo", pb.GetModelInfoRequest(), _PROBE_SECONDS)
            with self._using(replica):  # a server that is draining still describes its model
                health = await HealthStub(replica.channel).Check(HealthCheckRequest(), timeout=_PROBE_SECONDS)
            if health.status != HealthCheckResponse.SERVING:
                raise Unavailable(f"{replica.address} is not ready")
            model = info.fingerprint, info.max_model_len
            first, expected = self._first_model = self._first_model or (replica.address, model)
            if model != expected:
                raise InvalidConfig(f"its model, options or max_model_len differ from those that {first} had")
            replica.info, replica.problem = info, None
            self._freed.set()
        except InvalidConfig as error:  # a wrong key or model, which waiting does not cure
            replica.mark_down(InvalidConfig(f"{replica.address}: {error}"))
        except Error as error:
            replica.mark_down(error if error.retryable else Unavailable(f"{replica.address}: {error}"))
        finally:
            replica.probe = None

    @contextlib.contextmanager
    def _using(self, replica: Replica) -> Iterator[None]:
        """Counts a call towards a replica's load, and turns its failure into a jkv error."""
        if self._closed:
            raise Unavailable("the client is closed")
        replica.load += 1
        try:
            yield
        except grpc.aio.AioRpcError as failure:
            error = statuses.error_from_status(failure.code(), failure.details() or "")
            # Our requests have no id to be aborted by, so CANCELLED comes from a server that is stopping.
            if isinstance(error, Unavailable | statuses.Aborted):
                error = Unavailable(f"{replica.address} is unavailable: {error}")
                replica.mark_down(error)
            raise error from None
        except asyncio.CancelledError:
            if self._closed and not ((task := asyncio.current_task()) and task.cancelling()):
                raise Unavailable("the client is closed") from None
            raise
        finally:
            replica.load -= 1
