"""A pipeline's deployment, and its binding to the versions that its steps stand for just now.

Steps name models and aliases, so each request binds anew, and keeps what it got to its end.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from duolane.models.config import ModelConfig
from duolane.models.config.pipeline import DETECTIONS, PipelineConfig, StepConfig
from duolane.models.errors import BadConfig, BadInput, DuolaneError, NotFound, NotReady
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.media import Media, Reader
from duolane.models.processing.tasks.classes import labelled_output
from duolane.models.spec import VARIABLE, ModelSpec, TensorSpec
from duolane.server.deployments.instance import Signature
from duolane.server.deployments.leases import Lease
from duolane.server.deployments.loaded_model import Deployment, LoadedModel
from duolane.server.deployments.pipelines.wiring import (
    Wiring,
    wire_model,
    wire_pipeline,
    with_labels,
)
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.states import DORMANT, VersionEntry
from duolane.server.scheduling.crops import CropCounts, Outcomes
from duolane.server.scheduling.estimator import RecentTimes
from duolane.server.scheduling.messages import Mode

DEEPEST = 4  # pipelines within pipelines, the outermost included
KEPT_BINDINGS = 16  # a split alias gives several
KEPT_RUNS = 32

# A pipeline that cuts crops has these in place of its models' tensors.
PICTURES = TensorSpec("image", "BYTES", (VARIABLE,), holds_files=True)
FOUND = TensorSpec(DETECTIONS, "BYTES", (VARIABLE,), structured=True)

_UNBOUND = ModelSpec((), (), 0, "fp32", (), False)


class StepAsleep(NotReady):
    """A step's version is dormant. It can be had once it is woken."""

    def __init__(self, step: str, entry: VersionEntry) -> None:
        super().__init__(f"Step {step!r}: {entry.label} is not in memory yet.")
        self.entry = entry


@dataclass(slots=True)
class StepHistory:
    """What has been measured of a step. It outlasts changes of the step's version."""

    crops: CropCounts = field(default_factory=CropCounts)  # of a detector
    preparing: RecentTimes = field(default_factory=RecentTimes)
    # The lane, the rows and the run time of its latest runs.
    runs: deque[tuple[Mode | None, int, int]] = field(
        default_factory=lambda: deque(maxlen=KEPT_RUNS)
    )


class Seen(NamedTuple):
    """What a step last asked of its model."""

    signature: Signature
    is_packed: bool
    size: float  # its rows for each of the request's or, if packed, its tokens for each value
    noted_ns: int


class Pipeline(Deployment):
    """It has tensors and a task only through `bind`."""

    def __init__(self, name: str, label: str, config: ModelConfig, index: VersionIndex) -> None:
        assert config.pipeline
        super().__init__(
            label, None, _UNBOUND, config, Interpreter(ModelConfig(), _UNBOUND, 0, None)
        )
        self.name = name
        self.graph: PipelineConfig = config.pipeline
        self.history: defaultdict[str, StepHistory] = defaultdict(StepHistory)
        self.outcomes = Outcomes()
        self._index = index
        self._bindings: dict[tuple[Deployment, ...], BoundPipeline] = {}
        # Steps that name the same alias get the same version.
        self._named = {(step.model, step.version): step for step in reversed(self.graph.steps)}

    @property
    def models(self) -> list[LoadedModel]:
        with suppress(DuolaneError):
            return self.resolve().models
        return []

    def current(self) -> "BoundPipeline":
        return self.bind(draws=False)

    def bind(self, draws: bool = True) -> "BoundPipeline":
        """The versions for one request. Raises NotReady, naming the step, if one is lacking."""
        try:
            return self.resolve(draws)
        except BadConfig as error:  # the pipeline was sound when it was uploaded
            raise NotReady(
                f"{self.label} does not fit its models as they now are. {error}"
            ) from None

    def resolve(self, draws: bool = False, outer: Sequence[str] = ()) -> "BoundPipeline":
        """As `bind`, but raises BadConfig if the steps are missing or do not fit."""
        within = (*outer, self.name)
        found = {key: self._find(step, draws, within) for key, step in self._named.items()}
        key = tuple([deployment for _, deployment in found.values()])
        if (bound := self._bindings.get(key)) is None:
            parts = {}
            for step in self.graph.steps:
                number, part = found[step.model, step.version]
                parts[step.name] = (
                    part.as_nested()
                    if isinstance(part, BoundPipeline)
                    else wire_model(step.model, number, part)
                )
            bound = BoundPipeline(self, wire_pipeline(self.graph, parts), key)
            kept = [each for each in self._bindings.items() if not each[1].is_outdated]
            self._bindings = dict([*kept[1 - KEPT_BINDINGS :], (key, bound)])
        return bound

    def _find(self, step: StepConfig, draws: bool, within: Sequence[str]) -> tuple[int, Deployment]:
        if step.model in within:
            cycle = " -> ".join(map(repr, [*within, step.model]))
            raise BadConfig(f"Step {step.name!r} closes a cycle of pipelines: {cycle}.")
        try:
            entry = (self._index.draw if draws else self._index.find)(step.model, step.version)
            if entry.state is DORMANT:
                raise StepAsleep(step.name, entry)
            if (deployment := entry.deployment) is None:
                raise entry.not_ready()
            if isinstance(deployment, Pipeline):
                if len(within) == DEEPEST:
                    raise BadConfig(f"Pipelines may be nested {DEEPEST} deep, and no deeper.")
                deployment = deployment.resolve(draws, within)
        except StepAsleep:
            raise
        except (NotFound, BadInput, BadConfig) as error:
            raise BadConfig(f"Step {step.name!r}: {error}") from None
        except NotReady as error:
            raise NotReady(f"Step {step.name!r}: {error}") from None
        return entry.version.number, deployment


