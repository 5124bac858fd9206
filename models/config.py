"""The config that is uploaded beside a model."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from duolane.models.errors import BadConfig
from duolane.models.json_text import parse_json
from duolane.models.spec import ModelSpec, Shape

BackendName = Literal["auto", "opencl", "onnxruntime"]
Side = Annotated[int, Field(gt=0, le=16384)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ImageConfig(_Section):
    """How a picture becomes the model's input: `(pixel * scale - mean) / std`."""

    resize: Side | tuple[Side, Side] | None = None  # the shorter side, or height and width
    crop: Side | tuple[Side, Side] | None = None  # from the centre; by default the input's size
    scale: float = 1 / 255
    mean: float | tuple[float, ...] = 0.0
    std: Annotated[float, Field(gt=0)] | tuple[Annotated[float, Field(gt=0)], ...] = 1.0
    layout: Literal["auto", "NCHW", "NHWC"] = "auto"
    channel_order: Literal["RGB", "BGR"] = "RGB"


IMAGE_PRESETS = {
    "imagenet": ImageConfig(resize=256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
}


class Backends(_Section):
    latency: BackendName = "auto"
    throughput: BackendName = "auto"


class ModelConfig(_Section):
    image: ImageConfig | None = None
    labels: tuple[str, ...] | None = None
    softmax: bool | Literal["auto"] = "auto"
    deadline_ms: Annotated[float, Field(ge=0, le=1e9)] = 0
    batching: bool = True
    max_batch: Annotated[int, Field(gt=0, le=4096)] | None = None
    backends: Backends = Backends()
    host_nodes: tuple[str, ...] = ()
    shapes: dict[str, Annotated[tuple[tuple[PositiveInt, ...], ...], Field(min_length=1)]] = {}

    @field_validator("image", mode="before")
    @classmethod
    def _expand_preset(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value not in IMAGE_PRESETS:
            raise ValueError(f"expected an object or one of {', '.join(IMAGE_PRESETS)}")
        return IMAGE_PRESETS[value]

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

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


def parse_config(text: bytes, base: ModelConfig | None = None) -> ModelConfig:
    """Keys in `text` replace those of `base`, and null restores a default."""
    document = parse_json(text, "The config", BadConfig)
    if not isinstance(document, dict):
        raise BadConfig(f"The config must be a JSON object, not {type(document).__name__}.")
    merged = (base.as_json() if base else {}) | document
    known = ModelConfig.model_fields
    try:
        return ModelConfig.model_validate(
            {key: value for key, value in merged.items() if value is not None or key not in known}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            sections = {"image": ImageConfig.model_fields, "backends": Backends.model_fields}
            keys = ", ".join(sections.get(place.split(".")[0], known))
            raise BadConfig(f"The config has an unknown key {place!r}. Known: {keys}.") from error
        message = f"Config key {place!r}: {problem['msg']}, got {problem['input']!r:.80}."
        raise BadConfig(message) from error
