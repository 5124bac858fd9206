"""A loaded model's facts and compiled plans. Only the planner changes the plans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic_ns

from duolane.models.spec import ModelSpec
from duolane.server.background import Background, Backoff
from duolane.server.build.cache import BuildCache
from duolane.server.build.messages import Findings
from duolane.server.deployments.instance import Instance, Signature
from duolane.server.deployments.leases import Leases
from duolane.server.execution.pool import WorkerHandle

KEPT_SIGNATURES = 256
COMPILING = "The plan for this shape is not compiled yet, or --max-plans are in use."


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What examining the model found, and the parts of its config that the engines see."""

    file: Path
    spec: ModelSpec
    findings: Findings
    samples: Mapping[Signature, Path]  # inputs that are known to be good
    latency_backend: str
    host_nodes: tuple[str, ...]
    most_output_bytes: int


@dataclass(slots=True, eq=False)
class LoadedPlan:
    """A shape compiled for each of the workers in `Plans.compilers`."""

    instances: Sequence[Instance]
    inputs: Path  # the sample used for timing
    used_ns: int = field(default_factory=monotonic_ns)
    leases: Leases = field(default_factory=Leases)

    def note_use(self) -> None:
        self.used_ns = monotonic_ns()


@dataclass(frozen=True, slots=True)
class NoPlan:
    """Why a shape has no plan."""

    reason: str
    retry: Backoff | None = None  # set if the failure may be temporary
    is_given_up: bool = False  # the builder kept failing
    relative_cost: float | None = None  # if it was too slow: see Route


class Plans:
    def __init__(self, facts: ModelFacts, cache: BuildCache, background: Background) -> None:
        self._samples = facts.samples
        self._cache = cache
        self._background = background
        self._retiring: list[LoadedPlan] = []
        self._folders: dict[Path, Signature | None] = {}
        self.compilers: Sequence[WorkerHandle] = ()  # the workers that its plans are for
        self.compiled: dict[Signature, LoadedPlan] = {}
        self.compiling: set[Signature] = set()
        self.declined: dict[Signature, NoPlan] = {}
        self.why_none: str | None = None  # if no shape at all can get a plan
        self.revision = 0  # changes with `compiled` and `declined`

    @property
    def instances(self) -> list[Instance]:
        return [i for plan in (*self.compiled.values(), *self._retiring) for i in plan.instances]

    def set(self, signature: Signature, plan: LoadedPlan | NoPlan | None) -> None:
        """Serve a shape with a plan, or record why not, or forget it."""
        if old := self.compiled.pop(signature, None):
            self._retiring.append(old)
            self._background.start(self._retire(old))
        if not isinstance(plan, LoadedPlan) and signature not in self._samples:
            for folder in [folder for folder, use in self._folders.items() if use == signature]:
                del self._folders[folder]
                self._cache.release(folder)
        self.declined.pop(signature, None)
        if isinstance(plan, NoPlan):
            if len(self.declined) >= KEPT_SIGNATURES:
                del self.declined[next(key for key in self.declined if key not in self._samples)]
            self.declined[signature] = plan
        elif plan:
            self.compiled[signature] = plan
        self.revision += 1

    def idlest(self, unused_since_ns: int) -> Signature | None:
        """The least recently used idle plan's shape. Shapes prepared at load are exempt."""
        idle = {
            plan.used_ns: signature
            for signature, plan in self.compiled.items()
            if plan.used_ns < unused_since_ns and signature not in self._samples
        }
        return idle[min(idle)] if idle else None

    def keep_folder(self, folder: Path, signature: Signature | None = None) -> None:
        """Keep a cached folder for as long as the model, or that shape's plan."""
        if folder not in self._folders:
            self._folders[folder] = signature
            self._cache.hold(folder)

    def why_not(self, signature: Signature) -> str:
        declined = self.declined.get(signature)
        return self.why_none or (declined.reason if declined else COMPILING)

    def release_folders(self) -> None:
        for folder in self._folders:
            self._cache.release(folder)

    async def _retire(self, plan: LoadedPlan) -> None:
        try:
            await plan.leases.until_returned()
        finally:
            self._retiring.remove(plan)
            for instance in plan.instances:
                instance.unload()
