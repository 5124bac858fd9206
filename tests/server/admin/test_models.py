import socket

import numpy as np
import onnx
import pytest

from tests.live import NO_OPENCL, assert_error, at_once, eventually
from tests.onnx_models import model, npz, scale, small_resnet

ONES = {"x": [[1, 1, 1]]}


def first_value(server, name):
    return server.answer(name, ONES)["outputs"]["y"][0][0]


def test_versions_are_immutable_and_their_numbers_never_reused(server):
    twice, thrice = scale(2).SerializeToString(), scale(3).SerializeToString()
    assert server.send_model("v", twice, NO_OPENCL).status_code == 201
    same = server.put("/models/v", content=twice)
    assert (same.status_code, same.json()["version"]) == (200, 1)
    newer = server.put("/models/v", content=thrice)
    assert (newer.status_code, newer.json()["versions"]) == (201, [1, 2])
    assert newer.json()["config"] == NO_OPENCL
    assert (first_value(server, "v"), first_value(server, "v/versions/1")) == (3, 2)
    assert server.get("/models/v/versions/1/file").content == twice
    assert "v" in [entry["name"] for entry in server.get("/models").json()["models"]]

    assert server.delete("/models/v/versions/2").json() == {"name": "v", "deleted": [2]}
    assert first_value(server, "v") == 2
    patched = server.patch("/models/v/config", json={"max_batch": 4}).json()
    assert (patched["version"], patched["config"]) == (3, NO_OPENCL | {"max_batch": 4})
    assert list(patched["lanes"]["throughput"]["ms_by_batch"]) == ["1", "2", "4"]

    assert server.delete("/models/v").json()["deleted"] == [1, 3]
    assert_error(server.get("/models/v"), 404, "not_found")
    assert 'model="v"' not in server.get("/metrics").text
    assert server.upload("v", twice, NO_OPENCL)["version"] == 4


def test_a_description_has_the_contracts_fields(server, classifier):
    uploaded = server.upload("classifier", small_resnet())  # its timings may have been made again
    assert uploaded == server.get("/models/classifier/versions/1").json()
    assert classifier["state"] == "ready"
    assert classifier["inputs"] == [
        {"name": "input", "datatype": "FP32", "shape": [-1, 3, 224, 224]}
    ]
    assert classifier["batching"]["enabled"]
    assert classifier["lanes"]["latency"]["nodes_on_device"] == len(small_resnet().graph.node)
    assert classifier["lanes"]["throughput"]["ms_by_batch"]["1"] > 0


def test_uploads_at_once_get_different_versions(server):
    calls = [lambda k=k: server.upload("race", scale(k), NO_OPENCL)["version"] for k in (4, 5)]
    for factor, version in zip((4, 5), at_once(calls), strict=True):
        assert first_value(server, f"race/versions/{version}") == factor


def with_outside_weights():
    outside = scale(2)
    onnx.external_data_helper.set_external_data(outside.graph.initializer[0], "../weights.bin")
    outside.graph.initializer[0].ClearField("raw_data")
    return outside


@pytest.mark.parametrize(
    ("file", "config", "code", "mention"),
    [
        (b"", None, "bad_model", "empty"),
        (b"just some words", None, "bad_model", "not an ONNX file"),
        (small_resnet().SerializeToString()[:50_000], None, "bad_model", "cut short"),
        (
            model("(float[1] x) => (float[1] y) { y = Frobnicate(x) }"),
            None,
            "bad_model",
            "Frobnicate",
        ),
        (with_outside_weights(), None, "bad_model", "'k'"),
        (scale(7), b"{", "bad_config", "not valid JSON"),
        (scale(7), {"max_bach": 3}, "bad_config", "max_bach"),
        (scale(7), {"labels": ["one"]}, "bad_config", "1 labels"),
        (scale(7), {"image": "imagenet"}, "bad_config", "4-D"),
        (scale(7), {"host_nodes": ["nobody"]}, "bad_config", "nobody"),
        (scale(7), {"backends": {"throughput": "overlay"}}, "bad_config", "throughput"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_names_its_cause_and_changes_nothing(
    server, double, file, config, code, mention
):
    before = server.stored_files()
    assert_error(server.send_model(double, file, config), 400, code, mention)
    assert server.stored_files() == before
    assert server.get(f"/models/{double}").json()["versions"] == [1]
    assert first_value(server, double) == 2


@pytest.mark.parametrize(
    "name", ["..%2Fx", "%2E%2E", ".hidden", "a%20b", "a%0A", "x" * 129, "stats"]
)
def test_a_bad_name_is_refused(server, name):
    response = server.put(f"/models/{name}", content=scale(2).SerializeToString())
    assert_error(response, 400, "bad_input", "name")


def test_other_mistakes_in_an_upload_are_named(server):
    assert_error(server.post("/models/m", files={"file": b"x"}), 400, "bad_input", "'file'")
    assert_error(server.post("/models/m", files={"config": b"{}"}), 400, "bad_model", "`model`")
    assert_error(server.put("/models/m?wait=forever"), 400, "bad_input", "wait")
    endless = (b"\0" * (1 << 20) for _ in range(65))
    assert_error(server.put("/models/m", content=endless), 413, "too_large", "--max-upload-mib")
    assert_error(server.get("/models/m"), 404, "not_found")


def test_an_upload_streams_to_disk_and_an_abandoned_one_leaves_nothing(server):
    before = server.stored_files()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"PUT /models/half HTTP/1.1\r\nHost: x\r\nContent-Length: 900000\r\n\r\n"
        )
        connection.sendall(b"\0" * 5000)
        eventually(lambda: 5000 in [path.stat().st_size for path in server.stored_files()])
    eventually(lambda: server.stored_files() == before)


def test_samples_stand_in_when_no_input_can_be_made_up(server):
    picky = model(
        "(float[N, M] x) => (float[N, 7] y) { y = Reshape(x, to) }", to=np.array([0, 7], np.int64)
    )
    blind = server.upload("picky", picky, NO_OPENCL)
    assert not blind["batching"]["enabled"] and "samples" in blind["batching"]["reason"]
    assert server.answer("picky", {"x": [range(7)]})["outputs"] == {"y": [list(range(7))]}
    rows = np.arange(21, dtype=np.float32).reshape(3, 7)
    assert server.upload("picky", picky, samples=npz(x=rows))["batching"]["enabled"]
    assert_error(
        server.send_model("picky", picky, samples=npz(z=rows)), 400, "bad_input", "samples", "'z'"
    )
