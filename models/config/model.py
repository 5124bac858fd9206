"""A model's whole config, and reading one from JSON."""

import json
from math import ceil
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from duolane.models.config.generation import GenerateConfig
from duolane.models.config.pipeline import PipelineConfig, StepConfig
from duolane.models.config.problems import explain
from duolane.models.config.processing import (
    PRESETS,
    DetectConfig,
    ImageConfig,
    ImageEmbeddingConfig,
    TextConfig,
)
from duolane.models.config.reshape import Reshape
from duolane.models.config.section import Section
from duolane.models.errors import BadConfig
from duolane.models.json_text import parse_json_file
from duolane.models.spec import ModelSpec, Shape, TensorSpec

BackendName = Literal["auto", "opencl", "onnxruntime"]
Milliseconds = Annotated[float, Field(ge=0, le=1e9)]
ShapeList = Annotated[tuple[tuple[PositiveInt, ...], ...], Field(min_length=1)]


# The others are about a model's own graph, which a pipeline lacks.
_FOR_PIPELINES = {
    *("pipeline", "deadline_ms", "queue_timeout_ms", "queue_timeout_ms_by_priority"),
    *("labels", "labels_output", "other_labels", "softmax", "multi_label"),
    *("batching", "max_batch", "parameters"),
}


class Backends(Section):
    """The engine of each lane. An upload fails if a named engine cannot run the model."""

    latency: Literal[BackendName, "overlay"] = Field(
        default="auto",
        description="For the lane that runs one request at a time. `auto` takes OpenCL if it can "
        "run the model, and `overlay` is the FPGA's.",
    )
    throughput: BackendName = Field(
        default="auto",
        description="For the lane that runs batches. `auto` takes OpenCL if it measures faster.",
    )


