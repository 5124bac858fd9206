"""The longest that the server's event loop stands still for each kind of large request or upload.

The stall is the longest gap between heartbeats, which are a millisecond apart. On a busy machine it
includes waits for a core: the true one is then between the loop's CPU time in a gap, which leaves
out waits for the GIL, and that of all threads.
"""

import base64
import gzip
import io
import socket
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import httpx
import numpy as np
import onnx
import orjson
from websockets.sync.client import connect

from benchmarks.figures import Figures, flags
from benchmarks.servers import LOOPBACK, Server, free_address, running
from duolane.server.protocols.oip.grpc.schema import MESSAGES, SERVICE

PATIENCE_S = 600
PLAIN = {"backends": {"latency": "onnxruntime"}, "batching": False}
STRINGS, TEXTS, LABELS = 300_000, 1024, 21_843  # the last are ImageNet-21k's
MOST_LABELS = 500_000

MODELS = {
    "zeros": "(int64[1] n) => (float[K] y) { y = ConstantOfShape(n) }",
    "noise": "(int64[1] n) => (float[K] y) { z = ConstantOfShape(n) y = RandomUniformLike(z) }",
    "two": "(int64[1] n) => (float[K] y, float[K] z) { y = ConstantOfShape(n) z = Log(y) }",
    "words": '(int64[1] n) => (string[K] y) <string[1] w = {"word"}> { y = Expand(w, n) }',
    "sum": "(float[K] x) => (float[1] y) { y = ReduceSum(x) }",
    "count": "(string[K] x) => (int64[1] y) { y = Shape(x) }",
}
EMBEDDER = "(int64[N, L] input_ids) => (float[N, L, 1024] y) { y = Gather(table, input_ids) }"
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"},
}

Kinds = Mapping[str, Callable[[], object]]


def main() -> None:
    parser = flags("stalls", __doc__, rounds=1, seconds=0)
    parser.add_argument("--mib", type=int, default=229, help="of each binary tensor")
    parser.add_argument("--upload-mib", type=int, default=90, help="of each uploaded model")
    parser.add_argument("--only", default="", help="the kinds with this in their names")
    options = parser.parse_args()

    figures, grpc_port = Figures(options.json, "Kind"), free_address().port
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        address, beats = free_address(), free_address().port
        command = [sys.executable, "-m", "benchmarks.heartbeat", beats, "--port", address.port]
        command += ["--grpc-port", grpc_port, "--data-dir", folder / "data"]
        command += ["--opencl-device", "none", "--tune-s", 0]
        server = stack.enter_context(running(command, address, "/v2/health/ready", {}))
        caller = Caller(server, grpc_port, stack)
        values = (options.mib << 20) // 4
        for kinds in (
            lambda: {"nothing": partial(time.sleep, 2)},
            partial(answers, caller, values),
            partial(requests, caller, values),
            partial(uploads, caller, options.upload_mib),
        ):
            for name, send in kinds().items():
                for _ in range(options.rounds if options.only in name else 0):
                    longest_gaps(beats)
                    started_s = time.monotonic()
                    send()
                    took_s = time.monotonic() - started_s
                    time.sleep(0.2)  # freeing it counts too
                    figures.add((name,), longest_gaps(beats) | {"seconds": took_s})
    print(figures.markdown())


