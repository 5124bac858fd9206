"""The bodies that the control plane reads raw, which FastAPI therefore cannot infer."""

from duolane.models.config import ModelConfig
from duolane.server.protocols.oip.load_body import FILE, RepositoryRequest
from duolane.server.protocols.openapi.examples import DOUBLE, DOUBLE_IN_BASE64, NEEDS_DOUBLE
from duolane.server.protocols.openapi.parts import (
    BYTES,
    example,
    file_field,
    form_or_file,
    json_content,
    ref,
    request_body,
)

_TWICE = {
    "steps": [
        {"name": "a", "model": DOUBLE, "inputs": {"x": "request.x"}},
        {"name": "b", "model": DOUBLE, "inputs": {"x": "a.y"}},
    ],
    "outputs": {"y": "b.y"},
}

UPLOAD = request_body(
    form_or_file(
        "UploadForm",
        "A model, and the files that go with it.",
        model=file_field("An ONNX file, or a zip of one with its other files."),
        config={
            # A string first, or Swagger UI would fill the box with a made-up config.
            "anyOf": [{"type": "string"}, ref(ModelConfig)],
            "example": "",
            "description": 'JSON, as in `{"image": "imagenet", "labels": ["cat", "dog"]}`. '
            "Without it, the newest version's is kept.",
        },
        data=file_field(
            "External data, under the file name that the model uses, or a file of its library's "
            "settings, such as tokenizer_config.json. Repeatable."
        ),
        tokenizer=file_field("A tokenizer.json, for a model that is to take texts."),
        labels=file_field("The classes' names, one to a line or as JSON."),
        samples=file_field("A .npy or .npz of real inputs, to check and time the model with."),
    )
    | json_content(
        ModelConfig,
        pipeline=example("A pipeline, which has no file", {"pipeline": _TWICE}, NEEDS_DOUBLE),
    )
)

SAMPLES = request_body(
    form_or_file(
        "SamplesForm",
        "Real inputs, which need no labels.",
        samples=file_field(
            "8 to 1,000 samples: a zip of pictures, a file with a text on each line, or a .npz. A "
            "language model takes any number of texts, or none."
        ),
    ),
    required=False,
)

CONFIG = request_body(
    json_content(
        ModelConfig,
        deadline=example("Give requests a default deadline", {"deadline_ms": 5000}),
        section=example("Change one key of a section", {"image": {"fast_resize": True}}),
    )
)

ALIAS = request_body(
    json_content(
        "Alias",
        version=example("One version", {"version": 1}),
        split=example(
            "A tenth for a canary",
            {"weights": {"1": 90, "2": 10}},
            'The example of "Change the config" makes version 2.',
        ),
    )
)

INDEX = request_body(
    json_content(RepositoryRequest, ready=example("Only what is ready", {"ready": True})),
    required=False,
)

_FILES = {"config": "{}", f"{FILE}1/model.onnx": DOUBLE_IN_BASE64}
LOAD = request_body(
    json_content(RepositoryRequest, upload=example("Upload a model", {"parameters": _FILES})),
    required=False,
)

DOWNLOAD = {
    "responses": {
        "200": {
            "description": "The file.",
            "content": {BYTES: {"schema": file_field("Its bytes.")}},
        }
    }
}