class ModelConfig(Section):
    """How a model is served. Every key is optional, and an unknown key is an error."""

    image: ImageConfig | None = Field(
        default=None,
        description="Lets the model take pictures, and says how they become its input.",
    )
    text: TextConfig | None = Field(
        default=None, description="How the model takes texts. It needs a tokenizer."
    )
    detect: DetectConfig | None = Field(
        default=None, description="Makes the model a detector, whose results are `detections`."
    )
    image_embedding: ImageEmbeddingConfig | None = Field(
        default=None,
        description="Makes each picture's result an `embedding`. `{}` takes the first output.",
    )
    generate: GenerateConfig | None = Field(
        default=None, description="Makes the model a language model, for chats and completions."
    )
    pipeline: PipelineConfig | None = Field(
        default=None, description="Makes a version without a file, whose steps run other models."
    )
    labels: tuple[str, ...] | None = Field(
        default=None,
        description="The classes' names. With them, results are `classes`, or `entities` for an "
        "output with a row for each token.",
    )
    labels_output: str | None = Field(
        default=None, description="The output that `labels` describes. Without it, the first."
    )
    softmax: bool | Literal["auto"] = Field(
        default="auto",
        description="Whether scores are the softmax of the output. `auto` applies one unless the "
        "graph ends in Softmax or Sigmoid.",
    )
    multi_label: bool | Literal["auto"] = Field(
        default="auto",
        description="Whether each class's score is a sigmoid of its own. `auto` does so for a "
        "model with one class.",
    )
    deadline_ms: Milliseconds = Field(
        default=0, description="The deadline of requests that give none. 0 is none."
    )
    queue_timeout_ms: Milliseconds = Field(
        default=0,
        description="A request that has queued this long gets 504, unless it has `on_miss=run`. 0 "
        "is no limit.",
    )
    queue_timeout_ms_by_priority: dict[NonNegativeInt, Milliseconds] = Field(
        default_factory=dict,
        description='`queue_timeout_ms` for single priorities, as in `{"1": 0}`.',
    )
    batching: bool = Field(default=True, description="With `false`, requests never share a run.")
    max_batch: Annotated[int, Field(gt=0, le=4096)] | None = Field(
        default=None,
        description="The most rows in a batch. Without it, the server measures, up to 32.",
    )
    backends: Backends = Field(default=Backends(), description="The engine of each lane.")
    shards: Annotated[int, Field(gt=0)] = Field(
        default=1, description="The number of devices that one run of a Transformer is spread over."
    )
    host_nodes: tuple[str, ...] = Field(
        default=(),
        description="Nodes to keep off the OpenCL device, by their names or their outputs'.",
    )
    shapes: dict[str, ShapeList] = Field(
        default_factory=dict,
        description='Shapes to compile and time at load, by input, as in `{"x": [[1, 3, 480, '
        "640]]}`.",
    )
    reshape: dict[str, Reshape] = Field(
        default_factory=dict,
        description="By input or output: a shape for callers that differs from the model's own.",
    )
    outputs: tuple[str, ...] = Field(
        default=(), description="The outputs to serve. If it is empty, all."
    )
    other_labels: dict[str, tuple[str, ...]] = Field(
        default_factory=dict,
        description="Labels for further outputs, by output, for Triton's `classification`.",
    )
    parameters: dict[str, str] = Field(
        default_factory=dict,
        description="Strings that `/v2/models/{name}/config` returns to Triton's clients.",
    )

    @field_validator(*PRESETS, mode="before")
    @classmethod
    def _expand_preset(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        if value not in (presets := PRESETS[str(info.field_name)]):
            raise ValueError(f"it takes an object or one of {', '.join(presets)}")
        return presets[value]

    @model_validator(mode="after")
    def _check_pipeline(self) -> Self:
        if self.pipeline and (others := sorted(self.as_json().keys() - _FOR_PIPELINES)):
            raise ValueError(f"a pipeline has no `{others[0]}`. Set that on its step's model")
        return self

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def queue_timeout_ns(self, priority: int) -> int:
        return ceil(1e6 * self.queue_timeout_ms_by_priority.get(priority, self.queue_timeout_ms))

    def listed_shapes(self, spec: ModelSpec) -> list[dict[str, Shape]]:
        """`shapes`, regrouped so that each entry is for one run."""
        inputs = {tensor.name: tensor for tensor in spec.inputs}
        for name, shapes in self.shapes.items():
            if name not in inputs:
                raise BadConfig(f"shapes names {name!r}, but the inputs are {list(inputs)}.")
            for shape in shapes:
                if not inputs[name].accepts(shape):
                    expected = list(inputs[name].shape or ())
                    raise BadConfig(
                        f"shapes gives {name!r} {list(shape)}, but it takes {expected}."
                    )
        if len({len(shapes) for shapes in self.shapes.values()}) > 1:
            raise BadConfig("shapes must list the same number of shapes for each input.")
        runs = zip(*self.shapes.values(), strict=True)
        return [dict(zip(self.shapes, run, strict=True)) for run in runs]


MERGED_SECTIONS = ("image", "text", "detect", "image_embedding", "generate")  # changed key by key
_SECTIONS: dict[str, type[Section]] = {
    "image": ImageConfig,
    "text": TextConfig,
    "detect": DetectConfig,
    "image_embedding": ImageEmbeddingConfig,
    "generate": GenerateConfig,
    "pipeline": PipelineConfig,
    "backends": Backends,
    "reshape": Reshape,
}


def find_output(spec: ModelSpec, key: str, name: str | None) -> TensorSpec:
    """The numeric output that the config's `key` names, or the first if it names none."""
    for output in spec.outputs:
        if name in (None, output.name) and output.datatype != "BYTES":
            return output
    names = [output.name for output in spec.outputs if output.datatype != "BYTES"]
    raise BadConfig(f"{key} is {name!r:.80}, but the model's numeric outputs are {names}.")


def parse_config(text: bytes, base: ModelConfig | None = None) -> ModelConfig:
    """Keys in `text` replace those of `base`, also inside MERGED_SECTIONS. Null resets one."""
    document = parse_json_file(text, "The config", BadConfig, unique_keys=True)
    if not isinstance(document, dict):
        raise BadConfig('The config must be a JSON object, as in {"deadline_ms": 200}.')
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:  # it could not be stored
        half = error.object[error.start]
        raise BadConfig(f"The config has {half!a}, which is half of a character.") from error
    if document.get("labels") == []:
        raise BadConfig("The config's `labels` are empty. Name the classes, or set it to null.")
    earlier = base.as_json() if base else {}
    merged = earlier | document
    for name in MERGED_SECTIONS:
        if isinstance(keys := document.get(name), dict):
            known = _SECTIONS[name].model_fields
            keys = earlier.get(name, {}) | keys
            merged[name] = {k: v for k, v in keys.items() if v is not None or k not in known}
    known = ModelConfig.model_fields
    given = {key: value for key, value in merged.items() if value is not None or key not in known}
    try:
        return ModelConfig.model_validate(given)
    except ValidationError as error:
        place, complaint = explain(error.errors(), given)
        if error.errors()[0]["type"] == "extra_forbidden":
            section = _SECTIONS.get(place.split(".")[0], ModelConfig)
            keys = ", ".join((StepConfig if ".steps[" in place else section).model_fields)
            raise BadConfig(f"The config has an unknown key {place!r}. Known: {keys}.") from error
        subject = f"The config's {place!r}" if place else "The config"
        raise BadConfig(f"{subject} {complaint}.") from error