class Caller:
    """On each protocol. A refusal raises, so that none passes for a short stall."""

    def __init__(self, server: Server, grpc_port: int, stack: ExitStack) -> None:
        self._address = server.address
        self._http = stack.enter_context(
            httpx.Client(base_url=f"http://{server.address}", timeout=PATIENCE_S, trust_env=False)
        )
        unlimited = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        channel = grpc.insecure_channel(f"{server.address.host}:{grpc_port}", unlimited)
        self._channel = stack.enter_context(channel)
        for name, text in MODELS.items():
            self.upload(name, model(text))
        tokenizer = orjson.dumps(TOKENIZER)
        table = np.random.default_rng(0).random((2, 1024), np.float32)
        self.upload(
            "embed",
            model(EMBEDDER, table=table),
            {"batching": True, "text": {"pooling": "mean"}},
            tokenizer=tokenizer,
        )

    def http(self, path: str, **request: Any) -> None:
        # As files, since httpx would copy what is left of a body after every write.
        if "content" in request:
            request["content"] = io.BytesIO(request["content"])
        if "files" in request:
            request["files"] = {name: io.BytesIO(data) for name, data in request["files"].items()}
        with self._http.stream("POST", path, **request) as response:
            if not response.is_success:
                raise RuntimeError(f"{path} gave {response.status_code}: {response.read()!r}")
            for _ in response.iter_raw():
                pass

    def upload(self, name: str, file: bytes, config: Mapping[str, Any] = {}, **more: bytes) -> None:
        files = {"model": file, "config": orjson.dumps({**PLAIN, **config}), **more}
        self.http(f"/models/{name}", files=files)

    def in_tiny_chunks(self, path: str, body: bytes) -> None:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
        with socket.create_connection((self._address.host, self._address.port)) as connection:
            connection.sendall(head.encode() + chunks + b"0\r\n\r\n")
            if not (start := connection.recv(500)).startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"{path} gave {start!r}")

    def websocket(self, name: str, frame: bytes) -> None:
        url = f"ws://{self._address}/models/{name}/stream"
        with connect(url, proxy=None, max_size=None, ping_interval=None) as stream:
            stream.send(frame)
            if b'"outputs"' not in (start := stream.recv(PATIENCE_S, decode=False)[:500]):
                raise RuntimeError(f"The stream gave {start!r}")

    def unary(self, method: str, message: bytes) -> None:
        self._channel.unary_unary(f"/{SERVICE.full_name}/{method}")(message)

    def stream(self, message: bytes) -> None:
        [answer] = self._channel.stream_stream(f"/{SERVICE.full_name}/ModelStreamInfer")(
            iter([message])
        )
        if problem := MESSAGES["StreamResponse"].FromString(answer).error_message:
            raise RuntimeError(problem)


