"""The config that is uploaded beside a model."""

from duolane.models.config.model import MERGED_SECTIONS, ModelConfig, find_output, parse_config
from duolane.models.config.processing import (
    PRESETS,
    DetectConfig,
    ImageConfig,
    ImageEmbeddingConfig,
    TextConfig,
)

__all__ = [
    "MERGED_SECTIONS",
    "PRESETS",
    "DetectConfig",
    "ImageConfig",
    "ImageEmbeddingConfig",
    "ModelConfig",
    "TextConfig",
    "find_output",
    "parse_config",
]
