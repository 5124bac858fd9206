"""A model in the workers, and the deployments of the versions that use it."""

import itertools
from time import monotonic_ns

from duolane.models.config import ModelConfig
from duolane.models.processing.interpreter import Interpreter
from duolane.models.spec import Tensors
from duolane.server.background import Background
from duolane.server.build.cache import BuildCache
from duolane.server.deployments.faults.suspects import Suspects
from duolane.server.deployments.instance import DEFAULT_MAX_BATCH, Instance
from duolane.server.deployments.leases import Leases
from duolane.server.deployments.plans import ModelFacts, Plans
from duolane.server.deployments.routes import Routes, RouteTable
from duolane.server.deployments.usage import Usage
from duolane.server.scheduling.handling import HandlingTimes

_ids = itertools.count()  # the scheduler's names, for loaded models and deployments alike


class LoadedModel:
    """Versions whose configs differ only in what the engines never see share one."""

    def __init__(
        self, label: str, facts: ModelFacts, max_batch: int | None, cache: BuildCache
    ) -> None:
        self.id = next(_ids)
        self.label = label
        self.facts = facts
        self.background = Background()
        # Its sessions, which the session loader adds. In the latency lane they serve the shapes
        # that have no plan.
        self.throughput: list[Instance] = []
        self.fallbacks: list[Instance] = []
        self.plans = Plans(facts, cache, self.background)
        self.routes = RouteTable(facts, self.throughput, self.fallbacks, self.plans)
        self.suspects = Suspects()
        self.deployments: set[Deployment] = set()
        self.pins = Leases()  # keep it in memory for the server's own runs
        self.max_batch = max_batch  # that its batch sizes are to be timed for
        self.is_cold = True  # no worker has had it yet
        self.is_in_doubt = False  # its costs should be timed again
        self.closed_for: str | None = None  # why it is to be given no more runs
        self.used_ns = monotonic_ns()

    @property
    def instances(self) -> list[Instance]:
        return [*self.throughput, *self.fallbacks, *self.plans.instances]

    @property
    def is_in_memory(self) -> bool:
        return not self.is_cold and all(i.process.holds(i.runner) for i in self.instances)

    @property
    def is_in_use(self) -> bool:
        return bool(self.pins.count) or any(each.leases.count for each in self.deployments)

    def note_use(self) -> None:
        self.used_ns = monotonic_ns()

    def note_loaded(self) -> None:
        self.is_cold = False
        self.note_use()

    def doubt_costs(self, is_in_doubt: bool = True) -> None:
        self.is_in_doubt = is_in_doubt

    def allow_batches_of(self, max_batch: int | None) -> None:
        if (max_batch or DEFAULT_MAX_BATCH) > (self.max_batch or DEFAULT_MAX_BATCH):
            self.max_batch = max_batch
            self.is_in_doubt = not self.is_cold  # its larger batches are yet to be timed

    def refuse_runs(self, reason: str) -> None:
        self.closed_for = self.closed_for or reason

    async def close(self) -> None:
        """Once no deployment has it."""
        self.refuse_runs("It has been unloaded.")
        await self.background.stop()
        for instance in self.instances:
            instance.unload()
        self.plans.release_folders()


class Deployment:
    """One version as it is served: its config, over a loaded model."""

    def __init__(
        self, label: str, model: LoadedModel, config: ModelConfig, interpreter: Interpreter
    ) -> None:
        self.id = next(_ids)
        self.label = label
        self.model = model
        self.config = config
        self.interpreter = interpreter
        self.spec = model.facts.spec
        self.precision = self.spec.precision
        self.variants: dict[str, Deployment] = {}  # the same version in other precisions
        self.suits_auto = False  # of a variant: it is both faster and accurate enough
        self.handling = HandlingTimes()
        self.usage = Usage()
        self.background = Background()
        self.leases = Leases()  # one for each request under way

    @property
    def with_variants(self) -> list["Deployment"]:
        return [self, *self.variants.values()]

    def rename(self, label: str) -> None:
        self.label = self.model.label = label

    def route(self, inputs: Tensors) -> tuple[Routes, int]:
        """The routes for these inputs, and how many rows they count as."""
        return self.model.routes.for_inputs(inputs, self.config.max_batch)
