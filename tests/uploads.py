"""Models of several files, and archives of them."""

import io
import zipfile

import onnx
from onnx.external_data_helper import set_external_data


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
