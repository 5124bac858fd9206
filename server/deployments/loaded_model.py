"""A model in the workers, and the deployments of the versions that use it."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic_ns

from duolane.models.config import ModelConfig
from duolane.models.errors import BadInput
from duolane.models.processing.interpreter import Interpreter
from duolane.models.spec import ModelSpec, Tensors
from duolane.server.background import Background
from duolane.server.build.cache import BuildCache
from duolane.server.deployments.faults.suspects import Suspects
from duolane.server.deployments.generator import Generator
from duolane.server.deployments.instance import DEFAULT_MAX_BATCH, Instance
from duolane.server.deployments.leases import Leases
from duolane.server.deployments.parts import Parts
from duolane.server.deployments.plans import ModelFacts, Plans
from duolane.server.deployments.routes import Routes, RouteTable
from duolane.server.execution.dispatcher import Completion
from duolane.server.execution.pool import WorkerHandle
from duolane.server.execution.workers.group import GroupProcess
from duolane.server.scheduling.estimator import HandlingTimes

_ids = itertools.count()  # the scheduler's names, for loaded models and deployments alike


@dataclass(slots=True)
class Tally:
    count: int = 0
    ns: int = 0


@dataclass(slots=True)
class Usage:
    """Times are summed over requests, except in `batches`."""

    answers: int = 0
    rows: int = 0
    input_ns: int = 0
    queue_ns: int = 0
    run_ns: int = 0
    output_ns: int = 0
    failures: Tally = field(default_factory=Tally)
    batches: dict[int, Tally] = field(default_factory=dict)  # by their rows
    last_run_ns: int = 0

    def count_answers(
        self, done: Completion, count: int, rows: int, arrived_ns: int, ready_ns: int, now_ns: int
    ) -> None:
        """Count requests that ran together. `rows` and the times are sums over all of them."""
        started_ns, ended_ns = done.started_ns, done.ended_ns
        self.answers += count
        self.rows += rows
        self.input_ns += ready_ns - arrived_ns
        self.queue_ns += count * started_ns - ready_ns
        self.run_ns += count * (ended_ns - started_ns)
        self.output_ns += now_ns - count * ended_ns
        if ended_ns != self.last_run_ns:  # a batch's members may be answered one after another
            self.last_run_ns = ended_ns
            batch = self.batches.get(done.batch_rows)
            if batch is None:
                batch = self.batches[done.batch_rows] = Tally()
            batch.count += 1
            batch.ns += ended_ns - started_ns

    def count_failure(self, total_ns: int) -> None:
        self.failures.count += 1
        self.failures.ns += total_ns


class LoadedModel:
    """A model's sessions, plans and costs, shared by versions that load the same graph."""

    def __init__(
        self, label: str, facts: ModelFacts, max_batch: int | None, cache: BuildCache
    ) -> None:
        self.id = next(_ids)
        self.label = label
        self.facts = facts
        self.background = Background()
        # ONNX Runtime sessions, added by SessionLoader. The fallbacks are the latency lane's,
        # for shapes that have no plan.
        self.throughput: list[Instance] = []
        self.fallbacks: list[Instance] = []
        self.generators: list[Generator] = []  # of a language model, which has no plans
        self.parts: Parts | None = None  # of a sharded model, which has no sessions
        self.plans = Plans(facts, cache, self.background)
        self.routes = RouteTable(facts, self.throughput, self.fallbacks, self.plans)
        self.suspects = Suspects()
        self.deployments: set[Deployment] = set()
        self.pins = Leases()  # keep it in memory for the server's own runs
        self.max_batch = max_batch  # the largest batch size to time
        self.is_cold = True  # never loaded in a worker
        self.is_in_doubt = False  # its costs should be timed again
        self.why_closed: str | None = None  # why it is to be given no more runs
        self.used_ns = monotonic_ns()
        self.session_used_ns = 0

    @property
    def instances(self) -> list[Instance]:
        """Those that are in memory whenever the model is."""
        sessions = (each for each in (*self.throughput, *self.fallbacks) if not each.is_standby)
        return [*sessions, *self.plans.instances, *(each.instance for each in self.generators)]

    @property
    def takes_tensors(self) -> bool:
        return not (self.parts and self.generators)

    @property
    def sharded_ns(self) -> tuple[int, int]:
        """The time of all its runs in groups so far, and the part of that spent in all-reduce."""
        residents = [
            process.residents[runner]
            for process, runner in {(each.process, each.runner) for each in self.instances}
            if isinstance(process, GroupProcess) and runner in process.residents
        ]
        return sum(r.run_ns for r in residents), sum(r.all_reduce_ns for r in residents)

    def can_spare(self, handle: WorkerHandle) -> bool:
        """Whether a plan in this worker, or a generator, takes all usual requests."""
        if self.generators:
            return True
        facts, plans = self.facts, self.plans
        takes_any = plans.reach.longest and facts.findings.batching.enabled
        if facts.spec.optional_inputs or (facts.has_variable_shapes and not takes_any):
            return False
        both = (plans.compiled.get(facts.home or ()), plans.batched)
        return any(each.handle is handle for plan in both if plan for each in plan.instances)

    def rest_sessions(self, busy: Collection[int] = ()) -> None:
        """Free the memory of the sessions that plans have replaced, unless they are `busy`."""
        for session in (*self.throughput, *self.fallbacks):
            session.is_standby = session.runner not in busy and self.can_spare(session.handle)
            if session.is_standby:
                session.process.cool(session.runner)

    def call_up(self, runners: Collection[int]) -> None:
        """A request needs these runners, so any that are on standby are to come into memory."""
        for session in (*self.throughput, *self.fallbacks):
            if session.runner in runners:
                session.is_standby, self.session_used_ns = False, monotonic_ns()

    @property
    def is_in_memory(self) -> bool:
        return not self.is_cold and all(i.process.holds(i.runner) for i in self.instances)

    @property
    def is_in_use(self) -> bool:
        return bool(self.pins.count) or any(each.leases.count for each in self.deployments)

    @property
    def is_generating(self) -> bool:
        """Then it is not evicted: its streams would hold up every load for minutes."""
        return any(generator.streams for generator in self.generators)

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
        self.why_closed = self.why_closed or reason

    async def close(self) -> None:
        self.refuse_runs("It has been unloaded.")
        await self.background.stop()
        generators = (each.instance for each in self.generators)
        for instance in (*self.throughput, *self.fallbacks, *self.plans.instances, *generators):
            instance.unload()
        self.plans.release_folders()


