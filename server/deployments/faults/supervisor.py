"""After a worker dies: reloads its models, and tests the one that it was running."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from time import monotonic_ns

from duolane.models.errors import BadInput, DuolaneError
from duolane.models.processing.tensor_files import load_tensors
from duolane.server.background import Background
from duolane.server.deployments.instance import Instance
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.profiling import Profiler
from duolane.server.deployments.residency import Residency
from duolane.server.deployments.versions.reconciler import Reconciler
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import WorkerHandle, WorkerPool
from duolane.server.execution.workers.faults import Cause, Death, Interrupted
from duolane.server.execution.workers.process import WorkerProcess
from duolane.server.scheduling.messages import Mode

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, pool: WorkerPool, dispatcher: Dispatcher, residency: Residency, reconciler: Reconciler
    ) -> None:
        self._dispatcher = dispatcher
        self._residency = residency
        self._reconciler = reconciler
        self._testing: set[int] = set()  # runners
        self.background = Background()
        self.deaths: Counter[tuple[Mode, Cause]] = Counter()
        self.set_aside = 0
        residency.reload_failed.connect(self._on_broken)
        for handle in pool.handles:
            handle.process.died.connect(partial(self._on_death, handle))

    def _on_death(self, handle: WorkerHandle, death: Death) -> None:
        worker, why = handle.worker, f"A worker process {death.how}."
        self.deaths[worker.mode, death.cause] += 1
        self._dispatcher.withdraw(lambda route: route.worker.id == worker.id, why)
        self.background.start(self._refill(handle.process, self._residency.held_by(handle.process)))
        run = self._dispatcher.current_run(worker)
        model = None if death.running is None else self._residency.owner(death.running)
        if not (run and model) or death.cause == "killed" or run.kind:  # a step has only token ids
            return
        requests = [ticket.request for ticket in run.tickets if not ticket.request.is_probe]
        if callers := [caller for request in requests for caller in request.callers]:
            model.suspects.accuse(callers, death, monotonic_ns())
            self._dispatcher.withdraw_like(run, why)  # before they kill another worker
        instance = next(each for each in model.instances if each.runner == death.running)
        if death.cause != "overran" and instance.runner not in self._testing:
            self._testing.add(instance.runner)
            testing = model.background.start(self._test(model, instance))
            testing.add_done_callback(lambda _: self._testing.remove(instance.runner))

    async def _test(self, model: LoadedModel, instance: Instance) -> None:
        """Take the model out of service if it now fails on an input that ran at load."""
        plans = [*model.plans.compiled.items(), (model.facts.home or (), model.plans.batched)]
        own = {key: plan.inputs for key, plan in plans if plan and instance in plan.instances}
        known = own if instance.report else model.facts.samples
        if not known or any(each.instance is instance for each in model.generators):
            return
        signature, path = next(iter(known.items()))
        sample = await asyncio.to_thread(load_tensors, path)
        guess_ns = instance.costs(signature).usual_ns(1)
        try:
            with model.pins.take():
                await Profiler(self._dispatcher, model.id, instance, sample, guess_ns).run()
        except Interrupted as error:
            if error.death.running == instance.runner:
                self._set_aside(model, error)
        except BadInput as error:
            self._set_aside(model, error)

    def _set_aside(self, model: LoadedModel, error: DuolaneError) -> None:
        if not model.why_closed:
            reason = f"It was set aside, since it fails on an input that it used to run. {error}"
            self.set_aside += 1
            self._close_routes(model, reason)
            self._reconciler.set_aside(model, reason)

    def _on_broken(self, model: LoadedModel, error: DuolaneError) -> None:
        if not model.why_closed:
            log.error("%s did not come back into memory: %s", model.label, error)
            self._close_routes(model, f"It is being prepared afresh, as it did not load: {error}")
            self._reconciler.rebuild(model)

    def _close_routes(self, model: LoadedModel, reason: str) -> None:
        model.refuse_runs(reason)
        runners = {instance.runner for instance in model.instances}
        for instance in model.instances:
            instance.process.hold_off(instance.runner)
        self._dispatcher.withdraw(lambda route: route.runner in runners, reason)

    async def _refill(self, process: WorkerProcess, models: Sequence[LoadedModel]) -> None:
        """Reload models one by one, so that a load for a waiting request never queues long."""
        for model in models:
            if task := self._residency.wake(model).get(process):
                await asyncio.wait([task])
