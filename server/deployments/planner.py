"""The latency lane's plans: compiled, checked against ONNX Runtime, timed, tuned and evicted."""

import asyncio
import logging
from functools import partial
from pathlib import Path
from time import monotonic_ns

from duolane.models.errors import DeviceFull, DuolaneError, UnsupportedModel
from duolane.models.processing.tensor_files import load_tensors
from duolane.server.background import Backoff, is_hopeless, is_temporary
from duolane.server.build.builder import Builder, Urgency
from duolane.server.build.cache import BuildCache
from duolane.server.config import Settings
from duolane.server.deployments.batch_planner import BatchPlanner
from duolane.server.deployments.instance import Instance, Signature
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.plan_loader import Bound, PlanLoader
from duolane.server.deployments.plans import LoadedPlan, NoPlan
from duolane.server.deployments.profiling import Comparison, Profiler, compare
from duolane.server.deployments.sessions import SessionLoader, time_tokens
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import WorkerPool

# A plan is not tuned if it is this many times slower than ONNX Runtime, or its run is this short.
HOPELESS = 2.0
WORTH_TUNING_NS = 500_000

# A plan used more recently than this is not evicted, or shapes would keep evicting each other.
IDLE_PLAN_NS = 60_000_000_000

BATCH_ROWS = 8  # the second size to time, of a plan that takes any number of rows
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
        self._loader = PlanLoader(dispatcher, builder, cache, settings)
        self._batches = BatchPlanner(pool, dispatcher, self._loader)
        self._sessions = sessions
        self._settings = settings

    async def prepare_samples(self, model: LoadedModel) -> DuolaneError | None:
        """Compile the sample shapes on the first device that can. Returns the first failure."""
        inventory, facts, plans = self._pool.inventory, model.facts, model.plans
        choices = inventory.plan_devices(facts.latency_backend, facts.spec.precision)
        if why_none := (
            facts.why_uncheckable
            if choices
            else inventory.why_no_plan_device(facts.latency_backend)
        ):
            plans.why_none = why_none
            return UnsupportedModel(why_none)
        for devices in choices:
            workers = (*self._pool.latency, *self._pool.boards)
            plans.compilers = [each for each in workers if each.plan_device in devices]
            problems = []
            for signature in facts.samples:
                if signature == facts.home or not plans.reach.longest:
                    problems.append(await self.prepare(model, signature, Urgency.UPLOAD))
                    if isinstance(problems[-1], DeviceFull):  # or each shape would evict more
                        break
            if plans.compiled:
                break
        return next(filter(None, problems), None)

    async def prepare_batches(self, model: LoadedModel) -> None:
        await self._batches.prepare(model, Urgency.UPLOAD)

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
        await self._batches.review(model)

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
                    if signature == model.facts.home and model.plans.batched:
                        await self._batches.prepare(model, urgency)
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
        declined, reach = model.plans.declined.get(signature), model.plans.reach
        on_gpu = all(h.plan_device and h.plan_device.kind == "gpu" for h in model.plans.compilers)
        if reach.padded_to or (reach.any_rows and not on_gpu):  # no one size is the one to tune for
            return False
        if declined and (declined.relative_cost or HOPELESS) >= HOPELESS:
            return False
        for handle in model.plans.compilers:
            tuned, plain = (
                self._loader.cached(model, signature, handle, tune) for tune in (True, False)
            )
            if plain and not tuned and plain.run_ns > WORTH_TUNING_NS:
                return True
        return False

    async def _best_plan(
        self, model: LoadedModel, signature: Signature, urgency: Urgency
    ) -> LoadedPlan:
        """Load the cached tuned plan if it works, or else the untuned one."""
        if all(
            self._loader.cached(model, signature, handle, tune=True)
            for handle in model.plans.compilers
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
        bound: list[Bound] = []
        try:
            for handle in model.plans.compilers:
                bound.append(
                    await self._loader.load(model, signature, handle, urgency, tune, may_build)
                )
                with model.pins.take():
                    await self._time(model, *bound[-1])
        except BaseException:
            for each in bound:
                each.instance.unload()
            raise
        return LoadedPlan([each.instance for each in bound], bound[-1].inputs)

    async def _time(
        self, model: LoadedModel, instance: Instance, sample: Path, guess_ns: int
    ) -> None:
        """Time a plan. With backend `auto`, raises _TooSlow if ONNX Runtime is clearly faster."""
        inputs = await asyncio.to_thread(load_tensors, sample)
        profiler = partial(Profiler, self._dispatcher, model.id, sample=inputs)
        baselines = [
            each
            for each in model.throughput
            if each.device == instance.handle.session_device and not each.is_standby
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
        is_rows = instance.reach and instance.reach.any_rows and not instance.reach.longest
        if await profiler(instance, guess_ns=guess_ns).profile([1, BATCH_ROWS] if is_rows else [1]):
            model.doubt_costs()
        if instance.reach and instance.reach.longest:
            await time_tokens(self._dispatcher, model, instance)
