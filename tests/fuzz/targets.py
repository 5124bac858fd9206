"""Each parser of ours, with inputs that it accepts. Whatever it is given, it must either succeed
or raise a DuolaneError.
"""

import base64
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import orjson
from PIL import Image

from duolane.models import external_data
from duolane.models.archive import unzip
from duolane.models.bundle import gather
from duolane.models.config import ImageConfig, parse_config
from duolane.models.errors import DuolaneError
from duolane.models.importers.pbtxt import parse_pbtxt
from duolane.models.importers.triton import read_triton_config
from duolane.models.onnx_file import describe_model, parse_model
from duolane.models.processing.images import ImageReader
from duolane.models.processing.labels import parse_labels
from duolane.models.registry.store.staging import StagedFile
from duolane.models.spec import ModelSpec, TensorSpec
from duolane.server.auth.gate import Origins
from duolane.server.auth.keys import parse_keys, presented_key
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.protocols.native import body as native
from duolane.server.protocols.native.codec import parse_terms
from duolane.server.protocols.oip import body as v2
from duolane.server.protocols.oip.grpc import messages
from duolane.server.protocols.oip.grpc.schema import MESSAGES
from duolane.server.protocols.openai.completions.body import parse_chat, parse_completion
from duolane.server.protocols.sla import parse_query
from duolane.server.protocols.tf import body as tf
from duolane.server.transport.status import error_reply
from tests.onnx_models import npy, scale
from tests.pictures import oriented, saved
from tests.uploads import with_external_data, zipped

LIMITS = BodyLimits(1 << 20, 1 << 20, json_depth=64, json_values=10_000)
TYPES = {"f": "FP16", "i": "INT8", "b": "BOOL", "s": "BYTES"}
VALUES = {"f": [[1.5, "NaN"]], "i": [[1, -2]], "b": [[True, False]], "s": [["a", "é"]]}
RAW = {"f": bytes(4), "i": bytes(2), "b": b"\0\1", "s": b"\1\0\0\0a\0\0\0\0"}


def spec(*inputs):
    return ModelSpec(inputs, (), 1, "fp32", (), False)


MIXED = spec(*(TensorSpec(name, kind, (-1, 2)) for name, kind in TYPES.items()))
SINGLE = spec(TensorSpec("x", "FP32", (-1, 3)))
PICTURES = ImageReader(ImageConfig(resize=8), spec(TensorSpec("x", "FP32", (1, 3, 8, 8))), 10**5)
ORIGINS = Origins("a.example", "https://b.example", is_local=True)


def body_reader(read):
    """Its first byte chooses the model."""

    def target(data):
        model = MIXED if data[:1] == b"m" else SINGLE
        _, inputs = read(model, data[1:], LIMITS)
        LIMITS.check_inputs(inputs)
        for tensor in model.inputs if isinstance(inputs, dict) else ():
            found = inputs[tensor.name]
            assert found.dtype == tensor.dtype and tensor.accepts(found.shape)

    return target


def v2_body(model, data, limits):
    if b"\n" not in data:
        return v2.read(model, data, limits)
    return v2.read_binary(data.find(b"\n"), model, data.replace(b"\n", b"", 1), limits)


def headers(data):
    first, _, second = data.partition(b"\n")
    presented_key({b"authorization": first, b"sec-websocket-protocol": second})
    ORIGINS.check({b"host": first, b"origin": second})


def upload(data):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (file := Path(folder, "upload")).write_bytes(data)
        if data.startswith(b"PK"):
            files = unzip(file, lambda: stack.enter_context(StagedFile(Path(folder))), 1 << 20)
            assert all(staged.path.parent == Path(folder) for staged in files.values())
            names = gather(files).companions
        else:
            names = external_data.locations(model := parse_model(file))
            describe_model(model)
        assert not any(name.startswith("/") or ".." in name.split("/") for name in names)


def as_json(value):
    return json.dumps(value).encode()


def described(name, **more):
    return {"name": name, "datatype": TYPES[name], "shape": [1, 2], **more}


def grpc_seed(**fields):
    return b"m" + MESSAGES["InferRequest"](**fields).SerializeToString()


_ARRAYS = {"f": np.ones((1, 2), "f2"), "i": np.ones((1, 2), "i1"), "b": np.ones((1, 2), bool)}
_ARRAYS["s"] = np.array([["a", "b"]])
_SIZED = [described(name, parameters={"binary_data_size": len(raw)}) for name, raw in RAW.items()]
_TURN = {"role": "user", "content": [{"type": "text", "text": "a"}], "tool_calls": None}
_PICTURE = Image.new("RGB", (12, 9), "red")
_GRAPH, _WEIGHTS = with_external_data(scale(2), "data/w.bin")
_PART = b'--b\r\nContent-Disposition: form-data; name="%b"; filename="a"\r\n\r\nab\r\n'

