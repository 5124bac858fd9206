"""A loaded model's facts and compiled plans. Only the planner changes the plans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic_ns

from duolane.backends.base import Reach
from duolane.backends.graph.tiling.sizes import PictureSizes
from duolane.models.spec import VARIABLE, ModelSpec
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
    throughput_backend: str
    allows_batching: bool  # by its config
    lists_shapes: bool
    shards: int = 1

    @property
    def home(self) -> Signature | None:
        """The first sample's shape. Its plan is the one that may serve other shapes too."""
        return next(iter(self.samples), None)

    @property
    def why_uncheckable(self) -> str | None:
        """Why no plan for this model could be compared with ONNX Runtime, if that is so."""
        if not self.samples:
            return (
                "No input could be made up to check a plan with, so upload `samples`. "
                f"{self.findings.sample_failure}"
            )
        if drawing := self.findings.random_operators:
            return (
                f"The model draws random numbers ({', '.join(drawing)}), so no two runs give the "
                "same answer, and a plan cannot be checked against ONNX Runtime."
            )
        return None

    @property
    def has_variable_shapes(self) -> bool:
        first_axis = 1 if self.findings.batching.enabled else 0
        return any(t.shape is None or VARIABLE in t.shape[first_axis:] for t in self.spec.inputs)


@dataclass(slots=True, eq=False)
class LoadedPlan:
    """A shape compiled for some of one lane's workers."""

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
        self.batched: LoadedPlan | None = None  # the home shape's plan, in the throughput lane
        self.why_not_batched: str | None = None
        # What the home shape's plan serves besides, even while it is declined as too slow.
        self.reach = Reach()
        self.pictures: PictureSizes | None = None
        self.compiling: set[Signature] = set()
        self.declined: dict[Signature, NoPlan] = {}
        self.why_none: str | None = None  # if no shape at all can get a plan
        self.revision = 0  # changes with `compiled`, `declined` and `batched`

    @property
    def instances(self) -> list[Instance]:
        plans = (*self.compiled.values(), self.batched, *self._retiring)
        return [instance for plan in plans if plan for instance in plan.instances]

    def set_reach(self, reach: Reach, pictures: PictureSizes | None) -> None:
        self.reach, self.pictures = reach, pictures
        self.revision += 1

    def set_batched(self, plan: LoadedPlan | None, why_not: str | None = None) -> None:
        if self.batched:
            self._retiring.append(self.batched)
            self._background.start(self._retire(self.batched))
        self.batched, self.why_not_batched = plan, why_not
        self.revision += 1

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