class Deployment:
    """One version as it is served: its config, over a loaded model or, for a pipeline, none."""

    def __init__(
        self,
        label: str,
        model: LoadedModel | None,
        spec: ModelSpec,
        config: ModelConfig,
        interpreter: Interpreter,
    ) -> None:
        self.id = next(_ids)
        self.label = label
        self.own_model = model
        self.config = config
        self.interpreter = interpreter
        self.spec = spec
        self.precision = self.spec.precision
        self.variants: dict[str, Deployment] = {}  # the same version in other precisions
        self.suits_auto = False  # of a variant: it is both faster and accurate enough
        self.handling = HandlingTimes()
        self.usage = Usage()
        self.background = Background()
        self.leases = Leases()  # one for each request under way

    @cached_property
    def model(self) -> LoadedModel:
        """For what only a model can do, such as being tuned or quantized."""
        if self.own_model is None:
            raise BadInput(f"{self.label} is a pipeline. Ask this of its steps' models.")
        return self.own_model

    @property
    def models(self) -> list[LoadedModel]:
        """All that its requests may run on."""
        return [each.model for each in self.with_variants]

    def current(self) -> "Deployment":
        """Itself. A pipeline takes its tensors and its task from its steps' present versions."""
        return self

    @property
    def with_variants(self) -> list["Deployment"]:
        return [self, *self.variants.values()]

    def rename(self, label: str) -> None:
        self.label = label
        if self.own_model:
            self.own_model.label = label

    def route(self, inputs: Tensors) -> tuple[Routes, int]:
        return self.model.routes.for_inputs(inputs, self.config.max_batch)
