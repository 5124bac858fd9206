"""The config that is uploaded beside a model."""

from duolane.models.config.model import ModelConfig, find_output, parse_config
from duolane.models.config.processing import IMAGE_PRESETS, DetectConfig, ImageConfig, TextConfig

__all__ = [
    "IMAGE_PRESETS",
    "DetectConfig",
    "ImageConfig",
    "ModelConfig",
    "TextConfig",
    "find_output",
    "parse_config",
]
