"""Builds every object once, from the lowest layer up, serves, and takes them down again."""

import asyncio
import gc
import logging
from contextlib import AsyncExitStack, closing
from functools import partial

from duolane.backends.catalog import Catalog, OverlaySetup
from duolane.models.errors import DuolaneError
from duolane.models.importers.repository import list_repository
from duolane.server.admin.description import Describer
from duolane.server.background import Background
from duolane.server.build.builder import Builder
from duolane.server.build.cache import BuildCache
from duolane.server.config import Settings
from duolane.server.config.data_folder import open_data_folder, open_registry
from duolane.server.control_plane import make_control_plane
from duolane.server.dashboard.burst import Bursts
from duolane.server.dashboard.graphs import Graphs
from duolane.server.dashboard.history import History
from duolane.server.dashboard.machine import Machine
from duolane.server.demo import serve_demo
from duolane.server.deployments.faults.gpu_health import GpuHealth
from duolane.server.deployments.faults.quarantine import Quarantine
from duolane.server.deployments.faults.recovery import Recovery
from duolane.server.deployments.faults.supervisor import Supervisor
from duolane.server.deployments.generators import Generators
from duolane.server.deployments.loader import Loader
from duolane.server.deployments.maintenance import Maintenance
from duolane.server.deployments.planner import Planner
from duolane.server.deployments.residency import Residency
from duolane.server.deployments.sessions import SessionLoader
from duolane.server.deployments.sharding import ShardLoader
from duolane.server.deployments.versions.control import ModelControl
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.reconciler import Reconciler
from duolane.server.deployments.versions.replication import restore_and_follow
from duolane.server.deployments.versions.repository import ModelRepository, until_warm
from duolane.server.deployments.versions.variants import Variants
from duolane.server.deployments.versions.warming import Warmer
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import open_pool
from duolane.server.execution.watchdog import keep_watch
from duolane.server.inference.body_reader import BodyReader
from duolane.server.inference.call import Responder
from duolane.server.inference.door import Door
from duolane.server.inference.generation import GenerationServable
from duolane.server.inference.model import ModelServable
from duolane.server.inference.pipelines.servable import PipelineServable
from duolane.server.inference.preprocessing import Preprocessors
from duolane.server.inference.submitter import Submitter
from duolane.server.protocols.endpoints import BODY_MODULES, Endpoints
from duolane.server.protocols.native.stream import Streams
from duolane.server.protocols.oip.grpc.control import GrpcControl
from duolane.server.protocols.oip.grpc.service import GrpcService
from duolane.server.protocols.oip.repository import RepositoryLoads
from duolane.server.scheduling.occupancy import QueueLimits
from duolane.server.telemetry.generation_metrics import GenerationMetrics
from duolane.server.telemetry.logs import open_tracing
from duolane.server.telemetry.metrics import Metrics
from duolane.server.telemetry.readiness import Readiness
from duolane.server.telemetry.recorder import Recorder
from duolane.server.telemetry.server_metrics import ServerMetrics
from duolane.server.transport.budget import Budget
from duolane.server.transport.http import HttpConnection
from duolane.server.transport.http2.connection import Http2Connection
from duolane.server.transport.port import PortState
from duolane.server.transport.server import Endpoint, Listeners

log = logging.getLogger(__name__)


