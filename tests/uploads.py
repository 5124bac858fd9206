"""Models of several files, and ways to send them."""

import io
import subprocess
import zipfile

import onnx
from onnx.external_data_helper import set_external_data

from tests.live import DUOLANE


def move_out(tensor, location, offset=0):
    """Make a tensor external, and return the bytes that belong at `offset` of that file."""
    data = tensor.raw_data
    set_external_data(tensor, location, offset, len(data))
    tensor.ClearField("raw_data")
    return data


def with_external_data(model, location="weights.bin"):
    """The bytes of the model without its weights, and of the weights."""
    model, data = onnx.ModelProto.FromString(model.SerializeToString()), b""
    for tensor in model.graph.initializer:
        data += move_out(tensor, location, len(data))
    return model.SerializeToString(), data


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def push(url, *arguments, command=DUOLANE):
    return subprocess.run(
        [command, "push", *arguments, "--url", url], capture_output=True, text=True
    )
