"""Decides whether the throughput lane runs a model on its plan, in place of a session."""

import asyncio
import logging

from duolane.backends.catalog import KERNELS, SESSIONS
from duolane.models.errors import BadInput, DuolaneError, UnsupportedModel
from duolane.models.processing.tensor_files import load_tensors
from duolane.server.background import is_temporary
from duolane.server.build.builder import Urgency
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.plan_loader import Bound, PlanLoader
from duolane.server.deployments.plans import LoadedPlan
from duolane.server.deployments.profiling import Profiler, compare
from duolane.server.deployments.sessions import token_profiler
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import WorkerHandle, WorkerPool

# With `auto`, a plan must take at most this share of the session's time for a batch.
CLEARLY_FASTER = 0.97
# A few long runs can all be unlucky, so a plan that is not this much slower gets more of them.
BEYOND_NOISE, MOST_COMPARISONS = 1.5, 4
# A quicker batch is mostly overhead, which a plan has more of than a session.
WORTH_PLANNING_NS = 1_000_000
COMPARED_TOKENS = 256

log = logging.getLogger(__name__)


class BatchPlanner:
    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher, loader: PlanLoader) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._loader = loader

    async def prepare(self, model: LoadedModel, urgency: Urgency) -> None:
        """Give the lane the home shape's plan. Raises if the config insists, and it cannot."""
        backend, has_cuda = model.facts.throughput_backend, model.throughput[0].device.kind == "gpu"
        if backend == SESSIONS or (backend == "auto" and has_cuda):
            return
        try:
            plan = await self._plan(model, urgency)
        except DuolaneError as error:
            if model.is_cold and backend == KERNELS:
                if is_temporary(error):
                    raise
                advice = "Set backends.throughput to auto or onnxruntime."
                raise UnsupportedModel(f"{error} {advice}") from error
            if not model.plans.batched:
                model.plans.set_batched(None, str(error))
        else:
            model.plans.set_batched(plan)

    async def review(self, model: LoadedModel) -> None:
        """Time the plan again, or give one that has lost another try."""
        if plan := model.plans.batched:
            with plan.leases.take():
                for instance in plan.instances:
                    await self._time(model, Bound(instance, plan.inputs, 1), must_win=False)
        elif model.facts.throughput_backend == "auto":
            await self.prepare(model, Urgency.SHAPE)

    async def _plan(self, model: LoadedModel, urgency: Urgency) -> LoadedPlan:
        facts, is_auto = model.facts, model.facts.throughput_backend == "auto"
        handles = [handle for handle in self._pool.throughput if handle.plan_device]
        if not handles:
            raise UnsupportedModel(" ".join(self._pool.inventory.kernels.notes))
        if why_not := facts.why_uncheckable:
            raise UnsupportedModel(why_not)
        assert facts.home is not None
        home = model.plans.compiled.get(facts.home)
        if is_auto:
            _check_worth_trying(model, home)
        is_tuned = home is not None and home.instances[0].is_tuned
        bound: list[Bound] = []
        try:
            for handle in handles:
                bound.append(await self._load(model, handle, urgency, is_tuned))
                with model.pins.take():
                    await self._time(model, bound[-1], is_auto and not model.plans.batched)
        except BaseException:
            for each in bound:
                each.instance.unload()
            raise
        return LoadedPlan([each.instance for each in bound], bound[0].inputs)

    async def _load(
        self, model: LoadedModel, handle: WorkerHandle, urgency: Urgency, is_tuned: bool
    ) -> Bound:
        """A GPU's plan for whole batches if it can have one, or else the latency lane's plan."""
        facts, home, device = model.facts, model.facts.home, handle.plan_device
        assert home is not None and device
        if device.kind == "gpu" and (facts.findings.sequences or facts.findings.batching.enabled):
            # Tuning takes long, so it waits until an untuned plan serves.
            tune = is_tuned and bool(
                model.plans.batched or self._loader.cached(model, home, handle, True, True)
            )
            try:
                return await self._loader.load(model, home, handle, urgency, tune, for_batches=True)
            except (UnsupportedModel, BadInput) as error:
                log.warning("%s has no plan for whole batches: %s", model.label, error)
        return await self._loader.load(model, home, handle, urgency, is_tuned)

    async def _time(self, model: LoadedModel, bound: Bound, must_win: bool) -> None:
        instance, facts, session = bound.instance, model.facts, model.throughput[0]
        sample = await asyncio.to_thread(load_tensors, bound.inputs)
        guess_ns = session.costs(facts.home or ()).usual_ns(1)
        ours, theirs = (
            Profiler(self._dispatcher, model.id, each, sample, guess_ns)
            for each in (instance, session)
        )
        sizes = [1]
        if instance.reach and instance.reach.longest:
            await ours.profile(sizes)
            instance.allow_rows(model.max_batch)
            ours = await token_profiler(self._dispatcher, model, instance)
            theirs = await token_profiler(self._dispatcher, model, session)
            sizes = await ours.find_sizes(None)
        elif facts.findings.batching.enabled:
            sizes = await ours.find_sizes(model.max_batch)
        if must_win:
            for _ in range(MOST_COMPARISONS):  # each adds to the timings, of which the best count
                result = await compare(ours, theirs, sizes[-1])
                if result.relative_cost <= CLEARLY_FASTER or result.relative_cost > BEYOND_NOISE:
                    break
            if result.is_disturbed:
                model.doubt_costs()
            if result.relative_cost > CLEARLY_FASTER:
                raise UnsupportedModel(
                    f"OpenCL is no faster than ONNX Runtime on a batch: {result.plan_ns / 1e6:.3g} "
                    f"ms against {result.session_ns / 1e6:.3g} ms."
                )
        if await ours.profile(sizes):
            model.doubt_costs()


def _check_worth_trying(model: LoadedModel, home: LoadedPlan | None) -> None:
    session, facts = model.throughput[0], model.facts
    if home is None or home.instances[0].device.backend != KERNELS:
        raise UnsupportedModel("The model has no OpenCL plan.")
    if facts.findings.sequences and facts.has_variable_shapes and not model.plans.reach.longest:
        raise UnsupportedModel("The model's plan takes only one length.")
    by_tokens = session.token_costs().profiled_ns(COMPARED_TOKENS) if session.token_profile else 0
    if (
        by_tokens or session.costs(facts.home or ()).profiled_ns(session.max_rows)
    ) < WORTH_PLANNING_NS:
        raise UnsupportedModel("A batch takes under a millisecond on ONNX Runtime.")
