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

    resize: Side | tuple[Side, Side] | None = Field(
        default=None,
        description="The shorter side, or `[height, width]`. Without it, the picture is stretched "
        "to the input.",
    )
    fit: Literal["crop", "letterbox", "keep_aspect"] = Field(
        default="crop",
        description="`letterbox` puts the whole picture between grey margins. `keep_aspect` gives "
        "an input of variable size the picture's own shape, with `resize` as its "
        "shorter side.",
    )
    max_side: Side | None = Field(
        default=None,
        description="With `keep_aspect`, the most for the longer side. Without it, 4 times "
        "`resize`.",
    )
    resample: Literal[PillowFilter, "opencv_linear"] = Field(
        default="bilinear",
        description="One of Pillow's filters, or `opencv_linear`, which does not smooth a picture "
        "that it shrinks.",
    )
    crop: Side | tuple[Side, Side] | None = Field(
        default=None,
        description="A centre crop: one side or `[height, width]`. Without it, the input's size.",
    )
    crop_rounding: Literal["even", "down"] = Field(
        default="even",
        description="For an odd margin: `even` as in torchvision, or `down` as in Transformers.",
    )
    scale: float = Field(
        default=1 / 255, description="Multiplies each pixel of 0 to 255. Use 1 for a `UINT8` input."
    )
    mean: float | tuple[float, ...] = Field(
        default=0.0,
        description="Subtracted after scaling: one value, or one per channel in the model's order.",
    )
    std: Annotated[float, Field(gt=0)] | tuple[Annotated[float, Field(gt=0)], ...] = Field(
        default=1.0, description="Divides last: one value, or one per channel in the model's order."
    )
    layout: Literal["auto", "NCHW", "NHWC"] = Field(
        default="auto",
        description="The order of the input's axes. `auto` tells it from the input's shape.",
    )
    channel_order: Literal["RGB", "BGR"] = Field(
        default="RGB", description="The order in which the model takes the colours."
    )
    convert: Literal["viewer", "pillow"] = Field(
        default="viewer",
        description="`viewer` puts a transparent picture on white and applies a CMYK profile. "
        "`pillow` drops both.",
    )
    fast_resize: bool = Field(
        default=False,
        description="Decodes a large JPEG at a smaller size. This is faster, but shifts scores "
        "slightly.",
    )


class ImageEmbeddingConfig(Section):
    """How a picture's output becomes an embedding."""

    output: str | None = Field(
        default=None, description="The output to embed. Without it, the first."
    )
    pooling: Literal["none", "mean", "cls", "max"] = Field(
        default="none",
        description="How an output of shape `[batch, tokens, width]` becomes one vector.",
    )
    normalize: bool = Field(default=False, description="Scales the embedding to length 1.")


class TextConfig(Section):
    """How a text becomes tokens, and how the output becomes an embedding."""

    max_tokens: Annotated[int, Field(gt=2, le=1 << 20)] | None = Field(
        default=None,
        description="The longest text, with special tokens and the prompt. Without it, the "
        "input's fixed length, else the tokenizer's limit, else 512.",
    )
    truncate: bool = Field(
        default=True, description="Cuts a longer text. With `false`, it gets 400."
    )
    truncation_side: Literal["auto", "left", "right"] = Field(
        default="auto", description="The end that is cut off. `auto` is the tokenizer's."
    )
    prompt: Prompt = Field(
        default="", description="Goes before each text, as `query: ` does for E5."
    )
    prompts: dict[str, Prompt] = Field(
        default_factory=dict,
        max_length=1024,
        description="Other prompts by name, of which a request picks one with `prompt_name`.",
    )
    lowercase: bool = Field(default=False, description="Lowercases a text before tokenizing it.")
    pooling: Pooling = Field(
        default="none", description="How the tokens' vectors become one embedding."
    )
    pool_prompt: bool = Field(default=True, description="With `false`, pooling skips the prompt.")
    normalize: bool = Field(default=False, description="Scales the embedding to length 1.")
    dimensions: Annotated[int, Field(gt=0)] | None = Field(
        default=None, description="Keeps this many values of the embedding, after `normalize`."
    )
    output: str | None = Field(
        default=None, description="The output to embed. Without it, the first."
    )

    @property
    def embeds(self) -> bool:
        is_shaped = self.pooling != "none" or self.normalize or self.dimensions is not None
        return is_shaped or self.output is not None


class DetectConfig(Section):
    """Which outputs of a detector hold boxes and scores, and which boxes are returned."""

    packed: bool = Field(
        default=False, description="The first output has both boxes and scores, as YOLO's does."
    )
    boxes: str = Field(default="boxes", description="The output of shape `[batch, boxes, 4]`.")
    scores: str = Field(
        default="scores",
        description="The output of shape `[batch, boxes, classes]`, or `[batch, boxes]` with "
        "`classes`.",
    )
    classes: str | None = Field(
        default=None, description="The output with each box's class, if there is one."
    )
    box_format: Literal["xyxy", "yxyx", "xywh", "cxcywh"] = Field(
        default="xyxy",
        description="The order of a box's numbers. `xywh` is from the corner, and `cxcywh` from "
        "the centre.",
    )
    box_units: Literal["fraction", "pixels"] = Field(
        default="fraction",
        description="Whether boxes are in fractions or in pixels of the model's input.",
    )
    activation: Literal["none", "sigmoid", "softmax"] = Field(
        default="none", description="Applied to the scores, if they are logits."
    )
    background: Annotated[int, Field(ge=0)] | None = Field(
        default=None,
        description="A class number to leave out. Without it, the class with the label "
        "`background`.",
    )
    threshold: Share = Field(default=0.5, description="The lowest score to report.")
    overlap: Share = Field(
        default=0.45,
        description="The intersection over union above which a weaker box of the same class is "
        "dropped. 1 keeps all.",
    )
    max_detections: Annotated[int, Field(gt=0, le=1000)] = Field(
        default=100, description="The most for one picture."
    )
    all_classes: bool = Field(
        default=False,
        description="Reports a box for each class that reaches the threshold, and not only for "
        "its best.",
    )
    clip: bool = Field(default=True, description="Keeps boxes inside the picture.")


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
