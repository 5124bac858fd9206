"""Builds every object once, serves, and takes them down again."""

import asyncio
import gc
import logging
from contextlib import AsyncExitStack, closing
from functools import partial

from duolane.backends.catalog import Catalog, OverlaySetup
from duolane.models.errors import DuolaneError
from duolane.models.importers.repository import Listed, list_repository
from duolane.server.background import Background
from duolane.server.build.builder import Builder
from duolane.server.build.cache import BuildCache
from duolane.server.config import Settings
from duolane.server.config.data_folder import DataFolder, open_data_folder, open_registry
from duolane.server.demo import serve_demo
from duolane.server.deployments.faults.quarantine import Quarantine
from duolane.server.deployments.faults.recovery import Recovery
from duolane.server.deployments.faults.supervisor import Supervisor
from duolane.server.deployments.loader import Loader
from duolane.server.deployments.maintenance import Upkeep
from duolane.server.deployments.planner import Planner
from duolane.server.deployments.residency import Residency
from duolane.server.deployments.sessions import Sessions
from duolane.server.deployments.versions.control import Lifecycle
from duolane.server.deployments.versions.replication import restore_and_follow
from duolane.server.deployments.versions.repository import ModelRepository, mount, until_warm
from duolane.server.deployments.versions.variants import Variants
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import open_stations
from duolane.server.execution.watchdog import keep_watch
from duolane.server.inference.door import Service
from duolane.server.inference.model import Submitter
from duolane.server.inference.preprocessing import Decoders
from duolane.server.protocols.dependencies import Context
from duolane.server.scheduling.occupancy import QueueLimits
from duolane.server.telemetry.metrics import Metrics
from duolane.server.telemetry.recorder import Reporter
from duolane.server.telemetry.server_metrics import monitoring
from duolane.server.transport.ports import Listeners

log = logging.getLogger(__name__)


async def serve(settings: Settings) -> None:
    """Until SIGINT or SIGTERM."""
    async with AsyncExitStack() as stack:
        listeners = stack.enter_context(closing(Listeners(settings)))
        folder = stack.enter_context(open_data_folder(settings.data_dir))
        registry = open_registry(folder, settings.store, settings.read_only)
        repository = settings.model_repository
        listed = list_repository(repository, settings.model_name) if repository else []
        catalog = Catalog(settings.threads, folder.cache, _overlay(settings))
        stations = await stack.enter_async_context(open_stations(catalog, settings))

        limits = QueueLimits(settings.max_queue, settings.max_queue_mib << 20)
        decoders = stack.enter_context(closing(Decoders(settings.threads, limits)))
        dispatcher = Dispatcher(stations, limits)
        metrics = Metrics(dispatcher)
        builder = Builder(catalog, dispatcher, settings, folder.staging)
        cache = BuildCache(folder.cache / "models", folder.staging)
        sessions = Sessions(stations, dispatcher)
        planner = Planner(dispatcher, builder, cache, sessions, settings)
        residency = Residency(stations, dispatcher, settings.memory_budget_mib << 20)
        loader = Loader(
            registry, stations, dispatcher, builder, cache, sessions, planner, residency, settings
        )
        stack.push_async_callback(loader.close)
        lifecycle = Lifecycle(registry, loader, metrics)
        if repository:
            models = ModelRepository(lifecycle, repository, settings.model_name, folder.staging)
            lifecycle.reread = models.reread
        reporter = Reporter(metrics)
        supervisor = Supervisor(stations, dispatcher, residency, lifecycle)
        stack.push_async_callback(supervisor.background.stop)
        quarantine = Quarantine(stations, dispatcher, residency, limits, settings)
        recovery = Recovery(dispatcher, residency, quarantine, limits)
        upkeep = Upkeep(
            lifecycle,
            dispatcher,
            builder,
            cache,
            sessions,
            planner,
            residency,
            quarantine,
            settings,
        )
        service = Service(lifecycle, Submitter(dispatcher, planner, recovery), reporter, decoders)
        chores = Background()
        stack.push_async_callback(chores.stop)
        chores.keep_running(partial(keep_watch, stations, dispatcher, settings))
        chores.keep_running(residency.keep_budget)
        context = Context(
            settings,
            folder.staging,
            registry,
            stations,
            lifecycle,
            metrics,
            service,
            dispatcher,
            builder,
            reporter,
            residency,
            supervisor,
            quarantine,
            recovery,
            upkeep,
            Variants(lifecycle, builder, dispatcher, stations, settings),
        )
        stack.enter_context(monitoring(context))

        used = (*stations.opencl.chosen, *stations.overlay.preferred, *stations.onnx_runtime.chosen)
        for device in used:
            log.info("Using %s on %s (%s).", device.backend, device.name, device.driver)
        await listeners.open(context, stack)
        # Requests make few cycles, and at the usual 700 they would be searched often.
        gc.set_threshold(20_000)
        # Loading does make some, which would pile up under that threshold.
        metrics.on_forget.append(lambda _: gc.collect(0))
        gc.freeze()  # or every full collection would walk the libraries, for tens of milliseconds
        starting = chores.start(_start(context, chores, folder, listed, listeners.url))
        try:
            await listeners.serve()
        finally:
            cache.is_frozen = True
            starting.cancel()
            await asyncio.wait([starting])
            await lifecycle.close()


def _overlay(settings: Settings) -> OverlaySetup:
    return OverlaySetup.of(
        settings.overlay_array,
        settings.overlay_memory_kib,
        settings.overlay_schedule,
        settings.overlay_binary,
    )


async def _start(
    context: Context, chores: Background, folder: DataFolder, listed: list[Listed], url: str
) -> None:
    await mount(context.lifecycle, listed, folder.staging)
    await restore_and_follow(context.registry, context.lifecycle, folder.cache)
    chores.keep_running(context.upkeep.run)
    if context.settings.demo:
        try:
            print(await serve_demo(context.lifecycle, context.builder, folder, url), flush=True)
        except (DuolaneError, OSError) as error:
            log.error("The demo could not be set up: %s", error)
    if not context.settings.ready_despite_failures:
        await until_warm(context.lifecycle)
    context.is_ready = not context.is_stopping
    log.info("Ready.")
