"""A repository written for Triton, served to Triton's client."""

import base64
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import onnx
import pytest
import tritonclient.grpc
import tritonclient.http
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.live import assert_error, eventually, free_port, running
from tests.onnx_models import mlp, model, scale
from tests.pictures import saved
from tests.protocols import PROTOCOLS, triton_client, triton_inputs
from tests.uploads import push, with_external_data, write_files

ONES = {"x": [[1, 1, 1]]}
NAMES = "{'names': {0: 'café'}}"

FIXED = model(
    "(float[1, 4] x) => (float[1, 4] y, float[1, 4] private) { y = Mul(x, k) private = Neg(x) }",
    k=np.float32([1, 2, 3, 4]),
)
FIXED.opset_import[0].version = onnx.defs.onnx_opset_version()
FIXED_MODEL, FIXED_WEIGHTS = with_external_data(FIXED)
FIXED_PBTXT = f"""
input [{{ name: "x" data_type: TYPE_FP32 dims: [4] reshape {{ shape: [1, 4] }} }}]
output [{{ name: "y" data_type: TYPE_FP32 dims: 2 dims: 2 reshape: {{ shape: [1, 4] }} }}]
parameters {{ key: "metadata" value {{ string_value: "{NAMES}" }} }}
parameters {{ key: "other" value: {{ string_value: "1" }} }}
"""
ROWS_PBTXT = """
max_batch_size: 8
input { name: "x" dims: [1] reshape { shape: [] } }
output { name: "y" dims: [1] reshape { shape: [] } }
dynamic_batching {
  default_queue_policy { default_timeout_microseconds: 10 allow_timeout_override: true }
  priority_levels: 2
  default_priority_level: 2
  priority_queue_policy { key: 1 value { default_timeout_microseconds: 10 timeout_action: DELAY } }
}
"""


def scaling(factor):
    return scale(factor).SerializeToString()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    rows = model("(float[N] x) => (float[N] y) { y = Neg(x) }").SerializeToString()
    files = {"fixed/1/model.onnx": FIXED_MODEL, "fixed/1/weights.bin": FIXED_WEIGHTS}
    files |= {"fixed/config.pbtxt": FIXED_PBTXT.encode(), "fixed/02/model.onnx": scaling(2)}
    files |= {"rows/0/model.onnx": rows, "rows/config.pbtxt": ROWS_PBTXT.encode()}
    write_files(root := tmp_path_factory.mktemp("repository"), files)
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    flags = "--opencl-device", "none", "--model-repository", root, "--grpc-port", str(free_port())
    with running(tmp_path_factory.mktemp("triton") / "data", *flags) as server:
        yield server


def assert_is_fixed(server, name):
    answer = server.answer(name, {"x": [1, 1, 1, 1]})
    assert answer["outputs"] == {"y": [[1, 2], [3, 4]]}
    config = server.get(f"/v2/models/{name}/config").json()
    assert config["parameters"]["metadata"] == {"string_value": NAMES}
    assert [each["dims"] for each in config["input"] + config["output"]] == [[4], [2, 2]]
    assert server.get(f"/models/{name}/file").content.startswith((FIXED_MODEL, b"PK"))


@pytest.mark.slow
def test_each_output_has_its_own_labels_by_every_route(server, root):
    heads = model("(float[2] x) => (float[2] a, float[2] b) { a = Relu(x) b = Neg(x) }")
    files = {"1/model.onnx": heads.SerializeToString(), "a": b"ant\nbee", "b": b"red\nblue"}
    config = {"output": [{"name": name, "label_filename": name} for name in "ab"]}
    pbtxt = b'output [{name: "a" label_filename: "a"}, {name: "b" label_filename: "b"}]'
    write_files(root / "heads", files | {"config.pbtxt": pbtxt})
    assert push(server.url, "heads-pushed", root / "heads").returncode == 0
    x = triton_inputs(tritonclient.http, {"x": np.float32([1, 2])})
    best = [tritonclient.http.InferRequestedOutput(name, class_count=1) for name in "ab"]
    with triton_client(tritonclient.http, server) as client:
        client.load_model("heads")
        sent = {f"file:{name}": data for name, data in files.items()}
        client.load_model("heads-sent", config=json.dumps(config), files=sent)
        for name in ("heads", "heads-pushed", "heads-sent"):
            result = client.infer(name, x, outputs=best)
            assert [result.as_numpy(y)[0] for y in "ab"] == [b"2.000000:1:bee", b"-1.000000:0:red"]


