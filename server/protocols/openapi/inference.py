"""The inference routes, which `Endpoints` sends to the door before FastAPI sees them."""

from collections.abc import Iterator

from duolane.server.protocols.native.body import PredictBody
from duolane.server.protocols.native.codec import Prediction, PredictOptions
from duolane.server.protocols.oip.body import HEADER_LENGTH, InferRequest
from duolane.server.protocols.oip.codec import InferAnswer
from duolane.server.protocols.openai.answers import EmbeddingList, Ranking
from duolane.server.protocols.openai.body import EmbeddingRequest, RerankRequest
from duolane.server.protocols.openai.completions.answers import (
    ChatCompletion,
    ChatCompletionChunk,
    TextCompletion,
)
from duolane.server.protocols.openai.completions.body import ChatRequest, CompletionRequest
from duolane.server.protocols.openapi.examples import NEEDS_DOUBLE, PREDICTION, small_photo
from duolane.server.protocols.openapi.parts import (
    Json,
    example,
    file_field,
    form_or_file,
    header,
    json_content,
    ref,
    request_body,
    schemas_of,
)
from duolane.server.protocols.sla import SlaParameters
from duolane.server.protocols.tf.body import TfRequest
from duolane.server.protocols.tf.codec import TfAnswer

# Those that the operations below refer to.
TYPES = (
    *(PredictBody, Prediction, InferRequest, InferAnswer, TfRequest, TfAnswer),
    *(EmbeddingRequest, EmbeddingList, RerankRequest, Ranking),
    *(ChatRequest, ChatCompletion, ChatCompletionChunk, CompletionRequest, TextCompletion),
)

_NEEDS_CHAT = (
    "It needs a language model named `chat`, and the demo has none: "
    "`duolane push chat hf:HuggingFaceTB/SmolLM2-135M-Instruct`."
)
_GENERATING = (
    "It is admitted only if `first_token_ms` and `per_token_ms` will hold, and `served` says "
    "whether they did. At `deadline_ms` the text so far is the answer.\n\n"
    "With `stream`, each event's data is a chunk, and the last is `[DONE]`. A failure after the "
    "stream has begun is an event with `error`.\n\n"
    "Any other field is refused, unless its value asks for nothing, as `n: 1` and null do."
)
_HEADERS = {
    "X-Request-Id": header("The request's own, if it sent one. The log has it too."),
    "X-Duolane-Mode": header("The lane that ran it."),
    "X-Duolane-Backend": header("The engine that ran it."),
    "X-Duolane-Precision": header("The precision that it ran in."),
    "Server-Timing": header("Its stages, in milliseconds."),
}


def inference_operations() -> Iterator[tuple[str, Json]]:
    """Each path, with its POST."""
    for path, describe in (
        ("/models/{name}%s/predict", _predict),
        ("/v2/models/{name}%s/infer", _infer),
        ("/v1/models/{name}%s:predict", _tf_predict),
    ):
        yield path % "", describe()
        yield path % "/versions/{version}", describe()
    yield "/v1/chat/completions", _chat()
    yield "/v1/completions", _complete()
    yield "/v1/embeddings", _embed()
    yield "/v1/rerank", _rerank("rerank_v1")
    yield "/v2/rerank", _rerank("rerank_v2")


def _predict() -> Json:
    pairs = {"pairs": [["What purrs?", "A cat."]]}
    content = json_content(
        PredictBody,
        picture=example("A picture", {"image": small_photo()}),
        tensors=example("Tensors", {"inputs": {"x": [[1, 2, 3]]}}, NEEDS_DOUBLE),
        texts=example(
            "Texts", {"text": ["A cat sits on the mat."]}, _not_in_the_demo("a text model")
        ),
        pairs=example("Pairs of texts", pairs, _not_in_the_demo("a cross-encoder")),
    )
    file = file_field("A JPEG, PNG, WebP, AVIF, BMP, GIF or TIFF picture, or a .npy or .npz.")
    return {
        "operationId": "predict",
        "summary": "Send pictures, texts, pairs or tensors, with a deadline",
        "description": "The server tells the body's format from its content. To send a file from "
        "this page, choose `multipart/form-data`.\n\n"
        "The model's `task` says what each entry of `results` has: `classes`, `detections`, "
        "`entities` or an `embedding`. Tensors, and a model without a task, get `outputs`.\n\n"
        "For video, the WebSocket `/models/{name}/stream` takes the same query, and a body in each "
        "message.",
        "parameters": [*_query(SlaParameters), *_query(PredictOptions)],
        **request_body(content | form_or_file("PredictForm", "A file to run on.", image=file)),
        **_answer(Prediction, classes=example("A classifier's answer", PREDICTION)),
    }


