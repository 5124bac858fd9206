"""Builds and loads a language model's generators, and starts generations on them."""

import asyncio
import logging
from time import monotonic_ns

from duolane.backends.base import Device
from duolane.backends.catalog import KERNELS, SESSIONS
from duolane.backends.steps import BLOCK_TOKENS, MOST_SEQUENCES, GeneratorReport
from duolane.models.config.generation import GenerateConfig
from duolane.models.errors import BadConfig, BadInput, NotReady, Overloaded, UnsupportedModel
from duolane.server.build.builder import Builder
from duolane.server.build.cache import BuildCache
from duolane.server.build.messages import GENERATOR_FOLDER, BuildGenerator, BuiltGenerator
from duolane.server.deployments.generator import Generator, StepProfiler
from duolane.server.deployments.instance import Instance
from duolane.server.deployments.loaded_model import Deployment, LoadedModel
from duolane.server.deployments.residency import Residency
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.generations import Generation, Generations, Listener, Stream
from duolane.server.execution.pool import WorkerHandle, WorkerPool
from duolane.server.execution.refusals import as_ms
from duolane.server.scheduling.kv_cache import KvCache
from duolane.server.scheduling.sequences import StepRoute

# A cache that the config does not size takes at most this, and this part of the memory budget.
MOST_CACHE_BYTES = 1 << 30
CACHE_SHARE = 0.25

# A smaller cache is timed only at load, since timing would take the blocks that requests need.
SPARE_BLOCKS = 4 * MOST_SEQUENCES

log = logging.getLogger(__name__)


