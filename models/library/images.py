"""Transformers' image processors and timm's transforms, as the `image` section.

A preprocessor_config.json holds only some settings. The rest are the defaults of its processor.
"""

import re
from typing import TypeAlias, get_args

import numpy as np

from duolane.models.config.processing import PillowFilter
from duolane.models.library.files import PREPROCESSOR, PROCESSOR, ModelFiles
from duolane.models.library.settings import Document, LibrarySettings
from duolane.models.processing.images import picture_input
from duolane.models.signature import OnnxSignature

_BILINEAR, _BICUBIC = 2, 3
_HALF = [0.5] * 3, [0.5] * 3
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]

Sides: TypeAlias = int | list[int]  # the shorter side, or height and width

_FILTERS = get_args(PillowFilter)  # in the order of Pillow's numbers for them
_DETRS = ("Detr", "ConditionalDetr", "DeformableDetr")
_WITHOUT_CROP = (*_DETRS, "RTDetr", "Segformer")  # whatever their file says
# A picture's embedding is these models' first token, if the graph has no `pooler_output`.
_FIRST_TOKEN = (
    "vit",
    "vit_mae",
    "vit_msn",
    "deit",
    "dinov2",
    "dinov2_with_registers",
    "dinov3_vit",
)
_STRETCHED_FROM = 384  # from this size up, ConvNeXt's processor stretches a picture


def _processor(
    resample: int,
    statistics: tuple[list[float], list[float]],
    size: int | list[int],
    **others: object,
) -> Document:
    return {
        "resample": resample,
        "do_normalize": True,
        "image_mean": statistics[0],
        "image_std": statistics[1],
        "size": size,
        "default_to_square": True,  # else a size of one number is the shorter side
        **others,
    }


_CROPS = {"default_to_square": False, "do_center_crop": True, "crop_size": 224}
_PROCESSORS = {
    "Beit": _processor(_BICUBIC, _HALF, 224, crop_size=224),
    "Bit": _processor(_BICUBIC, _CLIP, 224) | _CROPS,
    "Blip": _processor(_BICUBIC, _CLIP, 384),
    "ChineseCLIP": _processor(_BICUBIC, _CLIP, 224) | _CROPS,
    "CLIP": _processor(_BICUBIC, _CLIP, 224) | _CROPS,
    "ConvNext": _processor(_BICUBIC, _HALF, 384, default_to_square=False, crop_pct=0.875),
    "DeiT": _processor(_BICUBIC, _HALF, 256, do_center_crop=True, crop_size=224),
    **dict.fromkeys(_DETRS, _processor(_BILINEAR, _IMAGENET, 800, max_size=1333)),
    "EfficientNet": _processor(_BICUBIC, _HALF, 346, crop_size=289, include_top=True),
    "Levit": _processor(_BICUBIC, _IMAGENET, 224) | _CROPS,
    "MobileNetV1": _processor(_BILINEAR, _HALF, 256) | _CROPS,
    "MobileNetV2": _processor(_BILINEAR, _HALF, 256) | _CROPS,
    "MobileViT": _processor(_BICUBIC, _HALF, 224, do_flip_channel_order=True)
    | (_CROPS | {"crop_size": 256}),
    "PoolFormer": _processor(_BICUBIC, _IMAGENET, 224, crop_pct=0.9) | _CROPS,
    "Pvt": _processor(_BICUBIC, _IMAGENET, 224),
    "RTDetr": _processor(_BILINEAR, _IMAGENET, 640, do_normalize=False),
    "Segformer": _processor(_BILINEAR, _IMAGENET, 512),
    "Siglip": _processor(_BICUBIC, _HALF, [224, 224], default_to_square=False),
    "ViT": _processor(_BILINEAR, _HALF, 224),
}

# For a file that names no processor. These architectures use another's.
_MODEL_TYPES = {
    "Beit": "data2vec-vision",
    "Bit": "dinov2 focalnet hiera",
    "ConvNext": "convnextv2 cvt regnet resnet",
    "MobileViT": "mobilevitv2",
    "Pvt": "pvt_v2",
    "ViT": "dinat ijepa swiftformer swin swinv2 vit_mae vit_msn",
}
_BY_MODEL_TYPE = {kind.lower(): kind for kind in _PROCESSORS} | {
    name.replace("_", ""): kind for kind, names in _MODEL_TYPES.items() for name in names.split()
}


