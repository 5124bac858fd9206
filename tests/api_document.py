"""A server's /openapi.json, and checking its answers against it."""

import json

import jsonschema_rs
import numpy as np

from tests.live import NO_OPENCL
from tests.onnx_models import model
from tests.texts import tokenizer


class ApiDocument:
    def __init__(self, server):
        self.whole = server.get("/openapi.json").json()
        self.schemas = self.whole["components"]["schemas"]
        found = [
            operation | {"method": method, "path": path}
            for path, methods in self.whole["paths"].items()
            for method, operation in methods.items()
        ]
        self.operations = {o["operationId"]: o for o in sorted(found, key=lambda o: o["x-order"])}
        assert len(self.operations) == len(found)
        # Closed, so that a field that the document lacks is an error too.
        closed = {name: s | {"additionalProperties": False} for name, s in self.schemas.items()}
        self._components = {"components": {"schemas": closed}}

    def validate(self, value, schema):
        jsonschema_rs.Draft202012Validator(schema | self._components).validate(value)

    def check(self, id, response, status=None):
        """The answer must be one that the operation lists. Gives its JSON, if it is that."""
        assert response.status_code == status if status else response.is_success, (
            id,
            response.text,
        )
        listed = self.operations[id]["responses"][str(response.status_code)]
        kind = response.headers["content-type"].partition(";")[0]
        schema = listed["content"][kind]["schema"]
        assert all(name in response.headers for name in listed.get("headers", ()))
        if kind != "application/json":
            return None
        self.validate(response.json(), schema)
        if response.is_error and (code := response.json().get("code")):
            assert f"`{code}`" in listed["description"]
        return response.json()


def upload_text_model(server, name, shape, config):
    """It gives three numbers for each token, or one for each text."""
    per_token = shape == "N, L, 3"
    body = "y = Gather(table, input_ids)"
    if not per_token:
        body = "x = Gather(table, input_ids) y = ReduceMean<axes = [1], keepdims = 0>(x)"
    table = np.eye(3, dtype=np.float32)[[0, 0, 1, 1, 0, 1, 0, 0, 2], : 3 if per_token else 1]
    graph = model(f"(int64[N, L] input_ids) => (float[{shape}] y) {{ {body} }}", table=table * 20)
    files = {"model": graph.SerializeToString(), "tokenizer": tokenizer()}
    files["config"] = json.dumps(NO_OPENCL | config).encode()
    return server.post(f"/models/{name}", files=files).raise_for_status().json()