class Generators:
    def __init__(
        self,
        pool: WorkerPool,
        dispatcher: Dispatcher,
        builder: Builder,
        cache: BuildCache,
        residency: Residency,
    ) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._builder = builder
        self._cache = cache
        self._residency = residency
        self._generations = Generations(pool, dispatcher)
        self.most_cache_bytes = min(MOST_CACHE_BYTES, int(CACHE_SHARE * residency.budget_bytes))

    async def prepare(self, model: LoadedModel, config: GenerateConfig) -> None:
        """On our engine if it can take the graph, and otherwise on ONNX Runtime."""
        wanted, handles = model.facts.throughput_backend, self._pool.generation
        why = "The config sets backends.throughput to onnxruntime."
        if wanted != SESSIONS:
            try:
                planned = [(handle, handle.plan_device) for handle in handles if handle.plan_device]
                if not planned:
                    raise UnsupportedModel(self._pool.inventory.why_no_plan_device(KERNELS))
                for handle, device in planned:
                    await self._add(model, config, handle, device, None)
                return
            except UnsupportedModel as error:
                if wanted == KERNELS:
                    advice = "Set backends.throughput to auto or onnxruntime."
                    raise UnsupportedModel(f"{error} {advice}") from error
                why = str(error)
                log.warning("%s generates on ONNX Runtime: %s", model.label, why)
        for handle in handles:
            is_served = any(each.instance.handle is handle for each in model.generators)
            if handle.session_device and not is_served:
                await self._add(model, config, handle, handle.session_device, why)

    async def time_again(self, model: LoadedModel) -> None:
        for generator in model.generators:
            if generator.cache.blocks < SPARE_BLOCKS:
                continue
            if not await StepProfiler(self._dispatcher, model.id, generator).run():
                model.doubt_costs()

    async def start(
        self, deployment: Deployment, asked: Generation, arrived_ns: int, listener: Listener
    ) -> Stream:
        """Admit a generation, or raise why not. It waits only for a model that has left memory."""
        model = deployment.model
        _check(model.generators[0], asked)
        model.note_use()
        while not (routes := _open_routes(model)):
            await self._bring_back(model, asked, arrived_ns)
        if len(routes) < len(model.generators):
            self._residency.wake(model)
        return self._generations.start(deployment.id, routes, asked, arrived_ns, listener)

    async def _add(
        self,
        model: LoadedModel,
        config: GenerateConfig,
        handle: WorkerHandle,
        device: Device,
        fallback: str | None,
    ) -> None:
        job = BuildGenerator(
            str(model.facts.file),
            device,
            handle.compiler,
            config.context,
            config.cache_tokens,
            self.most_cache_bytes,
        )
        model.plans.keep_folder(folder := self._cache.folder(job))
        report = (await self._builder.run(job, folder, BuiltGenerator)).report
        self.check_cache(report)
        size_bytes = report.weight_bytes + report.cache_bytes
        await self._residency.make_room(size_bytes)
        runner = await handle.process.load(
            device, folder / GENERATOR_FOLDER, generator_bytes=size_bytes
        )
        await self.open(model, config, Instance(handle, device, runner), report, fallback)

    def check_cache(self, report: GeneratorReport) -> None:
        if report.cache_bytes > self._residency.budget_bytes:
            raise BadConfig(
                f"A cache of {report.blocks * BLOCK_TOKENS} tokens takes "
                f"{report.cache_bytes >> 20} MiB, which is over --memory-budget-mib. "
                "Lower generate.cache_tokens."
            )

    async def open(
        self,
        model: LoadedModel,
        config: GenerateConfig,
        instance: Instance,
        report: GeneratorReport,
        fallback: str | None = None,
    ) -> None:
        """Time a generator that has been loaded, and give it to the model."""
        generator = Generator(
            instance,
            report,
            config.context,
            model.facts.spec.precision,
            fallback,
            KvCache(report.blocks, BLOCK_TOKENS),
        )
        try:
            await StepProfiler(self._dispatcher, model.id, generator).run()
        except BaseException:
            generator.instance.unload()
            raise
        model.generators.append(generator)

    async def _bring_back(self, model: LoadedModel, asked: Generation, arrived_ns: int) -> None:
        if model.why_closed:
            raise NotReady(f"{model.label} cannot run. {model.why_closed}")
        if self._residency.is_kept_out(model):
            raise Overloaded(
                "The model has left memory, and those that are generating leave it no room "
                "(--memory-budget-mib). Retry later.",
                retry_after_ms=1000,
            )
        wakes = self._residency.wake(model)
        processes = [generator.instance.process for generator in model.generators]
        wait_ns = min(self._residency.wait_ns(model, process) for process in processes)
        allowed_ms = min(filter(None, (asked.first_token_ms, asked.deadline_ms)), default=0)
        ready_ms = as_ms(monotonic_ns() + wait_ns - arrived_ns)
        if 0 < allowed_ms < ready_ms and not asked.run_late:
            raise Overloaded(
                f"The model is being loaded again, which should take {as_ms(wait_ns):.0f} ms: it "
                "had left memory, or its worker is stuck or being replaced. Retry then.",
                predicted_ms=ready_ms,
                retry_after_ms=max(1, as_ms(wait_ns)),
            )
        tasks = [wakes[process] for process in processes if process in wakes]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


def _open_routes(model: LoadedModel) -> list[StepRoute]:
    routes = (generator.open_route() for generator in model.generators)
    return [] if model.why_closed else [route for route in routes if route]


def _check(generator: Generator, asked: Generation) -> None:
    vocabulary, room = generator.report.vocabulary, generator.cache_tokens
    if not asked.prompt:
        raise BadInput("The prompt has no tokens.")
    if min(asked.prompt) < 0 or max(asked.prompt) >= vocabulary:
        raise BadInput(f"The prompt's token ids must be from 0 to {vocabulary - 1}.")
    if len(asked.prompt) + asked.max_tokens - 1 > room:
        raise BadInput(
            f"The prompt's {len(asked.prompt)} tokens and an answer of {asked.max_tokens} need "
            f"more than the cache's {room}. Lower max_tokens, or raise generate.cache_tokens."
        )
