"""A pipeline's config, checked against the versions that its steps name, as one flat graph.

A step that names another pipeline is replaced by that pipeline's steps, so that all are admitted
together. A model is treated as a pipeline of one step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from duolane.models.config.pipeline import (
    MOST_STEPS,
    REQUEST,
    PipelineConfig,
    StepConfig,
    split_source,
)
from duolane.models.errors import BadConfig
from duolane.models.processing.tasks.base import Task
from duolane.models.processing.tasks.detections import Detector
from duolane.models.processing.tasks.embeddings import Embedder
from duolane.models.spec import VARIABLE, Shape, TensorSpec
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.routes import Routes

FROM_REQUEST = -1
EMBEDDING = "embedding"  # an embedder's pooled vector, which steps read as if it were an output

_UNTIMED = Routes((), ())


class Source(NamedTuple):
    step: int  # its place among the steps, or FROM_REQUEST
    name: str
    is_embedding: bool = False


class Output(NamedTuple):
    source: Source
    tensor: TensorSpec


class Labelled(NamedTuple):
    """The task of a nested pipeline that has `labels` of its own."""

    task: Task
    output: str  # as that pipeline names it
    source: Source  # in the step that this is attached to


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    name: str  # `outer/inner` for one of a nested pipeline
    model: str
    version: int
    deployment: Deployment
    inputs: Mapping[str, Source]
    after: Sequence[int] = ()
    reads_media: bool = True  # pictures, texts or crops may stand in for its `inputs`
    crops_of: int | None = None  # it runs once for each detection of this step
    labelled: Labelled | None = None

    @property
    def task(self) -> Task | None:
        return self.labelled.task if self.labelled else self.deployment.interpreter.task

    @property
    def from_request(self) -> dict[str, str]:
        """For each input that the request gives, its name there."""
        return {key: each.name for key, each in self.inputs.items() if each.step == FROM_REQUEST}

    @property
    def usual_routes(self) -> Routes:
        """For the shape that its model was timed with. If it could not be, they have no targets."""
        model, max_batch = self.deployment.model, self.deployment.config.max_batch
        return model.routes.for_shape(model.facts.home, max_batch) if model.facts.home else _UNTIMED


@dataclass(frozen=True, slots=True)
class Wiring:
    steps: Sequence[Step]  # each after those that it waits for
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, Output]
    results: Sequence[int]  # the steps whose tasks make the answer for a picture or a text
    optional_inputs: Mapping[str, TensorSpec] = field(default_factory=dict)

    @property
    def has_crops(self) -> bool:
        return any(step.crops_of is not None for step in self.steps)

    @property
    def first_steps(self) -> list[Step]:
        """Those that read the request."""
        return [step for step in self.steps if not step.after or step.from_request]


def wire_model(model: str, version: int, deployment: Deployment) -> Wiring:
    spec = deployment.spec
    sources = {tensor.name: Source(FROM_REQUEST, tensor.name) for tensor in spec.inputs}
    return Wiring(
        [Step("", model, version, deployment, sources)],
        {tensor.name: tensor for tensor in spec.inputs},
        {tensor.name: Output(Source(0, tensor.name), tensor) for tensor in spec.outputs},
        [0] if deployment.interpreter.task else [],
        {tensor.name: tensor for tensor in spec.optional_inputs},
    )


def with_labels(wiring: Wiring, task: Task, output: str) -> Wiring:
    """The same steps, whose only result is what `task` makes of one of their outputs."""
    steps, source = list(wiring.steps), wiring.outputs[output].source
    steps[source.step] = replace(steps[source.step], labelled=Labelled(task, output, source))
    return replace(wiring, steps=steps, results=[source.step])


def wire_pipeline(config: PipelineConfig, parts: Mapping[str, Wiring]) -> Wiring:
    """`parts` is what each step names. Raises BadConfig, naming the step, if they do not fit."""
    graph = _Graph()
    for step in config.in_order:
        graph.add(step, parts[step.name])
    return graph.finish(config)


class _Graph:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._inputs: dict[str, TensorSpec] = {}
        # By the name of a step in the config:
        self._outputs: dict[str, dict[str, Output]] = {}
        self._results: dict[str, list[int]] = {}
        self._crops_of: dict[str, int | None] = {}

    def add(self, config: StepConfig, part: Wiring) -> None:
        name, first = config.name, len(self._steps)
        if first + len(part.steps) > MOST_STEPS:
            raise _unfit(name, f"brings it to over {MOST_STEPS} steps, with those that are nested")
        if any(step.deployment.config.generate for step in part.steps):
            raise _unfit(name, f"names {config.model!r}, which generates text, and no step may")
        sources: dict[str, Source] = {}
        if config.each:
            crops_of: int | None = self._detector(name, split_source(config.each)[0])
            if not all(step.reads_media for step in part.first_steps):
                raise _unfit(name, f"gets crops, but {config.model!r} takes only tensors")
        else:
            sources = self._sources(config, part)
            crops_of = self._common_crops(name, sources)
        reads_media = all(source.step == FROM_REQUEST for source in sources.values())

        def moved(source: Source) -> Source:
            return source._replace(step=first + source.step)

        for step in part.steps:
            own = {key: moved(s) for key, s in step.inputs.items() if s.step != FROM_REQUEST}
            given = {
                key: sources[source.name]
                for key, source in step.inputs.items()
                if source.step == FROM_REQUEST and source.name in sources
            }
            defaults = {key: sources[key] for key in part.optional_inputs if key in sources}
            inputs = own | given | defaults
            detector = crops_of if step.crops_of is None else first + step.crops_of
            after = {source.step for source in inputs.values()} | {detector}
            self._steps.append(
                replace(
                    step,
                    name=f"{name}/{step.name}" if step.name else name,
                    inputs=inputs,
                    after=sorted(each for each in after if each is not None and each >= 0),
                    reads_media=step.reads_media and reads_media and not defaults,
                    crops_of=detector,
                )
            )
        self._crops_of[name] = crops_of
        self._results[name] = [first + step for step in part.results]
        self._outputs[name] = {k: Output(moved(s), t) for k, (s, t) in part.outputs.items()}

    def finish(self, config: PipelineConfig) -> Wiring:
        read = {name for step in config.steps if not step.each for name in step.after}
        cropped = {name for step in config.steps if step.each for name in step.after}
        cropped |= {name for name, own in self._results.items() if own != self._own_results(name)}
        last = [step.name for step in config.steps if step.name not in read - cropped]
        results = sorted(step for name in last for step in self._results[name])
        wiring = Wiring(self._steps, self._inputs, {}, results)
        if wiring.has_crops:
            self._check_crops(wiring, last)
        if config.outputs:
            outputs = {name: self._named(name, source) for name, source in config.outputs.items()}
            return replace(wiring, outputs=outputs, results=results if wiring.has_crops else [])
        return wiring if wiring.has_crops else replace(wiring, outputs=self._outputs_of(last))

    def _sources(self, config: StepConfig, part: Wiring) -> dict[str, Source]:
        name, known = config.name, {**part.inputs, **part.optional_inputs}
        if part.has_crops:
            if config.inputs:
                raise _unfit(name, "cuts crops from the request's picture, so it has no `inputs`")
            return {}
        texts = config.inputs or {key: self._as_sent(name, t) for key, t in part.inputs.items()}
        for key in texts.keys() - known.keys():
            raise _unfit(name, f"gives {key!r:.150}, but the inputs are {list(part.inputs)}")
        for key in part.inputs.keys() - texts.keys():
            raise _unfit(name, f"gives no source for the input {key!r}")
        sources = {}
        for key, text in texts.items():
            step, tensor = split_source(text)
            if step == REQUEST:
                source, given = Source(FROM_REQUEST, tensor), self._inputs.get(tensor, known[key])
            else:
                source, given = self._output(f"Step {name!r}", text)
            if (common := _common(given, known[key])) is None:
                raise _unfit(
                    name,
                    f"takes {_described(known[key])} as {key!r}, but {text!r} is "
                    f"{_described(given)}",
                )
            if step == REQUEST:
                self._inputs[tensor] = replace(common, name=tensor)
            sources[key] = source
        return sources

    def _as_sent(self, step: str, tensor: TensorSpec) -> str:
        """Models that read the same picture may give one name to inputs of different sizes."""
        is_free = _common(self._inputs.get(tensor.name, tensor), tensor)
        return f"{REQUEST}.{tensor.name}" if is_free else f"{REQUEST}.{step}.{tensor.name}"

    def _output(self, reader: str, text: str) -> Output:
        step, tensor = split_source(text)
        outputs = dict(self._outputs[step])
        for index in self._own_results(step):
            if isinstance(task := self._steps[index].deployment.interpreter.task, Embedder):
                vector = TensorSpec(EMBEDDING, "FP32", (VARIABLE, task.width))
                outputs.setdefault(EMBEDDING, Output(Source(index, EMBEDDING, True), vector))
        if tensor not in outputs:
            raise BadConfig(
                f"{reader} reads {text!r:.150}, but step {step!r} gives {list(outputs)}."
            )
        return outputs[tensor]

    def _own_results(self, name: str) -> list[int]:
        """A step's results, without those that a nested pipeline attaches to its detections."""
        return [i for i in self._results[name] if self._steps[i].crops_of == self._crops_of[name]]

    def _detector(self, name: str, named: str) -> int:
        for index in self._own_results(named):
            if isinstance(self._steps[index].task, Detector):
                return index
        raise _unfit(name, f"needs detections, but the model of step {named!r} has no `detect`")

    def _common_crops(self, name: str, sources: Mapping[str, Source]) -> int | None:
        found = {
            None if step == FROM_REQUEST else self._steps[step].crops_of
            for step, *_ in sources.values()
        }
        if len(found) > 1:
            raise _unfit(name, "mixes tensors of crops with tensors of something else")
        return found.pop() if found else None

    def _check_crops(self, wiring: Wiring, last: Sequence[str]) -> None:
        for step in (*wiring.first_steps, *(step for step in wiring.steps if step.reads_media)):
            if not (step.reads_media and step.deployment.interpreter.images):
                raise _unfit(step.name, "gets a picture, so it needs an `image` config and no more")
        for name in last:
            if self._crops_of[name] is not None and not self._results[name]:
                raise _unfit(
                    name,
                    "adds nothing to a detection. Give its model `labels` or `image_embedding`",
                )

    def _named(self, name: str, text: str) -> Output:
        source, tensor = self._output(f"Output {name!r:.80}", text)
        if self._steps[source.step].crops_of is not None:
            raise BadConfig(
                f"Output {name!r:.80} reads {text!r:.150}, but step {split_source(text)[0]!r} runs "
                "on crops. Its results are in the detections."
            )
        return Output(source, replace(tensor, name=name))

    def _outputs_of(self, steps: Sequence[str]) -> dict[str, Output]:
        """By their own names or, where steps share one, as `STEP.OUTPUT`."""
        names = [name for step in steps for name in self._outputs[step]]
        outputs = {}
        for step in steps:
            for name, (source, tensor) in self._outputs[step].items():
                key = name if names.count(name) == 1 else f"{step}.{name}"
                outputs[key] = Output(source, replace(tensor, name=key))
        return outputs


def _common(given: TensorSpec, wanted: TensorSpec) -> TensorSpec | None:
    """The tensors that are both, or None if there are none."""
    if given.datatype != wanted.datatype:
        return None
    if given.shape is None or wanted.shape is None:
        return wanted if given.shape is None else given
    if len(given.shape) != len(wanted.shape):
        return None
    shape: Shape = tuple(map(max, given.shape, wanted.shape))
    return replace(given, shape=shape) if given.accepts(shape) and wanted.accepts(shape) else None


def _described(tensor: TensorSpec) -> str:
    return tensor.datatype if tensor.shape is None else f"{tensor.datatype} {list(tensor.shape)}"


def _unfit(step: str, problem: str) -> BadConfig:
    return BadConfig(f"Step {step!r} {problem}.")
