"""Versions that share what is loaded, leave memory and come back, under a real server."""

import numpy as np
import pytest

from tests.live import NO_OPENCL, assert_error, eventually, running
from tests.onnx_models import mlp, model, normal, scale

ONES = {"x": [[1, 1, 1]]}
CPU_ONLY = ("--opencl-device", "none")


def factor(server, name, **params):
    return server.answer(name, ONES, **params)["outputs"]["y"][0][0]


def in_memory(server, name):
    numbers = server.get(f"/models/{name}").json()["versions"]
    return [n for n in numbers if server.get(f"/models/{name}/versions/{n}").json()["in_memory"]]


def test_a_config_change_loads_nothing_and_each_version_keeps_its_own_config(server):
    pooled = model(
        "(float[N, 3, 8, 8] x) => (float[N, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }"
    )
    server.upload("reconfigured", pooled, NO_OPENCL | {"max_batch": 1})
    held = server.metric("duolane_model_memory_bytes")
    changes = [
        {"labels": ["a", "b", "c"]},
        {"image": {"mean": 0.5}},
        {"max_batch": 2},
        {"deadline_ms": 0.001},
    ]
    with server.throughput_lane_held():  # nothing could be loaded or timed
        described = [server.patch("/models/reconfigured/config", json=each) for each in changes]
        assert_error(
            server.patch("/models/reconfigured/config", json={"labels": ["a"]}), 400, "bad_config"
        )
    assert [each.status_code for each in described] == [201] * 4
    assert list(described[2].json()["lanes"]["throughput"]["ms_by_batch"]) == ["1", "2"]
    assert server.metric("duolane_model_memory_bytes") <= held

    unlimited = server.patch("/models/reconfigured/config", json={"max_batch": None}).json()
    assert "32" in unlimited["lanes"]["throughput"]["ms_by_batch"]

    inputs = {"x": np.ones((3, 3, 8, 8))}
    assert_error(server.predict("reconfigured", inputs), 422, "deadline_too_tight")
    server.delete("/models/reconfigured/versions/1").raise_for_status()
    assert server.answer("reconfigured/versions/4", inputs)["outputs"] == {"y": [[1, 1, 1]] * 3}


@pytest.mark.slow
def test_versions_without_traffic_leave_memory_are_not_loaded_at_a_start_and_come_back(tmp_path):
    with running(tmp_path / "data", *CPU_ONLY, "--idle-version-s", "0.5") as server:
        for number in (1, 2, 3, 4):
            server.upload("m", scale(number))
        server.put("/models/m/aliases/stable", json={"version": 2}).raise_for_status()
        eventually(lambda: in_memory(server, "m") == [2, 4])
        assert factor(server, "m/versions/1") == 1

    with running(tmp_path / "data", *CPU_ONLY) as server:
        assert in_memory(server, "m") == [2, 4]
        old = server.get("/models/m/versions/1").json()
        assert old["state"] == "ready" and old["inputs"][0]["name"] == "x"
        with server.throughput_lane_held():
            refused = server.predict("m/versions/1", ONES, deadline_ms=50)
        assert_error(refused, 429, "overloaded", "being loaded")
        assert factor(server, "m/versions/1") == 1
        server.put("/models/m/aliases/default", json={"version": 3}).raise_for_status()
        assert in_memory(server, "m") == [1, 2, 3, 4] and factor(server, "m") == 3


@pytest.mark.parametrize("is_asked_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_weights_damaged_while_out_of_memory_never_serve_and_an_upload_mends_them(
    tmp_path, is_asked_first
):
    summing = model(
        "(float[1, 1024] x) => (float[1, 1024] y) { y = MatMul(x, w) }",
        w=np.ones((1024, 1024), np.float32),
    )
    ones = {"x": np.ones((1, 1024))}
    with running(tmp_path / "data", *CPU_ONLY, "--memory-budget-mib", "10") as server:
        blob = server.upload("sum", summing)["sha256"]
        server.upload("other", mlp(1024, 1024))
        server.answer("other", {"x": normal(1, 1024)})
        assert not server.get("/models/sum").json()["in_memory"]
        with (server.data_dir / "store/blobs" / blob).open("r+b") as file:
            file.seek(1 << 20)
            file.write(bytes(4096))
        if is_asked_first:
            assert_error(server.predict("sum", ones), 503, "worker_failed", "damaged")
            eventually(lambda: server.get("/models/sum").json()["state"] == "failed")
            assert_error(server.predict("sum", ones), 503, "not_ready", "damaged")
        assert server.upload("sum", summing)["version"] == 1
        assert set(server.answer("sum", ones)["outputs"]["y"][0]) == {1024}
