"""A model's whole config, and reading one from JSON."""

import json
from math import ceil
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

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


class Backends(Section):
    latency: Literal[BackendName, "overlay"] = "auto"
    throughput: BackendName = "auto"


class ModelConfig(Section):
    image: ImageConfig | None = None
    text: TextConfig | None = None
    detect: DetectConfig | None = None
    image_embedding: ImageEmbeddingConfig | None = None
    labels: tuple[str, ...] | None = None
    labels_output: str | None = None  # the one with the classes' scores; by default the first
    softmax: bool | Literal["auto"] = "auto"
    multi_label: bool | Literal["auto"] = "auto"  # each class gets a sigmoid of its own
    deadline_ms: Milliseconds = 0
    queue_timeout_ms: Milliseconds = 0  # the longest wait behind other work; 0 is any
    queue_timeout_ms_by_priority: dict[NonNegativeInt, Milliseconds] = Field(default_factory=dict)
    batching: bool = True
    max_batch: Annotated[int, Field(gt=0, le=4096)] | None = None
    backends: Backends = Backends()
    host_nodes: tuple[str, ...] = ()
    shapes: dict[str, ShapeList] = Field(default_factory=dict)
    reshape: dict[str, Reshape] = Field(default_factory=dict)  # by input or output
    outputs: tuple[str, ...] = ()  # those that are served; by default all
    other_labels: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # by output
    parameters: dict[str, str] = Field(default_factory=dict)  # for Triton's clients to read

    @field_validator(*PRESETS, mode="before")
    @classmethod
    def _expand_preset(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        if value not in (presets := PRESETS[str(info.field_name)]):
            raise ValueError(f"it takes an object or one of {', '.join(presets)}")
        return presets[value]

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


MERGED_SECTIONS = ("image", "text", "detect", "image_embedding")  # changed key by key
_SECTIONS: dict[str, type[Section]] = {
    "image": ImageConfig,
    "text": TextConfig,
    "detect": DetectConfig,
    "image_embedding": ImageEmbeddingConfig,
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
            keys = ", ".join(_SECTIONS.get(place.split(".")[0], ModelConfig).model_fields)
            raise BadConfig(f"The config has an unknown key {place!r}. Known: {keys}.") from error
        raise BadConfig(f"The config's {place!r} {complaint}.") from error
