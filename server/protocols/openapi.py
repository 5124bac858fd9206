"""The parts of the OpenAPI schema that FastAPI cannot infer, because we read those bodies raw."""

from typing import Any

import msgspec

from duolane.models.config import PRESETS, ModelConfig
from duolane.server.protocols.openai.answers import EmbeddingList, Ranking
from duolane.server.protocols.openai.body import EmbeddingRequest, RerankRequest
from duolane.server.transport.status import HTTP_STATUS

_FILE = {"type": "string", "format": "binary"}
_CONFIG = '{"image": "imagenet", "labels": ["cat", "dog"], "deadline_ms": 200}'
_ERROR = {
    "type": "object",
    "required": ["error", "code"],
    "properties": {"error": {"type": "string"}, "code": {"enum": list(HTTP_STATUS)}},
}
_SERVED = {
    "mode": "latency",
    "backend": "opencl",
    "batch_size": 1,
    "reason": "tight",
    "deadline_ms": 60,
    "deadline_met": True,
}


def _json(example: object, schema: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"application/json": {"schema": schema or {"type": "object"}, "example": example}}


def _inlined(whole: dict[str, Any]) -> dict[str, Any]:
    """A JSON schema without `$defs`, since /docs has no components for them."""
    sections = whole.pop("$defs")

    def inlined(part: Any) -> Any:
        if isinstance(part, list):
            return [inlined(each) for each in part]
        if not isinstance(part, dict):
            return part
        named = sections[part["$ref"].rpartition("/")[2]] if "$ref" in part else {}
        return {key: inlined(value) for key, value in (named | part).items() if key != "$ref"}

    return dict(inlined(whole))


def _config_schema() -> dict[str, Any]:
    whole = _inlined(ModelConfig.model_json_schema())
    for section, presets in PRESETS.items():
        whole["properties"][section]["anyOf"].append({"type": "string", "enum": list(presets)})
    return dict(whole, description="Each key replaces its old value. Null resets it.")


def _form(required: str, **fields: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "required": [required], "properties": fields}
    return {"multipart/form-data": {"schema": schema}}


def _parameter(name: str, description: str, place: str = "query", **schema: Any) -> dict[str, Any]:
    return {
        "name": name,
        "in": place,
        "required": place == "path",
        "description": description,
        "schema": {"type": "string", **schema},
    }


ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "What is wrong, and what to do.",
        "content": {"application/json": {"schema": _ERROR}},
    }
}

UPLOAD = {
    "requestBody": {
        "required": True,
        "content": {
            **_form(
                "model",
                model={**_FILE, "description": "An ONNX file, or a zip of one with its files."},
                config={
                    "type": "string",
                    "default": "",
                    "description": f"JSON, as in `{_CONFIG}`.",
                },
                data={
                    **_FILE,
                    "description": "External data, under its own file name. Repeatable.",
                },
                tokenizer={**_FILE, "description": "A tokenizer.json."},
                labels={**_FILE, "description": "Class names, one to a line."},
                samples={**_FILE, "description": "A .npz of real inputs, to check and time with."},
            ),
            "application/octet-stream": {"schema": _FILE},
        },
    }
}

SAMPLES = {
    "requestBody": {
        "required": True,
        "content": {
            **_form(
                "samples",
                samples={
                    **_FILE,
                    "description": "A zip of images, a file with a text on each line, or a .npz.",
                },
            ),
            "application/octet-stream": {"schema": _FILE},
        },
    }
}

VERSION = {"parameters": [_parameter("version", "A number or an alias.", "path")]}

CONFIG = {
    "requestBody": {"required": True, "content": _json({"deadline_ms": 200}, _config_schema())}
}
ALIAS = {"requestBody": {"required": True, "content": _json({"weights": {"1": 90, "2": 10}})}}

INDEX = {"requestBody": {"content": _json({"ready": True})}}

_LOAD = {"config": '{"max_batch_size": 8}', "file:1/model.onnx": "<base64>"}
LOAD = {"requestBody": {"content": _json({"parameters": _LOAD})}}

_NAME = _parameter("name", "The model.", "path", examples=["resnet18"])
_VERSION = _parameter("version", "Its version, or an alias.", "path", examples=["1"])
_SLA = [
    _parameter("deadline_ms", "Time allowed from the first byte. 0 is none.", type="number"),
    _parameter("mode", "Pins a lane.", enum=["auto", "latency", "throughput"]),
    _parameter("on_miss", "`run` answers late rather than refuse.", enum=["reject", "run"]),
    _parameter("priority", "1 is the most urgent. 0 is refused first.", type="integer"),
]

