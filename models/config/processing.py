"""The parts of a config that say what a model's inputs and outputs mean."""

from typing import Annotated, Literal

from pydantic import Field

from duolane.models.config.section import Section

Side = Annotated[int, Field(gt=0, le=16384)]
Share = Annotated[float, Field(ge=0, le=1)]


class ImageConfig(Section):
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


class TextConfig(Section):
    """How a text becomes tokens, and how the output becomes an embedding."""

    max_tokens: Annotated[int, Field(gt=2, le=1 << 20)] | None = None
    truncate: bool = True
    pooling: Literal["none", "mean", "cls", "max", "last"] = "none"
    normalize: bool = False
    output: str | None = None  # by default the first

    @property
    def embeds(self) -> bool:
        return self.pooling != "none" or self.normalize or self.output is not None


class DetectConfig(Section):
    """Which outputs of a detector mean what, and which boxes are worth telling."""

    boxes: str = "boxes"
    scores: str = "scores"  # for each box and class or, with `classes`, for each box
    classes: str | None = None
    box_format: Literal["xyxy", "yxyx", "xywh", "cxcywh"] = "xyxy"
    box_units: Literal["fraction", "pixels"] = "fraction"  # of the model's input
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    background: Annotated[int, Field(ge=0)] | None = None  # by default the label of that name
    threshold: Share = 0.5
    overlap: Share = 0.45  # intersection over union
    max_detections: Annotated[int, Field(gt=0, le=1000)] = 100
