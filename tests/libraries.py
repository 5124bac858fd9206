"""The models' own libraries. A test that imports this is skipped where they are not installed."""

from importlib import import_module
from importlib.util import find_spec

import pytest

from duolane.models.importers.checkpoint.extra import import_torchvision

if not (find_spec("sentence_transformers") and find_spec("timm")):
    pytest.skip("run `make test-export` or `make test-hub`", allow_module_level=True)

import_torchvision()  # before the libraries do
sentence_transformers, timm, torch, transformers = map(
    import_module, ("sentence_transformers", "timm", "torch", "transformers")
)
modules = import_module("sentence_transformers.sentence_transformer.modules")
tracing = import_module("duolane.models.importers.checkpoint.tracing")
load_image = import_module("transformers.image_utils").load_image


def pillow_processor(source):
    """With torchvision installed, the default resizes a little differently from Pillow."""
    return transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