def _kind_of(saved: Document, config: Document) -> str:
    """The image processor's name, such as ViT, or an empty string if no file names it."""
    if code := saved.get("auto_map"):
        code = code.get("AutoImageProcessor") or code.get("AutoFeatureExtractor")
    if name := code or saved.get("image_processor_type") or saved.get("feature_extractor_type"):
        return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name))
    return _BY_MODEL_TYPE.get(str(config.get("model_type")).replace("_", ""), "")


def _defaults_of(kind: str, saved: Document) -> Document | None:
    """A processor's defaults, or None if it is unknown. With no name, they follow from `saved`."""
    if kind:
        return _PROCESSORS.get(kind)
    crops = saved.get("do_center_crop") or saved.get("crop_pct")
    normalizes = "image_mean" in saved
    return _processor(_BILINEAR, _HALF, 224, default_to_square=not crops, do_normalize=normalizes)


class _Unsupported(Exception):
    pass


def read_image(files: ModelFiles, model: OnnxSignature, settings: LibrarySettings) -> None:
    if picture_input(model.inputs) is not None:
        read_processor(files, settings)


def read_processor(files: ModelFiles, settings: LibrarySettings) -> None:
    config = files.config()
    processor = files.document(PROCESSOR).get("image_processor") or files.document(PREPROCESSOR)
    # Both libraries are given pictures that Pillow has converted to RGB.
    keys: Document = {"convert": "pillow", "fit": "crop"}
    try:
        if "pretrained_cfg" in config:
            file = "config.json"
            _from_timm(config["pretrained_cfg"], keys)
        elif processor:
            file = PREPROCESSOR
            _from_transformers(processor, _kind_of(processor, config), keys)
        else:
            return
    except _Unsupported as setting:
        settings.add_unsupported(f"In {file}, {setting}.", "image", "image.resize", "image.crop")
    settings.keys["image"] = keys


def read_image_embedding(
    files: ModelFiles, model: OnnxSignature, settings: LibrarySettings
) -> None:
    """For a model without a head: the output that its library gives as a picture's features."""
    config, tokens = files.config(), model.output("last_hidden_state")
    pooled = model.output("image_embeds") or model.output("pooler_output")
    if "pretrained_cfg" in config and config.get("num_classes") == 0:
        pooled = pooled or (model.outputs[0] if len(model.outputs[0].shape or ()) == 2 else None)
    if pooled:
        settings.keys["image_embedding"] = {"output": pooled.name, "pooling": "none"}
    elif tokens and config.get("model_type") in _FIRST_TOKEN:
        settings.keys["image_embedding"] = {"output": tokens.name, "pooling": "cls"}


def _from_timm(config: Document, keys: Document) -> None:
    keys |= {
        "resample": config.get("interpolation") or "bicubic",
        "crop_rounding": "even",
        "scale": 1 / 255,
        "mean": config.get("mean") or [0.485, 0.456, 0.406],
        "std": config.get("std") or [0.229, 0.224, 0.225],
        "channel_order": "RGB",
    }
    crop = list((config.get("input_size") or (3, 224, 224))[1:])
    resize = [int(side / (config.get("crop_pct") or 0.875)) for side in crop]
    mode = config.get("crop_mode") or "center"
    if mode != "squash" and (mode != "center" or resize[0] != resize[1]):
        raise _Unsupported(f"Duolane lacks `crop_mode` {mode!r} for a size of {crop}")
    keys |= {"resize": resize if mode == "squash" else resize[0], "crop": crop}


