"""Each protocol's usual client, behind one method, for tests that hold on all of them."""

import json
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

GRPC_CODES = {
    400: "INVALID_ARGUMENT",
    404: "NOT_FOUND",
    422: "DEADLINE_EXCEEDED",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


@dataclass
class Answer:
    outputs: dict
    mode: str


class Refusal(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = str(status)

    def has_status(self, http_status):
        return self.status in (str(http_status), f"StatusCode.{GRPC_CODES[http_status]}")


@contextmanager
def triton_client(module, server):
    address = server.grpc_address if module is tritonclient.grpc else f"127.0.0.1:{server.port}"
    with module.InferenceServerClient(address) as client:
        yield client


def triton_inputs(module, arrays, **options):
    return [
        module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, **options
        )
        for name, array in arrays.items()
    ]


def _triton(module, as_json=False):
    def infer(server, name, arrays, outputs, version="", priority=0, **sla):
        options = {"binary_data": False} if as_json else {}
        inputs = triton_inputs(module, arrays, **options)
        wanted = [module.InferRequestedOutput(output, **options) for output in outputs]
        with triton_client(module, server) as client:
            try:
                result = client.infer(
                    name, inputs, version, wanted, priority=priority, parameters=sla
                )
            except InferenceServerException as error:
                raise Refusal(error.status(), error.message()) from error
        response = result.get_response()
        is_grpc = module is tritonclient.grpc
        mode = (
            response.parameters["mode"].string_param if is_grpc else response["parameters"]["mode"]
        )
        return Answer({output: result.as_numpy(output) for output in outputs}, mode)

    return infer


def _json(route, ask, read):
    def infer(server, name, arrays, outputs, version="", **sla):
        model = f"{name}/versions/{version}" if version else name
        body = json.dumps(ask({key: array.tolist() for key, array in arrays.items()}))
        response = server.post(route.format(model), content=body, params=sla)
        if response.status_code != 200:
            raise Refusal(response.status_code, response.json()["error"])
        return Answer(read(response.json(), outputs), response.headers["x-duolane-mode"])

    return infer


def _to_rows(columns):
    rows = zip(*columns.values(), strict=True)
    return {"instances": [dict(zip(columns, row, strict=True)) for row in rows]}


def _from_rows(answer, outputs):
    rows = answer["predictions"]
    if len(outputs) == 1:
        return {outputs[0]: rows}
    return {name: [row[name] for row in rows] for name in outputs}


def _to_columns(columns):
    return {"inputs": columns}


def _from_columns(answer, outputs):
    return {outputs[0]: answer["outputs"]} if len(outputs) == 1 else answer["outputs"]


# Each takes a server, a model's name, its inputs, the names of all its outputs, and an SLA.
PROTOCOLS = {
    "native": _json("/models/{}/predict", _to_columns, lambda answer, _: answer["outputs"]),
    "triton-binary": _triton(tritonclient.http),
    "triton-json": _triton(tritonclient.http, as_json=True),
    "triton-grpc": _triton(tritonclient.grpc),
    "tf-rows": _json("/v1/models/{}:predict", _to_rows, _from_rows),
    "tf-columns": _json("/v1/models/{}:predict", _to_columns, _from_columns),
}


def _extremes(dtype):
    limits = np.finfo(dtype) if np.dtype(dtype).kind == "f" else np.iinfo(dtype)
    return np.array([[limits.min, 0], [1, limits.max]], dtype)


# By ONNX's name for the type.
EVERY_TYPE = {
    **{f"{u}int{bits}": _extremes(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": _extremes(np.float16),
    "float": _extremes(np.float32),
    "double": _extremes(np.float64),
    "bool": np.array([[True, False], [False, True]]),
    "string": np.array([["", "naïve"], ["猫", 'a "b"\n']], dtype=object),
}
