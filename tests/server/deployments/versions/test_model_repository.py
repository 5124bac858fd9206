from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from tests.live import assert_error, running
from tests.onnx_models import scale
from tests.uploads import write_files

ONES = {"x": [[1, 1, 1]]}


def factor(server, name):
    return server.answer(name, ONES)["outputs"]["y"][0][0]


def onnx(factor):
    return scale(factor).SerializeToString()


def versions(server):
    return {each["name"]: each["versions"] for each in server.get("/models").json()["models"]}


def flags(repository):
    return "--opencl-device", "none", "--model-repository", repository


@pytest.mark.slow
def test_a_repository_is_warm_when_ready_and_is_followed_over_restarts(tmp_path):
    data, repository = tmp_path / "data", tmp_path / "models"
    files = {"a/3/model.onnx": onnx(3), "a/7/model.onnx": onnx(7), "b.onnx": onnx(3)}
    write_files(repository, files | {"a/config.pbtxt": b"max_batch_size: 4", "c.onnx": onnx(3)})
    with running(data, *flags(repository)) as server:
        assert server.get("/v2/health/ready").status_code == 200
        assert versions(server) == {"a": [3, 7], "b": [1], "c": [1]}
        assert [factor(server, name) for name in ("a", "a/versions/3", "b")] == [7, 3, 3]
        assert_error(server.delete("/models/b"), 409, "conflict", "--model-repository")
        uploaded = server.upload("a", scale(3))
        assert (uploaded["version"], uploaded["config"]) == (8, {"max_batch": 4})
        server.put("/models/a/aliases/stable", json={"version": 7}).raise_for_status()

    (repository / "c.onnx").unlink()
    write_files(repository, {"b.onnx": onnx(7)})
    with running(data, *flags(repository), "--read-only", "--max-queue", "1") as server:
        assert versions(server) == {"a": [3, 7, 8], "b": [1]}
        assert [factor(server, name) for name in ("a", "a/versions/stable", "b")] == [3, 7, 7]
        assert_error(server.send_model("a", scale(9)), 403, "forbidden", "--read-only")
        with ThreadPoolExecutor(4) as pool, server.throughput_lane_held():
            sent = [pool.submit(server.predict, "b", ONES, mode="throughput") for _ in range(4)]
            assert_error(next(as_completed(sent)).result(), 429, "overloaded")
            assert server.get("/v2/health/ready").status_code == 200


@pytest.mark.slow
def test_a_model_that_fails_keeps_the_server_unready_while_the_others_serve(tmp_path):
    data, repository = tmp_path / "data", tmp_path / "models"
    files = {"good.onnx": onnx(2), "cut.onnx": onnx(2)[:40], "typo.onnx": onnx(2)}
    write_files(repository, files | {"typo.json": b'{"max_bach": 1}'})
    with running(data, *flags(repository), until="Not ready") as server:
        assert "cut version 1, typo version 1" in server.log
        assert server.get("/v2/health/ready").status_code != 200 and factor(server, "good") == 2
        assert server.get("/models/cut").json()["state"] == "failed"
        assert "max_bach" in server.get("/models/typo").json()["reason"]
    with running(data, *flags(repository), "--ready-despite-failures") as server:
        assert server.get("/v2/health/ready").status_code == 200