def _from_transformers(saved: Document, kind: str, keys: Document) -> None:
    saved = {key: value for key, value in saved.items() if value is not None}
    defaults = _defaults_of(kind, saved)
    processor = (defaults or _defaults_of("", saved) or {}) | saved
    keys |= _values(processor, kind)
    keys |= {"resample": _FILTERS[processor["resample"]], "crop_rounding": "down"}
    if defaults is None:
        raise _Unsupported(f"the processor is {kind}'s, whose steps Duolane does not know")
    if processor.get("do_pad") and processor.get("pad_size"):
        raise _Unsupported("`do_pad` pads pictures, which Duolane does not")
    if not processor.get("do_resize", True):
        raise _Unsupported("`do_resize` is off, and Duolane resizes every picture")

    if kind in _DETRS and (kept := _kept_aspect(processor)):
        keys |= kept
        return
    resize, crop = _geometry(processor, kind)
    if crop is None and isinstance(resize, int):
        raise _Unsupported("`size` keeps each picture's shape, with no limit to the longer side")
    crop = crop or _both(resize)
    if any(kept > side for kept, side in zip(crop, _both(resize), strict=True)):
        raise _Unsupported("`crop_size` is over `size`, which pads pictures, as Duolane does not")
    keys |= {"resize": resize, "crop": crop}


def _values(processor: Document, kind: str) -> Document:
    """The steps after resizing, folded into `(pixel * scale - mean) / std`."""
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    deviation = np.asarray(processor["image_std"], float)
    mean, std = np.asarray(0.0), np.asarray(1.0)
    if processor["do_normalize"] and kind != "MobileViT":
        mean, std = np.asarray(processor["image_mean"], float), deviation
    if kind in ("EfficientNet", ""):
        if processor.get("rescale_offset") and processor.get("do_rescale", True):
            mean = mean + 1
        if processor.get("include_top"):
            std = std * deviation
    is_flipped = kind in ("MobileViT", "") and processor.get("do_flip_channel_order")
    return {
        "scale": scale,
        "mean": mean.tolist(),
        "std": std.tolist(),
        "channel_order": "BGR" if is_flipped else "RGB",
    }


def _kept_aspect(processor: Document) -> Document | None:
    """DETR's sizes, unless its file gives a height and a width."""
    size = processor["size"]
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": processor["max_size"]}
    if not (isinstance(size, dict) and size.get("shortest_edge") and size.get("longest_edge")):
        return None
    sides = {"resize": size["shortest_edge"], "max_side": size["longest_edge"]}
    return {"fit": "keep_aspect", "crop": None, **sides}


def _geometry(processor: Document, kind: str) -> tuple[Sides, list[int] | None]:
    """The size to resize to, and that of the crop."""
    size = _sides(processor, "size", processor["default_to_square"])
    crop = None
    if processor.get("do_center_crop") and kind not in _WITHOUT_CROP:
        crop = _both(_sides(processor, "crop_size", True) if "crop_size" in processor else size)
    share = processor.get("crop_pct")
    if kind == "ConvNext" or (not kind and share and not crop):
        side = min(_both(size))
        if side >= _STRETCHED_FROM:
            return [side, side], crop
        # Two crops in a row are one, unless both leave an odd margin.
        if crop and any(kept > side or (side - kept) % 2 for kept in crop):
            raise _Unsupported("`crop_size` crops again, off the centre of what `crop_pct` left")
        return int(side / processor["crop_pct"]), crop or [side, side]
    if share and kind in ("PoolFormer", ""):
        height, width = (int(side / share) for side in _both(size))
        return height if height == width else [height, width], crop
    if kind == "Levit" and isinstance(size, int):
        return int(256 / 224 * size), crop
    return size, crop


def _sides(processor: Document, key: str, is_square: bool) -> Sides:
    size = processor[key]
    if isinstance(size, dict):
        size = {name: side for name, side in size.items() if side is not None}
    if isinstance(size, int):
        return [size, size] if is_square else size
    if isinstance(size, list):
        return [int(size[0]), int(size[1])]
    if size.keys() == {"height", "width"}:
        return [int(size["height"]), int(size["width"])]
    if size.keys() == {"shortest_edge"}:
        return int(size["shortest_edge"])
    raise _Unsupported(f"`{key}` is {size}, and Duolane needs a fixed shape")


def _both(size: Sides) -> list[int]:
    return [size, size] if isinstance(size, int) else size