def test_reshape_outputs_and_parameters_hold_by_every_route(server, root):
    assert_is_fixed(server, "fixed")
    assert push(server.url, "pushed", root / "fixed").returncode == 0
    assert_is_fixed(server, "pushed")
    with triton_client(tritonclient.http, server) as client:
        config = json.dumps(client.get_model_config("fixed"))
        files = {"file:1/model.onnx": FIXED_MODEL, "file:1/weights.bin": FIXED_WEIGHTS}
        client.load_model("sent", config=config, files=files)
        assert_is_fixed(server, "sent")
        client.load_model("sent", config="{}")
        assert server.answer("sent", {"x": [[1] * 4]})["outputs"].keys() == {"y", "private"}
        client.load_model("sent", config=config)
        assert_is_fixed(server, "sent")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_batch_is_reshaped_and_an_idle_server_meets_any_queue_timeout(server, protocol):
    answer = PROTOCOLS[protocol](server, "rows", {"x": np.float32([[1], [2]])}, ["y"])
    assert np.array_equal(answer.outputs["y"], [[-1], [-2]])


def test_a_request_of_many_runs_is_not_timed_out_by_its_own(server):
    same = model("(float[1, 3, 4, 4] x) => (float[1, 3, 4, 4] y) { y = Relu(x) }")
    server.upload("one-by-one", same, {"image": {}, "queue_timeout_ms": 0.01})
    photo = base64.b64encode(saved(Image.new("RGB", (4, 4)))).decode()
    response = server.post("/models/one-by-one/predict", json={"images": [photo] * 16})
    assert response.status_code == 200, response.text


def test_a_load_call_with_a_config_finds_a_new_model_too(server, root):
    write_files(root, {"bare/1/model.onnx": scaling(2)})
    with triton_client(tritonclient.http, server) as client:
        client.load_model("bare", config='{"max_batch_size": 3}')
        assert client.get_model_config("bare")["max_batch_size"] == 3
    write_files(root, {"bare/1/model.onnx": scaling(5)})
    assert_error(server.post("/models/bare/load"), 409, "conflict", "version 2", "keep its traffic")


def test_a_model_whose_librarys_settings_cannot_be_followed_still_takes_tensors(server, root):
    pool = model("(float[N, 3, 8, 8] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }")
    processor = b'{"image_processor_type": "DPTImageProcessor", "keep_aspect_ratio": true}'
    files = {"model.onnx": pool.SerializeToString(), "preprocessor_config.json": processor}
    write_files(root / "depth", files)
    assert server.post("/models/depth/load").json()["config"] == {}
    assert "depth gives only tensors" in server.log
    assert server.answer("depth", {"x": np.ones((1, 3, 8, 8))})["outputs"]


def test_a_queue_timeout_refuses_only_what_waits_and_is_not_merely_delayed(server):
    def send(**sla):
        return server.predict("rows", {"x": [[1]] * 8}, mode="throughput", **sla)

    with ThreadPoolExecutor(4) as pool:
        with server.throughput_lane_held():
            first = [pool.submit(send), pool.submit(send)]  # one runs, and one waits
            refused = next(as_completed(first)).result()
            patient = [pool.submit(send, priority=1), pool.submit(send, on_miss="run")]
            eventually(lambda: server.metric("duolane_waiting_requests") == 2)
            assert send().status_code == 504
        statuses = sorted(each.result().status_code for each in first + patient)
    assert_error(refused, 504, "deadline_exceeded", "timeout expired", "queue_timeout_ms")
    assert statuses == [200, 200, 200, 504]
    assert_error(send(timeout=1), 422, "deadline_too_tight")


