"""Builds every object once, serves, and takes them down again."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager

import uvicorn

from duolane.backends.catalog import Catalog
from duolane.models.errors import DuolaneError, SetupError
from duolane.models.registry import Registry
from duolane.models.store.disk import DiskStore
from duolane.server.api.connection import Connection
from duolane.server.api.context import Context
from duolane.server.api.control import make_control_plane
from duolane.server.api.front import Front
from duolane.server.api.v2_grpc.server import GrpcServer
from duolane.server.config import Settings
from duolane.server.data_folder import DataFolder, open_data_folder
from duolane.server.decoders import Decoders
from duolane.server.demo import serve_demo
from duolane.server.engine.build_cache import BuildCache
from duolane.server.engine.builder import Builder
from duolane.server.engine.dispatcher import Dispatcher
from duolane.server.engine.lifecycle import Lifecycle
from duolane.server.engine.loader import Loader
from duolane.server.engine.planner import Planner
from duolane.server.engine.stations import open_stations
from duolane.server.metrics import Metrics
from duolane.server.scheduling.occupancy import QueueLimits
from duolane.server.service import Service

BACKLOG = 4096
DRAIN_S = 20
KEEP_ALIVE_S = 75  # longer than the usual load balancer's, so that it closes first

log = logging.getLogger(__name__)


async def serve(settings: Settings) -> None:
    """Until SIGINT or SIGTERM."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port, "--port"))
        if settings.grpc_port:  # gRPC binds its own socket, later, and would not say why it cannot
            _listen(settings.host, settings.grpc_port, "--grpc-port (0 is off)").close()
        folder = stack.enter_context(open_data_folder(settings.data_dir))
        registry = Registry(DiskStore(folder.store, folder.staging))
        catalog = Catalog(settings.threads, folder.cache)
        stations = await stack.enter_async_context(open_stations(catalog, settings.opencl_device))

        limits = QueueLimits(settings.max_queue, settings.max_queue_mib << 20)
        decoders = stack.enter_context(closing(Decoders(settings.threads, limits)))
        dispatcher = Dispatcher(stations, limits)
        metrics = Metrics(dispatcher)
        builder = Builder(catalog, dispatcher, settings, folder.staging)
        cache = BuildCache(folder.cache / "models")
        planner = Planner(stations, dispatcher, builder, cache, settings)
        loader = Loader(registry, stations, dispatcher, builder, cache, planner, settings)
        lifecycle = Lifecycle(registry, loader, planner, metrics)
        service = Service(lifecycle, dispatcher, planner, metrics, decoders)
        context = Context(settings, folder.staging, registry, stations, lifecycle, metrics, service)
        front = Front(service, make_control_plane(context), settings.max_body_mib << 20)

        url = _url(listener)
        for device in (*stations.opencl.chosen, *stations.onnx_runtime.chosen):
            log.info("Using %s on %s (%s).", device.backend, device.name, device.driver)
        log.info("Listening on %s. Models are kept in %s.", url, settings.data_dir)
        grpc = None
        if settings.grpc_port:
            address = _address(listener.getsockname()[0], settings.grpc_port)
            grpc = await stack.enter_async_context(GrpcServer(service, context, address))
            log.info("Listening for gRPC on %s.", address)
        gc.set_threshold(
            20_000
        )  # requests make few cycles, and at 700 they would be searched often
        gc.freeze()  # or every full collection would walk the libraries, for tens of milliseconds
        starting = asyncio.create_task(_start(context, cache, builder, folder, url))
        try:
            await _HttpServer(front, grpc, settings.max_body_mib << 20).serve([listener])
        finally:
            cache.is_frozen = True
            starting.cancel()
            await asyncio.wait([starting])
            await lifecycle.close()


async def _start(
    context: Context, cache: BuildCache, builder: Builder, folder: DataFolder, url: str
) -> None:
    await context.lifecycle.restore()
    cache.sweep()
    if context.settings.demo:
        try:
            print(await serve_demo(context.lifecycle, builder, folder, url), flush=True)
        except (DuolaneError, OSError) as error:
            log.error("The demo could not be set up: %s", error)
    context.is_ready = True
    log.info("Ready.")


class _HttpServer(uvicorn.Server):
    def __init__(self, front: Front, grpc: GrpcServer | None, max_frame_bytes: int) -> None:
        self._grpc = grpc
        super().__init__(
            uvicorn.Config(
                front,
                http=Connection,
                ws="websockets-sansio",
                ws_max_size=max_frame_bytes,
                ws_per_message_deflate=False,  # frames are compressed already
                lifespan="off",
                interface="asgi3",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE_S,
                timeout_graceful_shutdown=DRAIN_S,
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Both ports stop taking requests at once, and drain side by side."""
        draining = [self._grpc.drain(DRAIN_S)] if self._grpc else []
        await asyncio.gather(super().shutdown(sockets), *draining)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own raises the signal again on the way out, before we have cleaned up.
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self.handle_exit, number, None)
        yield


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise SetupError(
            f"Cannot listen on {host}:{port}: {cause}. Set --host or {flag}."
        ) from error


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{_address(host, port)}"


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
