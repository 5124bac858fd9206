"""Triton's repository calls, through its own client, over HTTP and gRPC."""

import json

import numpy as np
import onnx
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.live import NO_OPENCL, assert_error
from tests.onnx_models import scale
from tests.protocols import triton_inputs

ROW = np.array([[1, 2, 3]], np.float32)
OWN_CONFIG = {"file:1/duolane.json": json.dumps(NO_OPENCL).encode()}


def test_upload_reconfigure_unload_and_load(server, triton, client, tmp_path):
    name = f"repository-{triton.__name__}"

    def best():
        top = triton.InferRequestedOutput("y", class_count=1)
        return client.infer(name, triton_inputs(triton, {"x": ROW}), outputs=[top]).as_numpy("y")

    def states():
        if triton is tritonclient.grpc:
            entries = client.get_model_repository_index(as_json=True)["models"]
        else:
            entries = client.get_model_repository_index()
        return [
            (e["version"], e["state"], e.get("reason", "")) for e in entries if e["name"] == name
        ]

    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(scale(5), tmp_path / "model.onnx", **options)
    files = {f"file:1/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    assert len(files) == 2
    config = {"max_batch_size": 8, "output": [{"name": "y", "label_filename": "names.txt"}]}
    files |= OWN_CONFIG | {"file:names.txt": b"ant\nbee\ncat\n"}
    client.load_model(name, config=json.dumps(config), files=files)
    assert best().tolist() == [[b"15.000000:2:cat"]]

    client.load_model(name, config='{"max_batch_size": 4}')
    assert server.get(f"/v2/models/{name}/config").json()["max_batch_size"] == 4
    assert states() == [("1", "READY", ""), ("2", "READY", "")]
    server.delete(f"/models/{name}/versions/1")

    client.unload_model(name)
    assert states() == [("2", "UNAVAILABLE", "unloaded")] and not client.is_model_ready(name)
    ready = server.post("/v2/repository/index", json={"ready": True}).json()
    assert name not in [entry["name"] for entry in ready]
    status = server.get(f"/v1/models/{name}").json()
    assert (status["ready"], status["model_version_status"][0]["state"]) == (False, "END")
    with pytest.raises(InferenceServerException, match="unloaded"):
        best()

    client.load_model(name)
    assert best().tolist() == [[b"15.000000:2:cat"]]


@pytest.mark.parametrize(
    ("config", "path", "mention"),
    [
        ("{}", "file:../1/model.onnx", "outside"),
        ("{}", "file:model.onnx", "1/model.onnx"),
        ("{}", "1/model.onnx", "unknown"),
        ("{", "file:1/model.onnx", "not valid JSON"),
        ('{"backend": "python"}', "file:1/model.onnx", "'python'"),
    ],
)
def test_a_bad_upload_names_its_cause_and_changes_nothing(server, client, config, path, mention):
    before = server.stored_files()
    with pytest.raises(InferenceServerException, match=mention):
        client.load_model("never", config=config, files={path: scale(2).SerializeToString()})
    assert server.stored_files() == before


def test_an_unknown_model_cannot_be_loaded_or_unloaded(client):
    for call in (client.load_model, client.unload_model):
        with pytest.raises(InferenceServerException, match="no model 'nobody'"):
            call("nobody")


@pytest.mark.parametrize(
    ("body", "mention"),
    [
        (b"[", "not a valid repository request"),
        (b'{"parameters": {"file:1/model.onnx": "?"}}', "base64"),
        (b'{"parameters": {"config": {}}}', "as a string"),
    ],
)
def test_a_bad_body_names_its_cause(server, body, mention):
    response = server.post("/v2/repository/models/never/load", content=body)
    assert_error(response, 400, "bad_input", mention)


def test_a_config_alone_undoes_earlier_settings_and_may_be_utf16(server):
    server.upload("undone", scale(2), NO_OPENCL | {"batching": False, "deadline_ms": 500})
    body = json.dumps({"parameters": {"config": '{"max_batch_size": 8}'}}).encode("utf-16")
    assert server.post("/v2/repository/models/undone/load", content=body).status_code == 200
    assert server.get("/models/undone").json()["config"] == NO_OPENCL | {"max_batch": 8}
