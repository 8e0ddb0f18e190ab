"""A server's life: listen, load, serve, drain, stop."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Iterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jkv import ports
from jkv.errors import InvalidConfig
from jkv.options import EngineOptions
from jkv.server.gateway import Gateway, ServedLLM
from jkv.server.grpc_api import CHANNEL_OPTIONS, InferenceService
from jkv.server.metrics import Metrics
from jkv.server.options import ServerOptions
from jkv.server.process.backend import ProcessBackend
from jkv.server.process.engine_main import CLOSE_SECONDS, Launch, Loader
from jkv.server.security import Security
from jkv.v1 import inference_pb2, inference_pb2_grpc

log = logging.getLogger(__name__)

SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
READINESS, LIVENESS = "", "liveness"
# How long callers have to read their last messages.
_FAREWELL_SECONDS = 5


class _Listeners:
    """The open ports, and the health that they report."""

    def __init__(self, gateway: Gateway, security: Security) -> None:
        self._gateway, self._security, self._options = gateway, security, gateway.options
        self._health = health.aio.HealthServicer()
        self._grpc: list[grpc.aio.Server] = []
        self._http: tuple[Any, asyncio.Task[None]] | None = None

    async def report(self, serving: bool, *names: str) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in names:
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def start(self) -> None:
        await self.report(False, READINESS, SERVICE)
        await self.report(True, LIVENESS)
        options = self._options
        opened = [f"gRPC on {await self._start_grpc(options.port, probe=False)}"]
        if options.probe_port is not None:
            opened.append(f"probes on {await self._start_grpc(options.probe_port, probe=True)}")
        if options.http_port is not None:
            opened.append(f"HTTP on {self._start_http(options.http_port)}")
        log.info("listening: %s", ", ".join(opened))

    async def stop(self) -> None:
        waits: list[Any] = [server.stop(_FAREWELL_SECONDS) for server in self._grpc]
        if self._http:
            self._http[0].should_exit = True
            waits.append(self._http[1])
        await asyncio.gather(*waits)

    def _address(self, port: int) -> str:
        host = self._options.host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @contextlib.contextmanager
    def _binding(self, port: int) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            cause = ports.cause(error)
            try:  # gRPC does not say why it could not listen, so try again to hear it from the system
                ports.listen(self._options.host, port).close()
            except OSError as again:
                cause = ports.cause(again)
            raise InvalidConfig(f"cannot listen on {self._address(port)}: {cause}") from None

    async def _start_grpc(self, port: int, *, probe: bool) -> str:
        server = grpc.aio.server(options=list(CHANNEL_OPTIONS.items()))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        if not probe:
            inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceService(self._gateway), server)
            reflection.enable_server_reflection(
                [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
            )
        with self._binding(port):
            if probe or not self._security.grpc_credentials:
                port = server.add_insecure_port(self._address(port))
            else:
                port = server.add_secure_port(self._address(port), self._security.grpc_credentials)
        await server.start()
        self._grpc.append(server)
        return self._address(port)

    def _start_http(self, port: int) -> str:
        import uvicorn

        from jkv.server.http_api import application

        class Server(uvicorn.Server):
            capture_signals = contextlib.nullcontext  # type: ignore[assignment]  # draining is ours to do

        host, tls = self._options.host, self._security.ssl_context
        with self._binding(port):
            listener = ports.listen(host, port)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            application(self._gateway),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than clients and load balancers keep an idle connection
            timeout_graceful_shutdown=_FAREWELL_SECONDS,
        )
        config.load()
        config.ssl = tls
        server = Server(config)
        self._http = server, asyncio.create_task(server.serve([listener]))
        return self._address(listener.getsockname()[1])


async def _first(*futures: asyncio.Future[Any], seconds: float | None = None) -> None:
    await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)


async def _run(gateway: Gateway, listeners: _Listeners, signals: asyncio.Queue[None]) -> None:
    """Returns once no request should run any longer."""
    backend, options = gateway.backend, gateway.options
    asked = asyncio.create_task(signals.get())
    await _first(backend.ready, backend.stopped, asked)
    if asked.done() or backend.stopped.done():
        return
    if options.host_index:
        gateway.refuse(f"this is host {options.host_index} of a group; only host 0 takes requests")
        await listeners.report(True, READINESS)
        log.info("following host 0")
        await _first(backend.stopped, asked)
        if not backend.joined:  # so host 0 cannot be serving, and there is nothing to drain
            return
    else:
        gateway.open(await asyncio.to_thread(ServedLLM, backend))
        gc.freeze()  # or every full collection would walk the modules and the tokenizer while callers wait
        await listeners.report(True, READINESS, SERVICE)
        log.info("ready: %s on %s", gateway.name, backend.info.device)
        await _first(backend.stopped, asked)
    if backend.stopped.done():
        return

    gateway.refuse("the server is shutting down")
    await listeners.report(False, READINESS, SERVICE)
    log.info("draining for up to %g s; signal again to stop now", options.drain_seconds)
    ends: list[asyncio.Future] = [backend.stopped, asyncio.create_task(signals.get())]
    if options.host_index:  # host 0 needs the others until it has drained and saved its pages
        await _first(*ends, seconds=options.drain_seconds + CLOSE_SECONDS)
    else:
        await _first(*ends, asyncio.create_task(gateway.idle.wait()), seconds=options.drain_seconds)


async def _serve(launch: Launch, security: Security) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    metrics = Metrics()
    backend = ProcessBackend(launch, metrics)
    gateway = Gateway(
        launch.server.served_model_name or launch.model, launch.server, security, backend, metrics
    )
    listeners = _Listeners(gateway, security)
    try:
        await backend.connect()
        await listeners.start()
        await _run(gateway, listeners, signals)
        if error := backend.stopped.done() and backend.stopped.result():
            await listeners.report(False, LIVENESS)
            gateway.refuse(str(error))
            raise error
    finally:
        gateway.refuse(gateway.refusal or "the server is shutting down")
        await listeners.report(False, READINESS, SERVICE)
        gateway.end_all()
        backend.close()
        await asyncio.gather(listeners.stop(), backend.wait_closed())
    log.info("stopped")


def serve(model: str, options: EngineOptions, server: ServerOptions, *, load: Loader | None = None) -> None:
    """Serves until SIGTERM or SIGINT. Raises if the engine cannot start, dies or stalls."""
    security = Security(server)
    if server.profile_dir:
        try:
            server.profile_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidConfig(f"cannot make profile_dir {server.profile_dir}: {error.strerror}") from None
    formatter = next((handler.formatter for handler in logging.getLogger().handlers), None)
    asyncio.run(_serve(Launch(model, options, server, log.getEffectiveLevel(), formatter, load), security))
