import base64
import json
import pickle
import stat
import zipfile

import numpy as np
import pytest

from tests.live import NO_OPENCL, assert_error
from tests.onnx_models import assert_matches, mlp, model, normal, scale
from tests.uploads import move_out, with_external_data, zipped

ONES = {"x": [[1, 1, 1]]}


def test_both_lanes_run_external_data_and_new_weights_alone_make_a_new_build(server):
    first, second = mlp(8, 16, 4), mlp(8, 16, 4)
    second.graph.initializer[0].raw_data = normal(8, 16, seed=9).tobytes()
    graph, weights = with_external_data(first, "./data/w.bin")
    same_graph, other_weights = with_external_data(second, "./data/w.bin")
    assert graph == same_graph

    config = json.dumps({"backends": {"latency": "opencl"}})
    archive = zipped({"m/net.onnx": graph, "m/data/w.bin": weights, "m/config.json": config})
    assert server.put("/models/apart", content=archive).status_code == 201
    parts = [("model", graph), ("data", ("data/w.bin", weights))]
    assert server.post("/models/apart", files=parts).status_code == 200
    parts[1] = ("data", ("data/w.bin", other_weights))
    assert list(server.post("/models/apart", files=parts).json()["files"]) == ["data/w.bin"]

    inputs = {"x": normal(1, 8)}
    for version, whole in ((1, first), (2, second)):
        for mode, backend in (("latency", "opencl"), ("throughput", "onnxruntime")):
            answer = server.answer(f"apart/versions/{version}", inputs, mode=mode)
            assert answer["served"]["backend"] == backend
            assert_matches(answer["outputs"], whole, inputs)
    assert server.get("/models/apart/versions/1/file").content == graph
    assert server.get("/models/apart/versions/1/files/data/w.bin").content == weights
    assert_error(server.get("/models/apart/versions/1/files/w.bin"), 404, "not_found")


def branching(location):
    """Its only weights are a constant inside a subgraph."""
    graph = model(
        """(float[N, 3] x) => (float[N, 3] y) {
            yes = Constant<value = bool {1}>()
            y = If(yes) <
                then_branch = a () => (float[N, 3] p) {
                    k = Constant<value = float {0}>()
                    p = Mul(x, k)
                },
                else_branch = b () => (float[N, 3] q) { q = Identity(x) }
            >
        }"""
    )
    tensor = graph.graph.node[1].attribute[0].g.node[0].attribute[0].t
    tensor.ClearField("float_data")
    tensor.raw_data = np.float32(55).tobytes()  # no other test's, as equal files are stored once
    weights = move_out(tensor, location)
    return graph.SerializeToString(), weights


def test_external_data_in_a_subgraph_is_found_and_goes_with_its_version(server):
    before = server.stored_files()
    graph, weights = branching("k.bin")
    parts = {"model": graph, "data": ("k.bin", weights), "labels": b"a\nb\nc\n"}
    described = server.post("/models/deep", files=parts | {"config": json.dumps(NO_OPENCL)}).json()
    assert described["config"]["labels"] == ["a", "b", "c"]
    assert server.answer("deep", ONES)["outputs"] == {"y": [[55, 55, 55]]}
    server.delete("/models/deep")
    assert [path.parts[-3] for path in set(server.stored_files()) - set(before)] == ["retired"]
    assert not list((server.data_dir / "cache").rglob(f"{described['files']['k.bin']}*"))


def test_external_data_never_comes_from_outside_the_upload(server, double, tmp_path):
    (outside := tmp_path / "outside.bin").write_bytes(bytes(4))
    neighbour = server.get(f"/models/{double}").json()["sha256"]
    before = server.stored_files()
    for location, extra, mention in [
        (str(outside), {"outside.bin": bytes(4)}, "outside the model's folder"),
        ("../../../store/format.json", {"w.bin": bytes(4)}, "outside the model's folder"),
        (neighbour, {}, "not in the upload"),
        (f"{neighbour}.weights", {"w.bin": bytes(4)}, "not in the upload"),
    ]:
        response = server.send_model("out", zipped({"m.onnx": branching(location)[0], **extra}))
        assert (response.status_code, response.json()["code"]) == (400, "bad_model")
        assert mention in response.json()["error"]
    graph, weights = with_external_data(scale(2))
    parts = {"model": graph, "data": ("../weights.bin", weights)}
    assert_error(server.post("/models/out", files=parts), 400, "bad_input", "outside")
    assert server.stored_files() == before


def test_external_data_that_is_cut_short_is_refused(server):
    graph, weights = with_external_data(mlp(8, 4))
    archive = zipped({"m.onnx": graph, "weights.bin": weights[:-4]})
    assert_error(server.send_model("short", archive), 400, "bad_model", "w0")


def test_a_zip_may_not_expand_past_the_upload_limit(server):
    archive = zipped({"m.onnx": bytes(65 << 20)})
    assert_error(server.send_model("bomb", archive), 413, "too_large", "--max-upload-mib")


class Trap:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_a_pickle_gets_the_export_line_and_is_never_opened(server, tmp_path, is_checkpoint):
    file = pickle.dumps(Trap(tmp_path / "sprung"))
    response = server.send_model("p", zipped({"p/data.pkl": file}) if is_checkpoint else file)
    line = "torch.onnx.export(" if is_checkpoint else "skl2onnx.to_onnx("
    assert_error(response, 400, "bad_model", line)
    assert not (tmp_path / "sprung").exists()


def test_no_name_in_an_upload_becomes_a_path(server, tmp_path):
    graph, before = scale(2).SerializeToString(), server.stored_files()
    (outside := tmp_path / "outside.bin").write_bytes(b"kept")
    for name in (str(outside), "../" * 12 + str(outside)[1:], "..\\outside.bin", "a/../../b"):
        refusal = server.send_model("out", zipped({"m.onnx": graph, name: b"new"}))
        assert refusal.status_code == 400 and "outside the model's folder" in refusal.text
        files = {"file:1/model.onnx": base64.b64encode(graph).decode(), f"file:{name}": "bmV3"}
        refusal = server.post("/v2/repository/models/out/load", json={"parameters": files})
        assert refusal.status_code == 400 and "outside the model's folder" in refusal.text
    link = zipfile.ZipInfo("weights.bin")
    link.external_attr = stat.S_IFLNK << 16
    archive = zipped({"m.onnx": with_external_data(scale(2))[0], link: str(outside)})
    assert_error(server.send_model("out", archive), 400, "bad_model", "symbolic link")
    assert (outside.read_bytes(), server.stored_files()) == (b"kept", before)
