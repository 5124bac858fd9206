"""The sections of a config that say how pictures and texts are read, and outputs presented."""

from typing import Annotated, Literal

from pydantic import Field

from duolane.models.config.section import Section

Side = Annotated[int, Field(gt=0, le=16384)]
Share = Annotated[float, Field(ge=0, le=1)]
PillowFilter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
Prompt = Annotated[str, Field(max_length=1 << 16)]
Pooling = Literal["none", "mean", "cls", "max", "last", "weighted_mean", "mean_sqrt_len"]


class ImageConfig(Section):
    """How a picture becomes the model's input: `(pixel * scale - mean) / std`."""

    resize: Side | tuple[Side, Side] | None = None  # the shorter side, or height and width
    fit: Literal["crop", "letterbox", "keep_aspect"] = "crop"
    max_side: Side | None = None  # with `keep_aspect`, the most for the longer side
    resample: Literal[PillowFilter, "opencv_linear"] = "bilinear"
    crop: Side | tuple[Side, Side] | None = None  # from the centre; by default the input's size
    crop_rounding: Literal["even", "down"] = "even"  # as in torchvision, or as in Transformers
    scale: float = 1 / 255
    mean: float | tuple[float, ...] = 0.0
    std: Annotated[float, Field(gt=0)] | tuple[Annotated[float, Field(gt=0)], ...] = 1.0
    layout: Literal["auto", "NCHW", "NHWC"] = "auto"
    channel_order: Literal["RGB", "BGR"] = "RGB"
    convert: Literal["viewer", "pillow"] = "viewer"  # Pillow drops transparency and ink profiles
    fast_resize: bool = False  # shrinks a large picture coarsely first, which moves scores


class ImageEmbeddingConfig(Section):
    """How a picture's output becomes an embedding."""

    output: str | None = None  # by default the first
    pooling: Literal["none", "mean", "cls", "max"] = "none"
    normalize: bool = False


class TextConfig(Section):
    """How a text becomes tokens, and how the output becomes an embedding."""

    max_tokens: Annotated[int, Field(gt=2, le=1 << 20)] | None = None
    truncate: bool = True
    truncation_side: Literal["auto", "left", "right"] = "auto"  # by default the tokenizer's
    prompt: Prompt = ""  # goes before each text
    prompts: dict[str, Prompt] = Field(default_factory=dict, max_length=1024)  # others, by name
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

    packed: bool = False  # the first output has boxes and scores, as YOLO's does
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
    all_classes: bool = False  # a box is reported for each class that passes, not only its best
    clip: bool = True  # to the picture


PRESETS: dict[str, dict[str, Section]] = {
    "image": {
        "imagenet": ImageConfig(resize=256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        "yolo": ImageConfig(resize=(640, 640), fit="letterbox", resample="opencv_linear"),
    },
    "detect": {
        "yolo": DetectConfig(
            packed=True, box_units="pixels", threshold=0.25, overlap=0.7, max_detections=300
        ),
    },
}
