"""What /docs tells a first visitor, and the order in which it shows the routes."""

from collections.abc import Mapping
from typing import NamedTuple

from duolane.server.protocols.openapi.examples import DOUBLE, UPLOADED

SUMMARY = "Upload an ONNX model, then send it requests that say when the answer is needed."

INTRODUCTION = f"""
1. **Upload** a model. It then takes tensors.
2. **Configure** it, if it is to take pictures or texts and give classes, boxes or embeddings.
3. **Predict**, with `deadline_ms`. The server runs a tight request alone and batches a loose one,
   or refuses at once if it cannot be in time. `served` in the answer says what it did.

A language model **generates** on OpenAI's routes, with `first_token_ms` and `per_token_ms`.

**Examples.** On `duolane serve --demo` they run as they are, from top to bottom, except where one
says what else it needs. Those that upload or delete a model use the name `{UPLOADED}`.

**Errors** are `{{"error": "what is wrong, and what to do", "code": "..."}}`, and each route lists
its own. Retry a 429 after `retry_after_ms`, and a 408, 503 or 504 after a pause. A path that does
not exist gets 404 `not_found`, and a wrong method 405 `method_not_allowed`.

**Keys.** If the server has keys, send `Authorization: Bearer KEY`, here with Authorize. The scope
`admin` includes `infer`, which includes `metrics`.
"""


class Chapter(NamedTuple):
    description: str
    operations: tuple[str, ...]  # by the name of the route's function


CHAPTERS: Mapping[str, Chapter] = {
    "Models": Chapter(
        "See what is served, add a model and configure it.",
        ("list_models", "describe_a_model", "upload_a_model", "change_the_config"),
    ),
    "Inference": Chapter("Run a model.", ("predict",)),
    "Versions": Chapter(
        "Each upload and each change of config makes a version. Aliases steer traffic among them.",
        (
            *("describe_a_version", "set_an_alias", "list_aliases", "describe_an_alias"),
            *("delete_an_alias", "unload_a_model", "load_a_model"),
            *("download_a_model", "download_a_file_beside_the_model"),
        ),
    ),
    "Background uploads": Chapter(
        "Upload without waiting, and follow how it goes.",
        ("upload_in_the_background", "describe_an_upload", "cancel_an_upload", "forget_an_upload"),
    ),
    "Quantization": Chapter(
        "Make an INT8 or FP16 variant of a version, for requests that ask for it with `precision`.",
        ("quantize_a_model", "describe_a_variant", "cancel_quantizing", "remove_a_variant"),
    ),
    "Deleting": Chapter("This cannot be undone.", ("delete_a_version", "delete_a_model")),
    "OpenAI and Cohere": Chapter(
        "For their clients. Errors here have the form that those clients read.",
        (
            *("list_model_cards", "create_chat_completion", "create_completion"),
            *("create_embeddings", "rerank_v1", "rerank_v2"),
        ),
    ),
    "Open Inference Protocol": Chapter(
        "For the clients of Triton and KServe. gRPC has a port of its own.",
        (
            *("repository_load", "infer", "model_metadata", "model_ready", "model_config"),
            *("model_statistics", "all_statistics", "repository_index", "repository_unload"),
            "server_metadata",
        ),
    ),
    "TensorFlow Serving": Chapter(
        "For its REST clients, and those of KServe's v1 protocol.",
        ("tf_predict", "model_status", "model_signature"),
    ),
    "Operations": Chapter(
        "Health, keys, devices and metrics.",
        ("live", "ready", "what_the_caller_may_do", "devices", "metrics"),
    ),
}
OPENAI = CHAPTERS["OpenAI and Cohere"]

# The examples in the path of each operation that does not use the demo's first version.
_UPLOADS = ("upload_a_model", *CHAPTERS["Background uploads"].operations, "delete_a_model")
EXAMPLES: Mapping[str, Mapping[str, str]] = {
    **{name: {"name": UPLOADED} for name in _UPLOADS},
    **{name: {"name": DOUBLE} for name in ("repository_load", "infer", "repository_unload")},
    "delete_a_version": {"version": "2"},  # which the example of a config made
}

PARAMETERS = {
    "name": "The model's name: up to 128 letters, digits, dots, dashes and underscores.",
    "version": "A version's number, or an alias. To load, unload or delete, give a number.",
    "alias": "The alias's name. `default` steers the requests that name no version.",
    "id": "The `id` in the answer that began the upload.",
    "file": "One of the `files` in the version's description.",
}
