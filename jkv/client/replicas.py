"""A client's servers: which are up, which takes a request, and when to try again."""

import asyncio
import contextlib
import functools
import hashlib
import logging
import os
import random
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from jkv.client.options import ClientOptions
from jkv.client.security import authorization, channel_credentials
from jkv.errors import Error, InvalidConfig, Overloaded, Unavailable
from jkv.protocol import protobuf
from jkv.protocol.limits import BATCH_WINDOW
from jkv.v1 import inference_pb2 as pb
from jkv.v1.inference_pb2_grpc import InferenceServiceStub

log = logging.getLogger(__name__)
T = TypeVar("T")

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    # A machine that is lost closes no socket, so only a ping finds it out.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_reconnect_backoff_ms": 2_000,
    "grpc.use_local_subchannel_pool": 1,
}
_PROBE_SECONDS, _PROBE_PAUSE = 20, 0.25
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
# A prefix leaves its replica when that has more than this many times the mean load, plus some slack.
_IMBALANCE, _SLACK = 1.25, 8


@functools.cache
def _grpc_process() -> int:
    """The process that first made a call. gRPC's threads and connections stay behind in it at a fork."""
    return os.getpid()


def forked() -> bool:
    return _grpc_process() != os.getpid()


def refuse_if_forked() -> None:
    if forked():
        raise InvalidConfig(
            "this process was forked after a client was used, and gRPC does not survive that; "
            'fork before the first call, or start processes with multiprocessing\'s "spawn"'
        )


class Replica:
    """One server. It is up, and has `info`, from a probe's answer until a call finds it gone."""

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

    def lose(self, problem: Error) -> None:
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
        self._room = asyncio.Semaphore(self.max_in_flight)
        self._fits_servers = not options.max_in_flight
        self._calls, self._turn, self._freed = 0, asyncio.Lock(), asyncio.Event()
        self._retry_seconds = options.retry_seconds
        self._first: tuple[str, tuple[str, int]] | None = None  # who answered first, and with what model
        self._closed = False

    async def call(self, method: str, request: Any, prefix: bytes = b"") -> Any:
        """A unary call, on whichever replica suits."""

        async def attempt(_: list[Replica]) -> Any:
            async with self._place():  # the wait may be long, so see again which are up
                return await _spill(await self._up(), prefix, lambda to: self.call_on(to, method, request))

        refuse_if_forked()
        async with self._room:
            return await self.retry(attempt)

    async def call_on(self, replica: Replica, method: str, request: Any, timeout: float | None = None) -> Any:
        with self._using(replica):
            return await getattr(replica.stub, method)(request, metadata=self.metadata, timeout=timeout)

    @contextlib.asynccontextmanager
    async def stream(
        self, request: pb.GenerateStreamRequest, prefix: bytes
    ) -> AsyncIterator[tuple[Any, Callable[[], Awaitable[Any]]]]:
        """The first message, and a reader of the rest. Once there is a message, it is too late to retry."""

        async def start(replica: Replica) -> tuple[Any, Any, contextlib.ExitStack]:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._using(replica))
                call = replica.stub.GenerateStream(request, metadata=self.metadata)
                stack.callback(call.cancel)
                return call, await call.read(), stack.pop_all()

        refuse_if_forked()
        async with self._room:
            call, first, stack = await self.retry(lambda up: _spill(up, prefix, start))
            with stack:
                yield first, call.read

    async def retry(self, attempt: Callable[[list[Replica]], Awaitable[T]], on: type[Error] = Error) -> T:
        """Runs `attempt` on the replicas that are up, again and again while its failures may pass."""
        refuse_if_forked()
        patience, pause = self._retry_seconds, _FIRST_PAUSE
        while True:
            since = time.monotonic()
            try:
                up = await self._up()
                # Time spent running is not time spent waiting, however long a request runs.
                patience, since = patience - (time.monotonic() - since), 0.0
                return await attempt(up)
            except on as error:
                patience -= time.monotonic() - since if since else 0
                if not error.retryable or patience <= 0 or self._closed:
                    raise
            nap = min(random.uniform(pause / 2, pause), patience)
            await asyncio.sleep(nap)
            patience, pause = patience - nap, min(2 * pause, _LONGEST_PAUSE)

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
    async def _place(self) -> AsyncIterator[None]:
        """Waits until the replicas that are up would accept one more of our calls.

        Streams take no place: one that is not being read would hold up its reader's other calls for ever.
        """
        async with self._turn:
            while self._fits_servers and 0 < sum(replica.capacity for replica in self.all) <= self._calls:
                self._freed.clear()
                await self._freed.wait()
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._freed.set()

    async def _up(self) -> list[Replica]:
        if self._closed:
            raise Unavailable("the client is closed")
        for replica in self.all:
            if not (replica.info or replica.probe) and replica.probe_after <= time.monotonic():
                replica.probe = asyncio.create_task(self._probe(replica))
        # Only the first probe of each is always waited for, so that a dead replica holds up nothing.
        none_up = not any(replica.info for replica in self.all)
        if probes := [each.probe for each in self.all if each.probe and (none_up or not each.problem)]:
            await asyncio.wait(probes)
        problems = [replica.problem for replica in self.all if replica.problem]
        if lasting := [problem for problem in problems if not problem.retryable]:
            raise InvalidConfig(str(lasting[0]))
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
            first, expected = self._first = self._first or (replica.address, model)
            if model != expected:
                raise InvalidConfig(f"its model, options or max_model_len differ from those that {first} had")
            replica.info, replica.problem = info, None
            self._freed.set()
        except InvalidConfig as error:  # a wrong key or model, which waiting does not cure
            replica.lose(InvalidConfig(f"{replica.address}: {error}"))
        except Error as error:
            replica.lose(error if error.retryable else Unavailable(f"{replica.address}: {error}"))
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
            error = protobuf.error_from_status(failure.code(), failure.details() or "")
            # Our requests have no id to be aborted by, so CANCELLED comes from a server that is stopping.
            if isinstance(error, Unavailable | protobuf.Aborted):
                error = Unavailable(f"{replica.address} is unavailable: {error}")
                replica.lose(error)
            raise error from None
        except asyncio.CancelledError:
            if self._closed and not ((task := asyncio.current_task()) and task.cancelling()):
                raise Unavailable("the client is closed") from None
            raise
        finally:
            replica.load -= 1


def choose(up: Sequence[Replica], prefix: bytes) -> Replica:
    """The prefix's own replica by rendezvous hashing, which moves few prefixes when one comes or goes."""
    home = max(up, key=lambda replica: hashlib.blake2b(replica.address.encode() + prefix).digest())
    if home.load <= _IMBALANCE * sum(replica.load for replica in up) / len(up) + _SLACK:
        return home
    return min(up, key=lambda replica: replica.load)


async def _spill(up: list[Replica], prefix: bytes, send: Callable[[Replica], Awaitable[T]]) -> T:
    """Sends to the chosen replica and, while that is full, to the next of those that have not refused."""
    while True:
        replica = choose(up, prefix)
        try:
            return await send(replica)
        except Overloaded:
            if not (up := [each for each in up if each.info and each is not replica]):
                raise
