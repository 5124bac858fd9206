"""Has a plan built, loads it in a worker, and checks it there."""

import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from duolane.backends.catalog import KERNELS
from duolane.models.errors import DeviceFull, DuolaneError, UnsupportedModel, WorkerFailed
from duolane.server.build.builder import Builder, Urgency, read_result
from duolane.server.build.cache import BuildCache
from duolane.server.build.messages import Compile, Compiled
from duolane.server.build.plan_check import check_plan
from duolane.server.config import Settings
from duolane.server.deployments.instance import ANY_ROWS, Instance, Signature
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.plans import ModelFacts
from duolane.server.deployments.profiling import Profiler
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import WorkerHandle

# For a plan that the builder has not run. An emulated FPGA can take this long.
UNTIMED_NS = 10_000_000_000

# A smaller model's batch is mostly overhead, which a plan has more of than a session.
WORTH_BATCHING_BYTES = 1 << 20

log = logging.getLogger(__name__)


class Bound(NamedTuple):
    instance: Instance
    inputs: Path  # to time it with
    guess_ns: int


class PlanLoader:
    def __init__(
        self, dispatcher: Dispatcher, builder: Builder, cache: BuildCache, settings: Settings
    ) -> None:
        self._dispatcher = dispatcher
        self._builder = builder
        self._cache = cache
        self._settings = settings

    def cached(
        self,
        model: LoadedModel,
        signature: Signature,
        handle: WorkerHandle,
        tune: bool,
        for_batches: bool = False,
    ) -> Compiled | None:
        job = self._job(model, signature, handle, tune, for_batches)
        return read_result(self._cache.folder(job), Compiled)

    async def load(
        self,
        model: LoadedModel,
        signature: Signature,
        handle: WorkerHandle,
        urgency: Urgency,
        tune: bool,
        may_build: bool = True,
        for_batches: bool = False,
    ) -> Bound:
        """`for_batches` asks for a GPU's own plan for batches of the home shape."""
        job = self._job(model, signature, handle, tune, for_batches)
        model.plans.keep_folder(folder := self._cache.folder(job), signature)
        if not may_build and not await self._builder.is_whole(folder):
            raise UnsupportedModel("It is damaged.")
        was_cached = read_result(folder, Compiled) is not None
        if not tune and (earlier := self._cache.plan_to_share(job)):
            job = structs.replace(job, earlier=str(earlier))
        compiled = await self._builder.run(job, folder, Compiled, urgency)
        try:
            with model.pins.take():
                instance = await self._bind(model, handle, job, compiled)
        except (WorkerFailed, DeviceFull):
            raise  # keep the cached plan: it is sound, and may be in use
        except DuolaneError as error:
            self._cache.discard(folder)
            if not was_cached:
                raise
            if not may_build:
                raise UnsupportedModel(str(error)) from error
            log.warning("Compiling %s again: its cached plan failed: %s", model.label, error)
            return await self.load(model, signature, handle, urgency, tune, True, for_batches)
        if job.is_first or job.sequences:
            model.plans.set_reach(compiled.reach, compiled.pictures)
        return Bound(instance, folder / "inputs.npz", compiled.run_ns or UNTIMED_NS)

    def _job(
        self,
        model: LoadedModel,
        signature: Signature,
        handle: WorkerHandle,
        tune: bool,
        for_batches: bool,
    ) -> Compile:
        assert handle.plan_device
        facts, budget_mib = model.facts, self._settings.activation_mib
        names, sample = [t.name for t in facts.spec.inputs], facts.samples.get(signature)
        is_first = signature == facts.home
        sequences = facts.findings.sequences if is_first else None
        listed = facts.samples if sequences and facts.lists_shapes else ()
        position = names.index(sequences.packing.inputs[0]) if sequences else 0
        serves_both_lanes = is_first and handle.plan_device.kind != "gpu"
        return Compile(
            model=str(facts.file),
            device=handle.plan_device,
            compiler=handle.compiler,
            shapes=dict(zip(names, signature, strict=True)),
            sample=str(sample) if sample else None,
            host_nodes=facts.host_nodes,
            memory_budget_bytes=budget_mib << 20 if budget_mib else None,
            tune_s=(self._settings.tune_s or 1) if tune else 0,
            is_first=is_first and not for_batches,
            sequences=sequences,
            lengths=tuple(shapes[position][1] for shapes in listed),
            wants_rows=for_batches or (serves_both_lanes and _wants_rows(facts)),
        )

    async def _bind(
        self, model: LoadedModel, handle: WorkerHandle, job: Compile, compiled: Compiled
    ) -> Instance:
        folder, guess_ns = self._cache.folder(job), compiled.run_ns or UNTIMED_NS
        mapped = ((each.device, each.is_tuned) for each in model.plans.instances)
        is_shared = job.device.kind == "cpu" and (job.device, job.tune_s > 0) in mapped
        runner = await handle.process.load(job.device, folder / "plan", is_shared)
        instance = Instance(
            handle, job.device, runner, compiled.report, compiled.reach, job.tune_s > 0
        )
        instance.sizes = (ANY_ROWS if compiled.reach.any_rows else 1,)
        try:
            profiler = partial(Profiler, self._dispatcher, model.id, instance)
            await check_plan(folder, lambda trial: profiler(trial, guess_ns).run())
        except BaseException:
            instance.unload()
            raise
        return instance


def _wants_rows(facts: ModelFacts) -> bool:
    """Whether the plan should take a whole batch. This goes by sizes, so that caching is stable."""
    if not facts.findings.batching.enabled or facts.has_variable_shapes:
        return False
    is_large = (
        facts.throughput_backend == "auto" and facts.file.stat().st_size > WORTH_BATCHING_BYTES
    )
    return is_large or facts.throughput_backend == KERNELS
