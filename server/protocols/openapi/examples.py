"""The models and inputs that the examples use, so that they run as they are on the demo."""

import base64
import io
from collections.abc import Container
from functools import cache
from importlib import resources

from PIL import Image

TRAINED_DEMO, UNTRAINED_DEMO = "resnet18", "untrained-resnet10"
DEMO_SUFFIX = "-demo"  # if a user's own model has the name

# Examples that replace or remove a model use this one, and never the demo's.
UPLOADED = "my-model"

# The demo's tensors are too large to show, so the example of Triton's load call uploads this.
DOUBLE = "double"
NEEDS_DOUBLE = f'It needs the model `{DOUBLE}`, which the example of "Repository load" uploads.'
# (float[N, 3] x) => (float[N, 3] y) { y = Add(x, x) }
DOUBLE_IN_BASE64 = (
    "CAg6QQoQCgF4CgF4EgF5IgNBZGQ6ABIBZ1oUCgF4Eg8KDQgBEgkKAxIBTgoC"
    "CANiFAoBeRIPCg0IARIJCgMSAU4KAggDQgQKABAR"
)

PREDICTION = {
    "model": TRAINED_DEMO,
    "version": 1,
    "results": [{"classes": [{"label": "Egyptian cat", "index": 285, "score": 0.96}]}],
    "served": {
        "mode": "latency",
        "backend": "opencl",
        "device": "cpu",
        "precision": "fp32",
        "batch_size": 1,
        "reason": "tight",
        "deadline_ms": 60,
        "predicted_ms": 16.5,
        "deadline_met": True,
        "replica": "host",
        "receive_ms": 0.2,
        "preprocess_ms": 2.9,
        "queue_ms": 0.1,
        "run_ms": 12.0,
        "preempted_ms": 0,
        "postprocess_ms": 0.2,
        "total_ms": 15.4,
    },
}

_PHOTO_SIDE = 80


def demo_among(models: Container[str]) -> str:
    names = (TRAINED_DEMO, UNTRAINED_DEMO)
    candidates = (*(name + DEMO_SUFFIX for name in names), *names)
    return next((name for name in candidates if name in models), TRAINED_DEMO)


@cache
def small_photo() -> str:
    """The demo's cat in base64, small enough for a text box."""
    data = (resources.files("duolane.models.zoo") / "cat.jpg").read_bytes()
    with Image.open(io.BytesIO(data)) as photo:
        photo.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
        photo.save(file := io.BytesIO(), "JPEG", quality=70, optimize=True)
    return base64.b64encode(file.getvalue()).decode()
