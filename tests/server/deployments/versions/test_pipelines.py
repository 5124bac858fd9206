"""Pipelines through a restart, behind keys, on replicas, and as Triton's ensembles."""

import json

import numpy as np
import pytest
import tritonclient.http

from tests.live import NO_OPENCL, assert_error, eventually, running
from tests.onnx_models import mlp, model, npz, scale
from tests.pipelines import chain, made, put, step
from tests.protocols import triton_client, triton_inputs
from tests.uploads import write_files

pytestmark = pytest.mark.slow

CPU_ONLY = ("--opencl-device", "none")
ONES = {"x": [[1, 1, 1]]}
GROW_SAMPLE = npz(shape=np.int64([1, 3]))

ENSEMBLE = """
name: "all"
platform: "ensemble"
max_batch_size: 8
input [ { name: "IN" data_type: TYPE_FP32 dims: [ 3 ] } ]
output [
  { name: "LAST" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" },
  { name: "MIDDLE" data_type: TYPE_FP32 dims: [ 3 ] }
]
ensemble_scheduling {
  step [
    {
      model_name: "times.n"
      model_version: -1
      input_map { key: "x" value: "MIDDLE" }
      output_map { key: "y" value: "LAST" }
    },
    {
      model_name: "times.n"
      model_version: 1
      input_map { key: "x" value: "IN" }
      output_map { key: "y" value: "MIDDLE" }
    }
  ]
}
"""


def factor(server, name):
    """None if there is no answer."""
    response = server.predict(name, ONES)
    return response.json()["outputs"]["y"][0][0] if response.is_success else None


def bearer(who):
    return {"authorization": f"Bearer {who}-0123456789abcdef"}


def test_a_key_needs_every_model_to_upload_and_only_the_pipeline_to_call(tmp_path):
    rights = {"root": "admin {}", "team": "admin {} models=team-*", "app": "infer {} models=shared"}
    lines = (line.format(bearer(who)["authorization"].split()[1]) for who, line in rights.items())
    (tmp_path / "keys").write_text("\n".join(lines))
    with running(tmp_path / "data", "--api-keys", tmp_path / "keys", *CPU_ONLY) as server:
        server.headers.update(bearer("root"))
        for name in ("secret", "team-model"):
            server.upload(name, scale(2))
        made(server, "shared", chain("secret", "team-model"))

        server.headers.update(bearer("team"))
        own = made(server, "team-pipe", chain("team-model"))
        config = {"pipeline": {"steps": chain("team-model", "secret")}}
        ensemble = {"ensemble_scheduling": {"step": [{"model_name": "secret"}]}}
        load = {"parameters": {"config": json.dumps(ensemble)}}
        for refused in (
            server.put("/models/team-pipe", json=config),
            server.patch("/models/team-pipe/config", json=config),
            server.post("/v2/repository/models/team-pipe/load", json=load),
            put(server, "team-pipe", chain("secret-that-is-not-there")),
        ):
            assert_error(refused, 403, "forbidden", "Step", "'secret")
        upload = server.post("/models/team-pipe/uploads", json=config).headers["location"]
        assert eventually(lambda: server.get(upload).json()["code"]) == "forbidden"
        assert server.get("/models/team-pipe").json()["versions"] == own["versions"]
        server.delete("/models/team-pipe").raise_for_status()
        needed = server.delete("/models/team-model")
        assert_error(needed, 409, "conflict", "pipeline")
        assert "shared" not in needed.text

        server.headers.update(bearer("app"))
        assert factor(server, "shared") == 4
        assert_error(server.predict("secret", ONES), 403, "forbidden")


def test_one_callers_large_step_does_not_keep_another_out(tmp_path):
    (tmp_path / "keys").write_text("\n".join(f"admin {who}-0123456789abcdef" for who in "ab"))
    text = "(int64[2] shape) => (float[N, 3] y) { y = Expand(one, shape) }"
    with running(tmp_path / "data", "--api-keys", tmp_path / "keys", *CPU_ONLY) as server:
        server.headers.update(bearer("a"))
        server.upload("grow", model(text, one=np.ones((1, 1), np.float32)), samples=GROW_SAMPLE)
        server.upload("wide", mlp(3, 4096, 1))
        made(server, "grown", [step("a", "grow"), step("b", "wide", x="a.y")])

        def fastest_ms():
            return server.predict("grown", {"shape": [1, 3]}, deadline_ms=1e-3).json()["fastest_ms"]

        before_ms = fastest_ms()
        server.headers.update(bearer("b"))
        server.answer("grown", {"shape": [20_000, 3]})
        own_ms = fastest_ms()
        server.headers.update(bearer("a"))
        assert max(before_ms, fastest_ms()) < own_ms / 4


