"""The image processors of Transformers that Duolane can follow, and what each does by default.

A preprocessor_config.json holds only some of the settings. The rest depend on its processor.
"""

import re

from duolane.models.library.settings import Document

_BILINEAR, _BICUBIC = 2, 3
_HALF = [0.5] * 3, [0.5] * 3
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]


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
    "Detr": _processor(_BILINEAR, _IMAGENET, 800, default_to_square=False),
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
_BORROWERS = {
    "Beit": "data2vec-vision",
    "Bit": "dinov2 focalnet hiera",
    "ConvNext": "convnextv2 cvt regnet resnet",
    "MobileViT": "mobilevitv2",
    "Pvt": "pvt_v2",
    "ViT": "dinat ijepa swiftformer swin swinv2 vit_mae vit_msn",
}
_BY_MODEL_TYPE = {kind.lower(): kind for kind in _PROCESSORS} | {
    name.replace("_", ""): kind for kind, names in _BORROWERS.items() for name in names.split()
}


def kind_of(saved: Document, config: Document) -> str:
    """Such as ViT. Empty if nothing says."""
    if code := saved.get("auto_map"):
        code = code.get("AutoImageProcessor") or code.get("AutoFeatureExtractor")
    if name := code or saved.get("image_processor_type") or saved.get("feature_extractor_type"):
        return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name))
    return _BY_MODEL_TYPE.get(str(config.get("model_type")).replace("_", ""), "")


def defaults_of(kind: str, saved: Document) -> Document | None:
    """None for a processor that is not known. A file that names none is taken at its word."""
    if kind:
        return _PROCESSORS.get(kind)
    crops = saved.get("do_center_crop") or saved.get("crop_pct")
    normalizes = "image_mean" in saved
    return _processor(_BILINEAR, _HALF, 224, default_to_square=not crops, do_normalize=normalizes)