def test_grpc_gives_the_parameters_and_reshapes_too(server):
    with triton_client(tritonclient.grpc, server) as client:
        config = client.get_model_config("fixed", as_json=True)["config"]
    assert config["parameters"]["metadata"] == {"string_value": NAMES}
    assert config["input"][0]["reshape"] == config["output"][0]["reshape"] == {"shape": ["1", "4"]}


def test_a_load_call_finds_a_new_model_and_then_a_new_version(server, root):
    for number, route in ((1, "/models/new/load"), (2, "/v2/repository/models/new/load")):
        write_files(root, {f"new/{number}/model.onnx": scaling(2)})
        server.post(route).raise_for_status()
        assert server.answer("new", ONES)["version"] == number


@pytest.mark.slow
def test_a_load_call_follows_the_folder_while_requests_are_served(server, root):
    seen, stop = [], threading.Event()

    def ask():
        while not stop.wait(0.01):
            answer = server.answer("live", ONES)
            seen.append((answer["version"], answer["outputs"]["y"][0][0]))

    def load(files, expected):
        write_files(root / "live", files)
        client.load_model("live")
        assert server.answer("live", ONES)["outputs"]["y"][0][0] == expected[1]
        eventually(lambda: asking.done() or seen[-1:] == [expected])
        return [
            each.version
            for each in client.get_model_repository_index().models
            if each.name == "live"
        ]

    with triton_client(tritonclient.grpc, server) as client, ThreadPoolExecutor(1) as pool:
        write_files(root, {"live/1/model.onnx": scaling(2)})
        client.load_model("live")
        asking = pool.submit(ask)
        try:
            created = server.get("/models/live").json()["created"]
            assert load({}, (1, 2)) == ["1"]
            assert load({"2/model.onnx": scaling(3)}, (2, 3)) == ["1", "2"]
            assert server.get("/models/live/versions/1").json()["created"] == created
            changed = {"2/model.onnx": scaling(4), "config.pbtxt": b"max_batch_size: 4"}
            assert load(changed, (2, 4)) == ["1", "2"]
            assert client.get_model_config("live").config.max_batch_size == 4
            for broken, mention in (
                ({"3/model.onnx": b"\x08"}, "cut short"),
                ({"config.pbtxt": b"a {"}, "pbtxt"),
            ):
                with pytest.raises(InferenceServerException, match=mention):
                    load(broken, None)
            for number in "23":
                shutil.rmtree(root / "live" / number)
            server.put("/models/live/aliases/stable", json={"version": 2}).raise_for_status()
            write_files(root / "live", {"config.pbtxt": b"max_batch_size: 4"})
            assert_error(server.post("/models/live/load"), 409, "conflict", "stable")
            server.delete("/models/live/aliases/stable").raise_for_status()
            assert load({}, (1, 2)) == ["1"]
            shutil.rmtree(root / "live")
            assert_error(server.post("/models/live/load"), 404, "not_found", "no longer")
        finally:
            stop.set()
        asking.result()
    assert set(seen) == {(1, 2), (2, 3), (2, 4)}


@pytest.mark.slow
def test_a_load_call_that_mends_a_failed_model_makes_the_server_ready(tmp_path):
    write_files(root := tmp_path / "models", {"a/1/model.onnx": b"\x08"})
    flags = "--opencl-device", "none", "--model-repository", root
    with running(tmp_path / "data", *flags, until="Not ready") as server:
        write_files(root, {"a/1/model.onnx": scaling(2)})
        server.post("/v2/repository/models/a/load").raise_for_status()
        eventually(lambda: server.get("/v2/health/ready").status_code == 200)


@pytest.mark.slow
def test_the_servers_own_timings_make_no_lone_caller_time_out(server):
    statuses = set()
    with ThreadPoolExecutor(1) as pool:
        uploading = pool.submit(server.upload, "being-timed", mlp(512, 512, 512))
        while not uploading.done():
            statuses.add(server.predict("rows", {"x": [[1]]}).status_code)
    assert uploading.result() and statuses == {200}