def test_a_later_steps_model_that_left_memory_refuses_the_whole_before_anything_runs(tmp_path):
    with running(tmp_path / "data", "--memory-budget-mib", "50", *CPU_ONLY) as server:
        server.upload("first", scale(2))
        server.upload("large", mlp(3, 2048, 2048, 3))
        made(server, "both", chain("first", "large"))
        server.upload("other", mlp(3, 2048, 2048, 4))
        server.answer("first", ONES)
        large = server.get("/models/large").json()
        assert not large["in_memory"]
        fastest_ms = server.predict("both", ONES, deadline_ms=0.001).json()["fastest_ms"]
        refused = server.predict("both", ONES, deadline_ms=2 * fastest_ms + 5)
        assert_error(refused, 429, "overloaded", "Step 's1'", "--memory-budget-mib")
        assert not server.metric("duolane_pipeline_device_seconds_total", model="both")
        eventually(lambda: server.get("/models/large").json()["in_memory"])
        assert server.predict("both", ONES, deadline_ms=60_000).is_success


def test_an_ensemble_loads_unchanged_and_stored_pipelines_come_back_after_their_models(tmp_path):
    files = {f"times.n/{n}/model.onnx": scale(n + 1).SerializeToString() for n in (1, 2)}
    files |= {"all/config.pbtxt": ENSEMBLE.encode(), "all/labels.txt": b"a\nb\nc\n"}
    write_files(tmp_path / "repository", files)
    (tmp_path / "repository/all/1").mkdir()
    flags = ("--model-repository", tmp_path / "repository", *CPU_ONLY)
    with running(tmp_path / "data", *flags) as server:
        with triton_client(tritonclient.http, server) as client:
            inputs = triton_inputs(tritonclient.http, {"IN": np.float32([[1, 3, 2]])})
            best = tritonclient.http.InferRequestedOutput("LAST", class_count=1)
            assert client.infer("all", inputs).as_numpy("MIDDLE").tolist() == [[2, 6, 4]]
            assert client.infer("all", inputs, outputs=[best]).as_numpy("LAST") == [
                b"18.000000:1:b"
            ]
            assert client.get_model_config("all")["max_batch_size"] == 8
            client.load_model("all")
        for number in (5, 7):
            server.upload("z-model", scale(number), NO_OPENCL)
        made(server, "m-inner", [step("old", "z-model", 1)])
        made(server, "a-outer", chain("m-inner", "z-model"))
        made(server, "a-outer", chain("m-inner"), params={"activate": False})
        server.upload("z-gone", scale(11), NO_OPENCL)
        made(server, "b-waiting", chain("z-gone"))
        server.post("/models/z-gone/unload").raise_for_status()
    with running(tmp_path / "data", *flags) as server:
        assert server.get("/models/z-model/versions/1").json()["in_memory"]
        assert (factor(server, "a-outer"), factor(server, "a-outer/versions/2")) == (35, 5)
        assert_error(server.predict("b-waiting", ONES), 503, "not_ready", "Step 's0'", "unloaded")
        server.post("/models/z-gone/load").raise_for_status()
        assert factor(server, "b-waiting") == 11
        server.worker("throughput").kill()
        assert factor(server, "a-outer") == 35


def test_a_replica_switches_to_a_new_pipeline_only_once_its_models_are_warm(s3, tmp_path):
    flags = ("--store", s3.new_url(), *CPU_ONLY)
    with running(tmp_path / "a", *flags) as a, running(tmp_path / "b", *flags) as b:
        a.upload("first", scale(2))
        made(a, "chain", chain("first"))
        eventually(lambda: factor(b, "chain"))
        a.upload("second", scale(3))
        made(a, "chain", chain("first", "second"))
        seen = []
        eventually(lambda: seen.append(factor(b, "chain")) or seen[-1] == 6)
        assert set(seen) <= {2, 6}
        assert_error(b.delete("/models/second"), 409, "conflict", "'chain'")
