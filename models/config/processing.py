"""The `image`, `text` and `detect` sections, which configure pre- and postprocessing."""

from typing import Annotated, Literal

from pydantic import Field

from duolane.models.config.section import Section

Side = Annotated[int, Field(gt=0, le=16384)]
Share = Annotated[float, Field(ge=0, le=1)]
Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
Pooling = Literal["none", "mean", "cls", "max", "last", "weighted_mean", "mean_sqrt_len"]


class ImageConfig(Section):
    """How a picture becomes the model's input: `(pixel * scale - mean) / std`."""

    resize: Side | tuple[Side, Side] | None = None  # the shorter side, or height and width
    resample: Filter = "bilinear"
    crop: Side | tuple[Side, Side] | None = None  # from the centre; by default the input's size
    crop_rounding: Literal["even", "down"] = "even"  # as in torchvision, or as in Transformers
    scale: float = 1 / 255
    mean: float | tuple[float, ...] = 0.0
    std: Annotated[float, Field(gt=0)] | tuple[Annotated[float, Field(gt=0)], ...] = 1.0
    layout: Literal["auto", "NCHW", "NHWC"] = "auto"
    channel_order: Literal["RGB", "BGR"] = "RGB"
    convert: Literal["viewer", "pillow"] = "viewer"  # Pillow drops transparency and ink profiles
    fast_resize: bool = False  # shrinks a large picture coarsely first, which moves scores


IMAGE_PRESETS = {
    "imagenet": ImageConfig(resize=256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
}


class TextConfig(Section):
    """How a text becomes tokens, and how the output becomes an embedding."""

    max_tokens: Annotated[int, Field(gt=2, le=1 << 20)] | None = None
    truncate: bool = True
    truncation_side: Literal["auto", "left", "right"] = "auto"  # by default the tokenizer's
    prompt: Annotated[str, Field(max_length=1 << 16)] = ""  # goes before each text
    lowercase: bool = False
    pooling: Pooling = "none"
    pool_prompt: bool = True
    normalize: bool = False
    dimensions: Annotated[int, Field(gt=0)] | None = None  # the first so many, after `normalize`
    output: str | None = None  # by default the first

    @property
    def embeds(self) -> bool:
        is_shaped = self.pooling != "none" or self.normalize or self.dimensions is not None
        return is_shaped or self.output is not None


class DetectConfig(Section):
    """Which outputs of a detector hold boxes and scores, and which boxes are returned."""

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