def answers(caller: Caller, values: int) -> Kinds:
    def native(name: str, count: int, **request: Any) -> Callable[[], None]:
        return partial(caller.http, f"/models/{name}/predict", json={"inputs": [count]}, **request)

    def v2(name: str, count: int, **parameters: object) -> Callable[[], None]:
        n = {"name": "n", "shape": [1], "datatype": "INT64", "data": [count]}
        body = {"inputs": [n], "outputs": [{"name": "y", "parameters": parameters}]}
        return partial(caller.http, f"/v2/models/{name}/infer", json=body)

    def tf(name: str, **body: object) -> Callable[[], None]:
        return partial(caller.http, f"/v1/models/{name}:predict", json=body)

    message = infer_message("zeros", "n", "INT64", 1, values.to_bytes(8, "little"))
    return {
        "answer: JSON": native("zeros", values),
        "answer: JSON, gzip": native("noise", values // 20, headers={"accept-encoding": "gzip"}),
        "answer: JSON, infinities": native("two", values // 20),
        "answer: JSON, strings": native("words", STRINGS),
        "answer: v2 JSON": v2("noise", values // 4),
        "answer: v2 binary": v2("zeros", values, binary_data=True),
        "answer: v2 binary, strings": v2("words", STRINGS, binary_data=True),
        "answer: v2 classification": v2("noise", values // 20, classification=100_000),
        "answer: TF Serving columns": tf("noise", inputs=[values // 4]),
        "answer: TF Serving rows": tf("two", instances=[50_000]),
        "answer: many results": partial(
            caller.http, "/models/embed/predict", json={"texts": ["a"] * TEXTS}
        ),
        "answer: WebSocket": partial(
            caller.websocket, "zeros", b'{"inputs": [%d]}' % (values // 2)
        ),
        "answer: gRPC": partial(caller.unary, "ModelInfer", message),
        "answer: gRPC stream": partial(caller.stream, message),
    }


def requests(caller: Caller, values: int) -> Kinds:
    x = np.ones(values, np.float32)
    np.save(file := io.BytesIO(), x)
    npy, predict = file.getvalue(), partial(caller.http, "/models/sum/predict")
    np.savez(file := io.BytesIO(), x=x)
    message = infer_message("sum", "x", "FP32", values, x.tobytes())
    strings = infer_message("count", "x", "BYTES", STRINGS, b"\4\0\0\0word" * STRINGS)
    as_json = b'{"inputs": [%b0]}' % (b"0.5," * (values // 8))
    return {
        "request: JSON": partial(predict, content=as_json),
        "request: JSON, 250 KiB of NaN": partial(
            predict, content=b'{"inputs": [%b0]}' % (b"NaN," * 64_000)
        ),
        "request: chunks of a byte": partial(
            caller.in_tiny_chunks, "/models/sum/predict", b'{"inputs": [0]}'.ljust(1 << 20)
        ),
        "request: .npy": partial(predict, content=npy),
        "request: .npy, gzip": partial(
            predict, content=gzip.compress(npy, 1), headers={"content-encoding": "gzip"}
        ),
        "request: .npz": partial(predict, content=file.getvalue()),
        "request: form": partial(predict, files={"file": npy}),
        "request: v2 binary": partial(
            caller.http,
            "/v2/models/sum/infer",
            content=x.tobytes(),
            headers={"inference-header-content-length": "0"},
        ),
        "request: WebSocket": partial(caller.websocket, "sum", npy),
        "request: gRPC": partial(caller.unary, "ModelInfer", message),
        "request: gRPC stream": partial(caller.stream, message),
        "request: gRPC, strings": partial(caller.unary, "ModelInfer", strings),
    }


def uploads(caller: Caller, mib: int) -> Kinds:
    table = np.random.default_rng(0).random((mib << 8, 1024), np.float32)
    large = model(EMBEDDER, table=table)
    with zipfile.ZipFile(
        file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as folder:
        folder.writestr("model.onnx", large)
    parameters = {"config": "{}", "file:1/model.onnx": base64.b64encode(large).decode()}
    load = MESSAGES["RepositoryRequest"](
        model_name="by-grpc", parameters={"file:1/model.onnx": {"bytes_param": large}}
    )
    np.savez(samples := io.BytesIO(), x=table.reshape(mib, -1))

    def labels(count: int) -> dict[str, list[str]]:
        return {"labels": [f"the label of class {number}" for number in range(count)]}

    def scores(count: int) -> bytes:
        return model(f"(float[1, {count}] x) => (float[1, {count}] y) {{ y = Relu(x) }}")

    return {
        "upload: raw": partial(caller.http, "/models/raw", content=large),
        "upload: form": partial(caller.upload, "form", large),
        "upload: zip": partial(caller.http, "/models/zip", content=file.getvalue()),
        "upload: Triton's HTTP": partial(
            caller.http,
            "/v2/repository/models/by-http/load",
            content=orjson.dumps({"parameters": parameters}),
        ),
        "upload: Triton's gRPC": partial(
            caller.unary, "RepositoryModelLoad", load.SerializeToString()
        ),
        "upload: labels": partial(caller.upload, "labels", scores(LABELS), labels(LABELS)),
        "upload: 14 MiB of labels": partial(
            caller.upload, "most", scores(MOST_LABELS), labels(MOST_LABELS)
        ),
        "upload: samples": partial(
            caller.http, "/models/sum/quantize?wait=none", content=samples.getvalue()
        ),
    }


def model(text: str, **weights: np.ndarray) -> bytes:
    parsed = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> m {text}')
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return bytes(parsed.SerializeToString())


def infer_message(name: str, tensor: str, datatype: str, size: int, raw: bytes) -> bytes:
    described = {"name": tensor, "datatype": datatype, "shape": [size]}
    message = MESSAGES["InferRequest"](
        model_name=name, inputs=[described], raw_input_contents=[raw]
    )
    return bytes(message.SerializeToString())


def longest_gaps(port: int) -> dict[str, float]:
    """Since they were last asked for."""
    with socket.create_connection((LOOPBACK, port)) as connection:
        return dict(orjson.loads(connection.makefile("rb").read()))


if __name__ == "__main__":
    main()
