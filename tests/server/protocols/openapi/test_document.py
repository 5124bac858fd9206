"""What /openapi.json says, and that real answers are as it says."""

import json
import re

import numpy as np
import pytest

from duolane.models import errors
from duolane.models.config import ImageConfig, ModelConfig, TextConfig
from duolane.models.processing.tasks import TASKS
from duolane.server.demo import PHOTO
from duolane.server.protocols.native.codec import QUERY_KEYS
from tests.api_document import upload_text_model
from tests.live import NO_OPENCL
from tests.onnx_models import model

ROW = {"x": [[1, 2, 3]]}


def objects_in(part):
    if isinstance(part, dict):
        yield part
    if isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            yield from objects_in(each)


def test_no_schema_property_parameter_or_answer_lacks_a_description(api):
    fields = [
        (f"{schema.get('title')}.{key}", field)
        for schema in objects_in(api.whole)
        for key, field in schema.get("properties", {}).items()
    ]
    assert len(fields) > 400
    for id, operation in api.operations.items():
        fields += [(f"{id}: {each['name']}", each) for each in operation["parameters"]]
        fields += [(f"{id}: {status}", each) for status, each in operation["responses"].items()]
    assert [
        name for name, each in (*fields, *api.schemas.items()) if not each.get("description")
    ] == []


def test_every_reference_leads_to_a_schema_and_every_schema_is_used(api):
    used = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(api.whole)))
    assert used == api.schemas.keys()


def test_every_example_fits_its_schema(api):
    bodies = [each for each in objects_in(api.whole["paths"]) if "examples" in each]
    assert len(bodies) > 10
    for body in bodies:
        for example in body["examples"].values():
            api.validate(example["value"], body["schema"])


def test_routes_come_in_the_order_of_a_first_visit(api):
    order = list(api.operations)
    steps = [
        "list_models",
        "upload_a_model",
        "change_the_config",
        "predict",
        "delete_a_model",
        "infer",
    ]
    assert sorted(steps, key=order.index) == steps and order[0] == steps[0]
    tags = dict.fromkeys(operation["tags"][0] for operation in api.operations.values())
    assert list(tags) == [tag["name"] for tag in api.whole["tags"]]


def test_the_config_and_the_query_have_every_key(api):
    for section in (ModelConfig, ImageConfig, TextConfig):
        assert api.schemas[section.__name__]["properties"].keys() == section.model_fields.keys()
    config = {"$ref": "#/components/schemas/ModelConfig"}
    api.validate({"image": "imagenet", "text": {"normalize": None}, "deadline_ms": None}, config)
    with pytest.raises(ValueError, match="std"):
        api.validate({"image": {"std": 0}}, config)
    parameters = api.operations["predict"]["parameters"]
    assert tuple(each["name"] for each in parameters if each["in"] == "query") == QUERY_KEYS


def test_every_error_code_is_explained(api):
    kinds = [kind for kind in vars(errors).values() if hasattr(kind, "code")]
    explained = json.dumps([operation["responses"] for operation in api.operations.values()])
    assert kinds and [kind.code for kind in kinds if f"`{kind.code}`: " not in explained] == []


def test_each_tasks_results_are_as_the_schema_says(server, api, classifier):
    def predict(name, body, **params):
        return api.check("predict", server.predict(name, body, **params))

    seen = {"classification": predict("classifier", PHOTO.read_bytes())}
    boxes = model(
        """(float[1, 3, 64, 64] images) => (float[1, 5, 1] y) {
            m = ReduceMean<keepdims = 0>(images) z = Sub(m, m) y = Add(z, values)
        }""",
        values=np.float32([[[32], [32], [16], [16], [0.9]]]),
    )
    detector = server.upload("api-boxes", boxes, NO_OPENCL | {"image": "yolo", "detect": "yolo"})
    seen["detection"] = predict("api-boxes", PHOTO.read_bytes())

    config = {"labels": ["O", "B-PET", "I-PET"], "text": {"max_tokens": 5}}
    tagger = upload_text_model(server, "api-text", "N, L, 3", config)
    texts = json.dumps({"text": ["the cat", "the cat sat the dog"]}).encode()
    seen["entities"] = predict("api-text", texts)
    assert predict("api-text", texts, outputs="y")["truncated"] == [False, True]
    change = {"labels": None, "text": {"pooling": "mean"}}
    changed = server.patch("/models/api-text/config", json=change)
    api.check("change_the_config", changed, 201)
    seen["embedding"] = predict("api-text", texts)

    assert seen.keys() == {task.name for task in TASKS}
    assert all(all(answer["results"][0].values()) for answer in seen.values())
    for description in (classifier, detector, tagger):
        api.validate(description, {"$ref": "#/components/schemas/Description"})
    api.check("list_models", server.get("/models"))
    body = {"model": "api-text", "input": ["cat", "the cat sat the dog"]}
    api.check("create_embeddings", server.post("/v1/embeddings", json=body))


def test_late_answers_and_errors_are_as_the_schema_says(server, api, double):
    late = api.check("predict", server.predict(double, ROW, deadline_ms=0.001, on_miss="run"))
    assert late["served"]["miss_cause"]
    for id, status, response in (
        ("predict", 400, server.predict(double, b"?")),
        ("predict", 404, server.predict("nobody", ROW)),
        ("predict", 413, server.predict(double, bytes(9 << 20))),
        ("predict", 422, server.predict(double, ROW, deadline_ms=0.001)),
        ("change_the_config", 400, server.patch(f"/models/{double}/config", json={"image": 1})),
        ("upload_a_model", 400, server.post("/models/m?wait=ever")),
        (
            "create_embeddings",
            404,
            server.post("/v1/embeddings", json={"model": "?", "input": "a"}),
        ),
        ("rerank_v2", 400, server.post("/v2/rerank", json={})),
    ):
        api.check(id, response, status)