def _infer() -> Json:
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
    body = example("One tensor", {"inputs": [tensor]}, NEEDS_DOUBLE)
    return {
        "operationId": "infer",
        "summary": "Infer, with JSON or binary tensors",
        "description": "Tensors may follow the JSON as bytes, in the request and in the answer. "
        f"The header `{HEADER_LENGTH}` then gives the JSON's length.",
        "parameters": _query(SlaParameters),
        **request_body(json_content(InferRequest, tensor=body)),
        **_answer(InferAnswer),
    }


def _tf_predict() -> Json:
    body = example("A picture", {"instances": [{"b64": small_photo()}]})
    return {
        "operationId": "tf_predict",
        "summary": "Predict, from rows or columns",
        "description": "NaN and Infinity are unquoted in the answer, as in TensorFlow Serving.",
        "parameters": _query(SlaParameters),
        **request_body(json_content(TfRequest, picture=body)),
        **_answer(TfAnswer),
    }


def _chat() -> Json:
    question = {"role": "user", "content": "Why do cats purr?"}
    body = {"model": "chat", "messages": [question], "max_tokens": 32}
    paced = body | {"stream": True, "first_token_ms": 2000, "per_token_ms": 250}
    examples = {
        "whole": example("A whole answer", body, _NEEDS_CHAT),
        "streamed": example("A stream, with a pace", paced, _NEEDS_CHAT),
    }
    return {
        "operationId": "create_chat_completion",
        "summary": "Chat, at a promised pace",
        "description": f"The model's own chat template makes the prompt. {_GENERATING}",
        **request_body(json_content(ChatRequest, **examples)),
        **_whole_or_streamed(ChatCompletion, ChatCompletionChunk),
    }


def _complete() -> Json:
    body = {"model": "chat", "prompt": "Cats purr because", "max_tokens": 32}
    whole = example("A whole answer", body, _NEEDS_CHAT)
    return {
        "operationId": "create_completion",
        "summary": "Go on with a text, at a promised pace",
        "description": f"The prompt is taken as it is, without a template. {_GENERATING}",
        **request_body(json_content(CompletionRequest, whole=whole)),
        **_whole_or_streamed(TextCompletion, TextCompletion),
    }


def _whole_or_streamed(whole: type, chunk: type) -> Json:
    content = json_content(whole) | {"text/event-stream": {"schema": ref(chunk)}}
    headers = {name: about for name, about in _HEADERS.items() if name != "Server-Timing"}
    return {"responses": {"200": {"headers": headers, "content": content}}}


def _embed() -> Json:
    body = {"model": "minilm", "input": ["A cat sits on the mat."]}
    needs = _not_in_the_demo("a text embedder named `minilm`")
    return {
        "operationId": "create_embeddings",
        "summary": "Embed texts",
        "description": "The model needs a tokenizer, and `text.pooling` in its config.",
        **request_body(json_content(EmbeddingRequest, texts=example("Texts", body, needs))),
        **_answer(EmbeddingList),
    }


def _rerank(id: str) -> Json:
    body = {"model": "reranker", "query": "What purrs?", "documents": ["A dog.", "A cat."]}
    needs = _not_in_the_demo("a cross-encoder named `reranker`")
    return {
        "operationId": id,
        "summary": "Rank documents for a query",
        "description": "The model needs a tokenizer, and must give one score for a pair of texts.",
        **request_body(json_content(RerankRequest, texts=example("Texts", body, needs))),
        **_answer(Ranking),
    }


def _not_in_the_demo(model: str) -> str:
    return f"It needs {model}, and the demo has none. Upload one with its tokenizer first."


def _query(kind: type) -> list[Json]:
    return [
        {"name": name, "in": "query", "description": schema.pop("description"), "schema": schema}
        for name, schema in schemas_of([kind])[kind.__name__]["properties"].items()
    ]


def _answer(kind: type, **examples: Json) -> Json:
    return {"responses": {"200": {"headers": _HEADERS, "content": json_content(kind, **examples)}}}