class BoundPipeline(Deployment):
    """A pipeline over certain versions. It is what a request's codec sees."""

    def __init__(self, pipeline: Pipeline, wiring: Wiring, parts: Sequence[Deployment]) -> None:
        spec, config = _spec_of(wiring), pipeline.config
        super().__init__(pipeline.label, None, spec, config, _Interpreter(config, spec, wiring))
        self.id, self.leases = pipeline.id, pipeline.leases
        self.handling, self.usage = pipeline.handling, pipeline.usage
        self.pipeline = pipeline
        self.wiring = wiring
        self.steps = wiring.steps
        self.has_crops = wiring.has_crops
        self.has_own_task = bool(config.labels) and not self.has_crops
        self.history = [pipeline.history[step.name] for step in self.steps]
        self.deployments = [step.deployment for step in self.steps]
        self.own_models = [step.deployment.model for step in self.steps]  # without variants
        # For each step: by caller, the power of two of the size of a request's row, and precision.
        self.seen: list[dict[tuple[str, int, str], Seen]] = [{} for _ in self.steps]
        sources = [source for step in self.steps for source in step.inputs.values()]
        sources += [source for source, _ in wiring.outputs.values()]
        self.pools_embeddings = any(source.is_embedding for source in sources)
        self.followers = [
            [later for later, step in enumerate(self.steps) if index in step.after]
            for index in range(len(self.steps))
        ]
        self._held: list[Deployment] = [pipeline]
        for part in parts:
            self._held += part._held if isinstance(part, BoundPipeline) else [part]

    @property
    def models(self) -> list[LoadedModel]:
        return [model for step in self.steps for model in step.deployment.models]

    @property
    def is_outdated(self) -> bool:
        return any(model.why_closed for model in self.own_models)

    def as_nested(self) -> Wiring:
        """What a step that names this pipeline stands for."""
        if not (self.has_own_task and (task := self.interpreter.task)):
            return self.wiring
        return with_labels(self.wiring, task, labelled_output(self.config, self.spec).name)

    def lease(self) -> Lease:
        """Keeps the pipeline and all its steps' versions."""
        lease = Lease()
        for deployment in self._held:
            lease = deployment.leases.take(lease)
        return lease


class _Interpreter(Interpreter):
    """Takes what all the first steps take, and has the task of the first result."""

    def __init__(self, config: ModelConfig, spec: ModelSpec, wiring: Wiring) -> None:
        super().__init__(config, spec, 0, None)
        self._first_steps = wiring.first_steps
        if all(step.reads_media for step in self._first_steps):
            readers = [step.deployment.interpreter for step in self._first_steps]
            self.images = readers[0].images if all(each.images for each in readers) else None
            self.texts = readers[0].texts if all(each.texts for each in readers) else None
        if wiring.results and not self.task:
            answering = wiring.steps[wiring.results[0]]
            self.task = answering.task
            if self.texts and not answering.labelled:
                self.ranker = answering.deployment.interpreter.ranker

    def reader(self, media: Media) -> Reader:
        readers = []
        for step in self._first_steps:
            try:
                if not step.reads_media:
                    raise BadInput("It takes tensors from the request, so send tensors.")
                readers.append(step.deployment.interpreter.reader(media))
            except DuolaneError as error:
                raise in_step(step.name, error) from None
        return readers[0]


def in_step(step: str, error: DuolaneError) -> DuolaneError:
    """The same error, naming the step."""
    return type(error)(f"Step {step!r}: {error}", **error.details)


def _spec_of(wiring: Wiring) -> ModelSpec:
    specs = [step.deployment.spec for step in wiring.steps]
    inputs, outputs = tuple(wiring.inputs.values()), [out.tensor for out in wiring.outputs.values()]
    if wiring.has_crops and DETECTIONS in wiring.outputs:
        raise BadConfig(f"A pipeline that cuts crops has the output {DETECTIONS!r} already.")
    return ModelSpec(
        inputs=(PICTURES,) if wiring.has_crops else inputs,
        outputs=(FOUND, *outputs) if wiring.has_crops else tuple(outputs),
        nodes=sum(spec.nodes for spec in specs),
        precision=specs[0].precision if len({spec.precision for spec in specs}) == 1 else "fp32",
        probability_outputs=tuple(
            name
            for name, (source, _) in wiring.outputs.items()
            if source.name in specs[source.step].probability_outputs
        ),
        quantizes_dynamically=False,
    )