TARGETS = {
    "native": (
        body_reader(native.read),
        [
            b"m" + as_json({"inputs": VALUES}),
            b"s" + '{"inputs": [[1, 2e3, null], [4, 5, NaN]]}'.encode("utf-16"),
            b's{"texts": ["a", "\\u00e9[{"]}',
            b"s" + npy(np.ones((2, 3), np.float32)),
            b"m" + zipped({f"{name}.npy": npy(array) for name, array in _ARRAYS.items()}, 0),
        ],
    ),
    "v2": (
        body_reader(v2_body),
        [
            b"m" + as_json({"inputs": [described(n, data=v) for n, v in VALUES.items()]}),
            b"m" + as_json({"inputs": _SIZED, "id": "a"}) + b"\n" + b"".join(RAW.values()),
            b"s\n" + bytes(24),
        ],
    ),
    "tf": (
        body_reader(tf.read),
        [
            b"m" + as_json({"inputs": VALUES | {"s": [[{"b64": "YQ=="}, "b"]]}}),
            b"m" + as_json({"instances": [{n: v[0] for n, v in VALUES.items()}], "parameters": {}}),
            b's{"signature_name": "serving_default", "instances": [{"b64": "YQ=="}]}',
        ],
    ),
    "grpc": (
        body_reader(messages.read),
        [
            grpc_seed(inputs=[described(name) for name in TYPES], raw_input_contents=RAW.values()),
            b"s"
            + grpc_seed(
                inputs=[
                    {
                        "name": "x",
                        "datatype": "FP32",
                        "shape": [3],
                        "contents": {"fp32_contents": [bytes(12)]},
                    }
                ],
                parameters={"priority": {"int64_param": 1}},
            )[1:],
        ],
    ),
    "form": (
        lambda data: native.read_form(b"", None, data, None),
        [_PART % name * 2 + b"--b--\r\n" for name in (b"text", b"image")],
    ),
    "picture": (
        PICTURES.read,
        [
            *(saved(_PICTURE, kind) for kind in ("PNG", "GIF", "BMP", "TIFF", "WEBP")),
            saved(_PICTURE, "JPEG", exif=oriented(6)),
            b"data:image/png;base64," + base64.b64encode(saved(_PICTURE)),
        ],
    ),
    "chat": (
        lambda data: parse_chat(data, LIMITS),
        [
            as_json({"model": "m", "messages": [_TURN], "stop": ["a"], "n": 1, "seed": -1}),
            as_json({"model": "m", "messages": [_TURN], "stream_options": {"include_usage": True}}),
        ],
    ),
    "completion": (
        lambda data: parse_completion(data, LIMITS),
        [as_json({"model": "m", "prompt": p, "logprobs": 2}) for p in ("a", ["a"], [[1, 2]])],
    ),
    "query": (
        lambda data: parse_terms(parse_query(data), {}),
        [b"deadline_ms=1.5&timeout=9&mode=latency&priority=2&top_k=3&threshold=.5&outputs=a,%62"],
    ),
    "headers": (headers, [b"a.example:80\nhttp://a.example:80", b"[::1]\nhttps://b.example"]),
    "keys": (parse_keys, [b"admin a # b\r\ninfer c models=a,b* rate=1.5 burst=2 priority=3"]),
    "config": (
        parse_config,
        [
            b'{"image": {"resize": [8, 9], "mean": [1]}, "labels": ["a"], "shapes": {"x": [[1]]}}',
            b'{"image": "imagenet", "backends": {"latency": "opencl"}, "deadline_ms": 1.5}',
        ],
    ),
    "labels": (parse_labels, [b"a\r\nb\r\n", b'{"id2label": {"0": "a"}}', b'[["n1", "a"], "b"]']),
    "pbtxt": (
        lambda data: read_triton_config(parse_pbtxt(data)).settings(),
        [b'max_batch_size: 8 output [{name: "y\\n", dims: [-1]}] version_policy <latest {}> # a'],
    ),
    "upload": (
        upload,
        [_GRAPH, zipped({"a/m.onnx": _GRAPH, "a/data/w.bin": _WEIGHTS, "labels.txt": b"a"}, 0)],
    ),
}


def survives(name, data):
    """The refusal, if there is one, must be fit to send."""
    try:
        TARGETS[name][0](data)
    except DuolaneError as error:
        reply = error_reply(error)
        assert name == "keys" or reply.status < 500
        assert orjson.loads(reply.body)["error"]
