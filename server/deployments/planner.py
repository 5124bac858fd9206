"""The latency lane's plans: compiled, checked against ONNX Runtime, timed, tuned and evicted."""

import asyncio
import logging
from functools import partial
from pathlib import Path
from time import monotonic_ns

from duolane.models.errors import DuolaneError, UnsupportedModel, WorkerFailed
from duolane.models.processing.tensor_files import load_tensors
from duolane.server.background import Backoff, is_hopeless, is_temporary
from duolane.server.build.builder import Builder, Urgency, read_result
from duolane.server.build.cache import BuildCache
from duolane.server.build.messages import Compile, Compiled
from duolane.server.build.plan_check import check_plan
from duolane.server.config import Settings
from duolane.server.deployments.instance import Instance, Signature
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.plans import LoadedPlan, NoPlan
from duolane.server.deployments.profiling import Comparison, Profiler, compare
from duolane.server.deployments.sessions import SessionLoader
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import WorkerHandle, WorkerPool

# A plan is not tuned if it is this many times slower than ONNX Runtime, or its run is this short.
HOPELESS = 2.0
WORTH_TUNING_NS = 500_000

# A plan used more recently than this is not evicted, or shapes would keep evicting each other.
IDLE_PLAN_NS = 60_000_000_000

# For a plan that the builder has not run. An emulated FPGA can take this long.
UNTIMED_NS = 10_000_000_000

FIRST_RETRY_S, LONGEST_RETRY_S = 1, 300

log = logging.getLogger(__name__)


class _TooSlow(UnsupportedModel):
    def __init__(self, lost: Comparison) -> None:
        super().__init__(lost.verdict)
        self.relative_cost = lost.relative_cost