async def serve(settings: Settings) -> None:
    """Run the server until SIGINT or SIGTERM."""
    async with AsyncExitStack() as stack:
        listeners = stack.enter_context(closing(Listeners(settings)))
        folder = stack.enter_context(open_data_folder(settings.data_dir))
        registry = open_registry(folder, settings.store, settings.read_only)
        repository, listed = None, []
        if root := settings.model_repository:
            repository = ModelRepository(root, settings.model_name, folder.staging)
            listed = list_repository(root, settings.model_name)

        # Execution and building
        catalog = Catalog(settings.device_threads, folder.cache, _overlay(settings))
        pool = await stack.enter_async_context(open_pool(catalog, settings))
        limits = QueueLimits(settings.max_queue, settings.max_queue_mib << 20)
        dispatcher = Dispatcher(pool, limits)
        residency = Residency(pool, dispatcher, settings.memory_budget_mib << 20)
        builder = Builder(
            catalog, dispatcher, settings, folder.staging, residency.relieve_for_build
        )
        cache = BuildCache(folder.cache / "models", folder.staging)

        # Deployments
        sessions = SessionLoader(pool, dispatcher)
        planner = Planner(pool, dispatcher, builder, cache, sessions, settings)
        generators = Generators(pool, dispatcher, builder, cache, residency)
        shards = ShardLoader(pool, dispatcher, builder, cache, generators, residency)
        engines = sessions, planner, generators, shards
        loader = Loader(registry, dispatcher, builder, cache, *engines, residency, settings)
        stack.push_async_callback(loader.close)
        index = VersionIndex()
        warmer = Warmer(registry.blobs, loader, pool.inventory, index)
        reconciler = Reconciler(index, registry, warmer)
        control = ModelControl(index, reconciler, registry, warmer, repository)
        variants = Variants(control, warmer, builder, dispatcher, pool.inventory, settings)
        supervisor = Supervisor(pool, dispatcher, residency, reconciler)
        stack.push_async_callback(supervisor.background.stop)
        quarantine = Quarantine(pool, dispatcher, residency, limits, settings)
        recovery = Recovery(dispatcher, residency, quarantine, limits)
        maintenance = Maintenance(
            index, dispatcher, builder, cache, *engines, residency, quarantine, settings
        )

        # Telemetry
        readiness = Readiness()
        gpu_health = GpuHealth(pool, readiness.set_problem)
        stack.push_async_callback(gpu_health.background.stop)
        health = ServerMetrics(
            readiness, index, registry, supervisor, recovery, quarantine, maintenance, residency
        )
        paces = GenerationMetrics(index)
        metrics = Metrics(
            index, dispatcher, pool.workers, lambda: (*health.collect(), *paces.collect())
        )
        recorder = Recorder(index, metrics, settings.log_requests)
        if tracing := open_tracing(settings):
            recorder.ended.connect(stack.enter_context(closing(tracing)).trace)

        # Inference
        gate, budget = listeners.gate, Budget(settings.max_queue_mib << 20)
        reader = stack.enter_context(closing(BodyReader(settings, BODY_MODULES)))
        preprocessors = stack.enter_context(closing(Preprocessors(settings.threads, limits)))
        responder = Responder(recorder, metrics.api_errors)
        submitter = Submitter(dispatcher, planner, recovery)
        servable = ModelServable(dispatcher, submitter, preprocessors, responder)
        generating = GenerationServable(generators, preprocessors, responder, recorder, paces)
        pipelines = PipelineServable(dispatcher, submitter, preprocessors, responder)
        door = Door(
            gate, budget, index, reconciler, reader, servable, pipelines, generating, responder
        )

        # Protocols
        loads = RepositoryLoads(control, folder.staging, settings.max_upload_mib)
        control_plane = make_control_plane(
            *(gate, settings, folder, pool.inventory, readiness, metrics, maintenance),
            *(index, reconciler, control, warmer, variants, loads),
            Describer(index, variants, pool.inventory),
            History(recorder, dispatcher, index),
            Graphs(builder, folder.staging, settings.activation_mib),
            Machine(pool),
            Bursts(door, budget),
        )
        http, grpc = (PortState(settings, budget, metrics.api_errors, readiness) for _ in range(2))
        endpoints = Endpoints(gate, door, Streams(gate, door, index), control_plane)
        service = GrpcService(
            grpc, gate, door, GrpcControl(readiness, index, reconciler, control, loads)
        )

        async def load_models() -> None:
            await control.mount(listed)
            await restore_and_follow(registry, reconciler, folder.cache)
            background.repeat(maintenance.run)
            if settings.demo:
                try:
                    url = listeners.url
                    print(await serve_demo(index, control, builder, folder, url), flush=True)
                except (DuolaneError, OSError) as error:
                    log.error("The demo could not be set up: %s", error)
            if not settings.ready_despite_failures:
                await until_warm(index)
            readiness.set_ready()

        for device in pool.inventory.in_use:
            log.info("Using %s on %s (%s).", device.backend, device.name, device.driver)
        _tune_garbage_collection(index)
        background = Background()
        stack.push_async_callback(background.stop)
        background.repeat(partial(keep_watch, pool, dispatcher, settings))
        background.repeat(residency.keep_budget)
        await listeners.listen(
            Endpoint(http, partial(HttpConnection, http, endpoints.handle)),
            Endpoint(grpc, partial(Http2Connection, grpc, service.serve)),
        )
        loading = background.start(load_models())
        try:
            await listeners.serve(readiness)
        finally:
            cache.freeze()
            loading.cancel()
            await asyncio.wait([loading])
            await reconciler.close()


def _overlay(settings: Settings) -> OverlaySetup:
    return OverlaySetup.of(
        settings.overlay_array,
        settings.overlay_memory_kib,
        settings.overlay_schedule,
        settings.overlay_binary,
    )


def _tune_garbage_collection(index: VersionIndex) -> None:
    # Requests make few reference cycles, and the default of 700 would collect too often.
    gc.set_threshold(20_000)
    # Loading a model does make cycles, which would pile up under that threshold.
    index.model_deleted.connect(lambda _: gc.collect(0))
    gc.freeze()  # or every full collection would walk the libraries, for tens of milliseconds
