"""Recognises files that people mistake for ONNX models, without loading them."""

from collections.abc import Collection, Mapping

ZIP_MAGIC = b"PK"
HDF5_MAGIC = b"\x89HDF"
HEAD_BYTES = 64

_PUSH = "Convert and upload it with `duolane push NAME PATH`"
_TORCH = "torch.onnx.export(model.eval(), (example,), 'model.onnx')"
_SKLEARN = "open('model.onnx', 'wb').write(skl2onnx.to_onnx(model, X[:1]).SerializeToString())"

CHECKPOINT = f"a PyTorch checkpoint, which is never opened. Export the model to ONNX: {_TORCH}"
PICKLE = (
    "a Python pickle, which is never opened. Export the model to ONNX. "
    f"From scikit-learn: {_SKLEARN}. From PyTorch: {_TORCH}"
)

_BY_START: Mapping[bytes, str] = {
    b"\x80": PICKLE,
    HDF5_MAGIC: f"an HDF5 file, such as a Keras model. {_PUSH}",
    b"\x1f\x8b": "a gzip archive. Send the ONNX file itself, or a zip",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the model",
    b"<": "a web page. Download the raw file instead",
}
_BY_MEMBER: Mapping[str, str] = {
    "data.pkl": CHECKPOINT,
    "saved_model.pb": f"a TensorFlow SavedModel. {_PUSH}",
    "model.weights.h5": f"a Keras model. {_PUSH}",
}


def is_tflite(head: bytes) -> bool:
    return head[4:8] == b"TFL3"


def other_format(head: bytes) -> str | None:
    """The format that `head` starts, and what to do about it. None if it may be ONNX."""
    if is_tflite(head):
        return f"a TFLite model. {_PUSH}"
    return next((what for magic, what in _BY_START.items() if head.startswith(magic)), None)


def other_archive(names: Collection[str]) -> str | None:
    """As `other_format`, for an archive with these file names."""
    last = {name.rpartition("/")[2] for name in names}
    return next((what for member, what in _BY_MEMBER.items() if member in last), None)