class Planner:
    def __init__(
        self,
        pool: WorkerPool,
        dispatcher: Dispatcher,
        builder: Builder,
        cache: BuildCache,
        sessions: SessionLoader,
        settings: Settings,
    ) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._builder = builder
        self._cache = cache
        self._sessions = sessions
        self._settings = settings

    async def prepare_samples(self, model: LoadedModel) -> DuolaneError | None:
        """Compile the sample shapes on the first device that can. Returns the first failure."""
        inventory, facts, plans = self._pool.inventory, model.facts, model.plans
        choices = inventory.plan_devices(facts.latency_backend, facts.spec.precision)
        if not (choices and facts.samples):
            plans.why_none = (
                "No input could be made up to check a plan with, so upload `samples`. "
                f"{facts.findings.sample_failure}"
                if choices
                else inventory.why_no_plan_device(facts.latency_backend)
            )
            return UnsupportedModel(plans.why_none)
        for devices in choices:
            plans.compilers = [each for each in self._pool.handles if each.plan_device in devices]
            problems = [await self.prepare(model, each, Urgency.UPLOAD) for each in facts.samples]
            if plans.compiled:
                break
        return next(filter(None, problems), None)

    async def prepare(
        self, model: LoadedModel, signature: Signature, urgency: Urgency
    ) -> DuolaneError | None:
        """Give the shape a plan on each of its devices, or record and return why it has none."""
        try:
            plan = await self._best_plan(model, signature, urgency)
        except DuolaneError as error:
            self._decline(model, signature, error)
            return error
        model.plans.set(signature, plan)
        return None

    def want(self, model: LoadedModel, signature: Signature) -> None:
        """Compile a shape in the background, if there is room for its plan."""
        declined = model.plans.declined.get(signature)
        if signature in model.plans.compiling or (
            declined and not (declined.retry and declined.retry.is_over)
        ):
            return
        is_full = len(model.plans.compiled) + len(model.plans.compiling) >= self._settings.max_plans
        if is_full and signature not in model.facts.samples:
            idle = model.plans.idlest(unused_since_ns=monotonic_ns() - IDLE_PLAN_NS)
            if idle is None:
                return
            model.plans.set(idle, None)
        model.plans.compiling.add(signature)
        task = model.background.start(self.prepare(model, signature, Urgency.SHAPE))
        task.add_done_callback(lambda _: model.plans.compiling.discard(signature))

    async def review(self, model: LoadedModel, builds_too: bool) -> None:
        """Re-time plans, even those rejected as slow. `builds_too` retries failed builds."""
        for signature in [*model.plans.compiled, *model.plans.declined]:
            if signature in model.plans.compiling:
                continue
            if plan := model.plans.compiled.get(signature):
                await self._review_plan(model, signature, plan)
                continue
            declined = model.plans.declined.get(signature)
            if not declined or declined.is_given_up or not (builds_too or declined.relative_cost):
                continue
            if signature in model.facts.samples:
                await self.prepare(model, signature, Urgency.SHAPE)
            else:
                model.plans.set(signature, None)  # recompiled on the next request

    async def tune(self, model: LoadedModel, urgency: Urgency) -> None:
        """Replace the plans for the shapes prepared at load with tuned ones."""
        for signature in model.facts.samples if self._settings.tune_s else ():
            if self._is_worth_tuning(model, signature):
                try:
                    plan = await self._plan(model, signature, urgency, tune=True)
                except DuolaneError as error:
                    log.warning("Tuning changes nothing for %s: %s", model.label, error)
                else:
                    model.plans.set(signature, plan)
                    log.info("%s is tuned.", model.label)

    def _decline(self, model: LoadedModel, signature: Signature, error: DuolaneError) -> None:
        log.warning("%s has no plan for the latency lane: %s", model.label, error)
        retry, earlier = None, model.plans.declined.get(signature)
        if is_temporary(error):
            retry = (earlier and earlier.retry) or Backoff(FIRST_RETRY_S, LONGEST_RETRY_S)
            retry.begin()
        is_given_up = retry is not None and is_hopeless(error, retry)
        relative_cost = error.relative_cost if isinstance(error, _TooSlow) else None
        no_plan = NoPlan(str(error), None if is_given_up else retry, is_given_up, relative_cost)
        model.plans.set(signature, no_plan)

    async def _review_plan(
        self, model: LoadedModel, signature: Signature, plan: LoadedPlan
    ) -> None:
        lease = plan.leases.take()
        try:
            for instance in plan.instances:
                await self._time(
                    model, instance, plan.inputs, instance.costs(signature).usual_ns(1)
                )
        except _TooSlow as error:
            await self._sessions.fill_latency_lane(model)
            if model.plans.compiled.get(signature) is plan:
                self._decline(model, signature, error)
        finally:
            lease.release()

    def _is_worth_tuning(self, model: LoadedModel, signature: Signature) -> bool:
        declined = model.plans.declined.get(signature)
        if declined and (declined.relative_cost or HOPELESS) >= HOPELESS:
            return False
        for handle in model.plans.compilers:
            tuned, plain = (self._cached(model, signature, handle, tune) for tune in (True, False))
            if plain and not tuned and plain.run_ns > WORTH_TUNING_NS:
                return True
        return False

    async def _best_plan(
        self, model: LoadedModel, signature: Signature, urgency: Urgency
    ) -> LoadedPlan:
        """Load the cached tuned plan if it works, or else the untuned one."""
        if all(
            self._cached(model, signature, handle, tune=True) for handle in model.plans.compilers
        ):
            try:
                return await self._plan(model, signature, urgency, tune=True, may_build=False)
            except UnsupportedModel as error:
                log.info("%s does without its tuned plan: %s", model.label, error)
        return await self._plan(model, signature, urgency, tune=False)

    async def _plan(
        self,
        model: LoadedModel,
        signature: Signature,
        urgency: Urgency,
        tune: bool,
        may_build: bool = True,
    ) -> LoadedPlan:
        instances: list[Instance] = []
        try:
            for handle in model.plans.compilers:
                job = self._job(model, signature, handle, tune)
                model.plans.keep_folder(folder := self._cache.folder(job), signature)
                if not may_build and not await self._builder.is_whole(folder):
                    raise UnsupportedModel("It is damaged.")
                instances.append(await self._instance(model, handle, job, urgency, may_build))
        except BaseException:
            for instance in instances:
                instance.unload()
            raise
        return LoadedPlan(instances, folder / "inputs.npz")

    def _cached(
        self, model: LoadedModel, signature: Signature, handle: WorkerHandle, tune: bool
    ) -> Compiled | None:
        return read_result(self._cache.folder(self._job(model, signature, handle, tune)), Compiled)

    def _job(
        self, model: LoadedModel, signature: Signature, handle: WorkerHandle, tune: bool
    ) -> Compile:
        assert handle.plan_device
        sample, budget_mib = model.facts.samples.get(signature), self._settings.activation_mib
        return Compile(
            model=str(model.facts.file),
            device=handle.plan_device,
            compiler=handle.compiler,
            shapes={t.name: s for t, s in zip(model.facts.spec.inputs, signature, strict=True)},
            sample=str(sample) if sample else None,
            host_nodes=model.facts.host_nodes,
            memory_budget_bytes=budget_mib << 20 if budget_mib else None,
            tune_s=(self._settings.tune_s or 1) if tune else 0,
        )

    async def _instance(
        self,
        model: LoadedModel,
        handle: WorkerHandle,
        job: Compile,
        urgency: Urgency,
        may_build: bool,
    ) -> Instance:
        folder = self._cache.folder(job)
        was_cached = read_result(folder, Compiled) is not None
        compiled = await self._builder.run(job, folder, Compiled, urgency)
        try:
            with model.pins.take():
                return await self._bind(model, handle, job, compiled)
        except (WorkerFailed, _TooSlow):
            raise  # keep the cached plan: it is sound, and may be in use
        except DuolaneError as error:
            self._cache.discard(folder)
            if not was_cached:
                raise
            if not may_build:
                raise UnsupportedModel(str(error)) from error
            log.warning("Compiling %s again: its cached plan failed: %s", model.label, error)
            return await self._instance(model, handle, job, urgency, may_build)

    async def _bind(
        self, model: LoadedModel, handle: WorkerHandle, job: Compile, compiled: Compiled
    ) -> Instance:
        folder, guess_ns = self._cache.folder(job), compiled.run_ns or UNTIMED_NS
        runner = await handle.process.load(job.device, folder / "plan")
        instance = Instance(handle, job.device, runner, compiled.report, is_tuned=job.tune_s > 0)
        try:
            profiler = partial(Profiler, self._dispatcher, model.id, instance)
            await check_plan(folder, lambda trial: profiler(trial, guess_ns).run())
            await self._time(model, instance, folder / "inputs.npz", guess_ns)
        except BaseException:
            instance.unload()
            raise
        return instance

    async def _time(
        self, model: LoadedModel, instance: Instance, sample: Path, guess_ns: int
    ) -> None:
        """Time a plan. With backend `auto`, raises _TooSlow if ONNX Runtime is clearly faster."""
        inputs = await asyncio.to_thread(load_tensors, sample)
        profiler = partial(Profiler, self._dispatcher, model.id, sample=inputs)
        baselines = [
            each for each in model.throughput if each.device == instance.handle.session_device
        ]
        if baselines:
            baseline_ns = baselines[0].costs(tuple(x.shape for x in inputs.values())).usual_ns(1)
            result = await compare(
                profiler(instance, guess_ns=guess_ns), profiler(baselines[0], guess_ns=baseline_ns)
            )
            if result.is_disturbed:
                model.doubt_costs()
            if result.is_lost and model.facts.latency_backend == "auto":
                raise _TooSlow(result)
            instance.relative_cost = result.relative_cost
        if await profiler(instance, guess_ns=guess_ns).profile([1]):
            model.doubt_costs()