_PREDICT = {
    "tags": ["Inference"],
    "summary": "Send pictures, texts, pairs or tensors, with a deadline",
    "parameters": [
        *_SLA,
        _parameter("top_k", "Classes for each picture. Default: 5.", type="integer"),
        _parameter("threshold", "The least score of a class or a detection.", type="number"),
        _parameter("prompt_name", "One of the config's `text.prompts`, to put before each text."),
        _parameter("outputs", "The outputs to return, separated by commas."),
    ],
    "requestBody": {
        "required": True,
        "content": {
            **_form("image", image={**_FILE, "description": "A picture, .npy or .npz."}),
            **_json({"inputs": {"x": [[1, 2, 3]]}}),
            "application/octet-stream": {"schema": _FILE},
        },
    },
    "responses": {
        "200": {
            "description": "`results` if the config interprets the outputs, else `outputs`.",
            "content": _json(
                {
                    "model": "resnet18",
                    "version": 1,
                    "results": [{"classes": [{"label": "tabby", "index": 281, "score": 0.71}]}],
                    "served": _SERVED,
                }
            ),
        },
        **ERRORS,
    },
}

_INFER = {
    "tags": ["Open Inference Protocol"],
    "summary": "Infer, with JSON or binary tensors",
    "parameters": _SLA,
    "requestBody": {
        "required": True,
        "content": _json(
            {
                "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}],
                "parameters": {"deadline_ms": 60},
            }
        ),
    },
    "responses": {
        "200": {
            "description": "The outputs. `parameters` tells how the request was served.",
            "content": _json(
                {
                    "model_name": "mlp",
                    "model_version": "1",
                    "parameters": _SERVED,
                    "outputs": [{"name": "y", "datatype": "FP32", "shape": [1, 1], "data": [0.5]}],
                }
            ),
        },
        **ERRORS,
    },
}


_TF_PREDICT = {
    "tags": ["TensorFlow Serving"],
    "summary": "Predict, from rows (`instances`) or columns (`inputs`)",
    "parameters": _SLA,
    "requestBody": {"required": True, "content": _json({"instances": [[1, 2, 3], [4, 5, 6]]})},
    "responses": {
        "200": {
            "description": "`predictions` for rows, `outputs` for columns.",
            "content": _json({"predictions": [[0.5], [0.25]]}),
        },
        **ERRORS,
    },
}


def _routed_by_body(id: str, summary: str, example: object, body: type, answer: type) -> Any:
    answered = {"application/json": {"schema": _inlined(msgspec.json.schema(answer))}}
    failed = "What is wrong: in `error` for OpenAI's clients, and in `message` for Cohere's."
    operation = {
        "operationId": id,
        "tags": ["OpenAI and Cohere"],
        "summary": summary,
        "requestBody": {
            "required": True,
            "content": _json(example, _inlined(msgspec.json.schema(body))),
        },
        "responses": {
            "200": {"description": "An entry for each text.", "content": answered},
            "default": {"description": failed, "content": {"application/json": {}}},
        },
    }
    return {"post": operation}


def with_keys(document: dict[str, Any]) -> dict[str, Any]:
    """Gives /docs its Authorize button."""
    schemes = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return document | {"components": document["components"] | schemes, "security": [{"key": []}]}


def inference_paths() -> dict[str, Any]:
    """The routes that `Endpoints` sends to the door before FastAPI sees them."""
    routes = (
        ("predict", "/models/{name}%s/predict", _PREDICT),
        ("infer", "/v2/models/{name}%s/infer", _INFER),
        ("tf_predict", "/v1/models/{name}%s:predict", _TF_PREDICT),
    )
    paths = {}
    for id, path, operation in routes:
        for middle, names in (("", [_NAME]), ("/versions/{version}", [_NAME, _VERSION])):
            own = {
                "operationId": f"{id}_version" if middle else id,
                "parameters": [*names, *operation["parameters"]],
            }
            paths[path % middle] = {"post": operation | own}
    embedding = {"model": "minilm", "input": ["A cat sits on the mat."]}
    paths["/v1/embeddings"] = _routed_by_body(
        "create_embeddings", "Embed texts", embedding, EmbeddingRequest, EmbeddingList
    )
    ranking = {"model": "reranker", "query": "What purrs?", "documents": ["A dog.", "A cat."]}
    for version in ("v1", "v2"):
        paths[f"/{version}/rerank"] = _routed_by_body(
            f"rerank_{version}", "Rank documents for a query", ranking, RerankRequest, Ranking
        )
    return paths
