"""Starting, stopping and restarting a real server."""

import json
import re
import shlex
import subprocess

import psutil
import pytest

from tests.live import DUOLANE, NO_OPENCL, assert_error, eventually, running
from tests.onnx_models import assert_matches, mlp, normal, scale

ONES = {"x": [[1, 1, 1]]}


def refusal_to_start(*flags):
    command = [DUOLANE, "serve", "--grpc-port", "0", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    return ended.stderr


@pytest.mark.slow
def test_everything_is_there_after_a_restart_even_with_a_damaged_cache(tmp_path):
    data, network, inputs = tmp_path / "data", mlp(8, 16, 4), {"x": normal(2, 8)}

    def check(server):
        answer = server.answer("net", inputs, mode="latency")
        assert answer["served"]["backend"] == "opencl"
        assert_matches(answer["outputs"], network, inputs)
        assert server.get("/models/k").json()["versions"] == [1]

    with running(data) as server:
        server.upload("net", network, {"backends": {"latency": "opencl"}})
        server.upload("k", scale(2), NO_OPENCL)
        server.upload("k", scale(3))
        server.delete("/models/k/versions/2")
        assert "Another server" in refusal_to_start("--port", "0", "--data-dir", data)
        assert "--port" in refusal_to_start("--port", str(server.port), "--data-dir", tmp_path)
    assert server.process.returncode == 0
    built = {path: path.stat().st_mtime_ns for path in data.glob("cache/models/*/*/result.json")}

    with running(data) as server:
        check(server)
        assert built and built == {path: path.stat().st_mtime_ns for path in built}
        workers = server.workers()
        server.process.kill()
    eventually(
        lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers)
    )

    for path in data.glob("cache/models/**/*"):
        if path.is_file() and path.name != "result.json":
            path.write_bytes(path.read_bytes()[:40])
    with running(data) as server:
        check(server)
        assert server.upload("k", scale(3))["version"] == 3


def test_without_opencl_both_lanes_serve(tmp_path):
    with running(tmp_path / "data", env={"DUOLANE_OPENCL_DEVICE": "none"}) as server:
        lane = server.upload("k", scale(2))["lanes"]["latency"]
        assert lane["backend"] == "onnxruntime" and "switched off" in lane["reason"]
        for mode in ("latency", "throughput"):
            assert server.answer("k", ONES, mode=mode)["outputs"] == {"y": [[2, 2, 2]]}


def test_a_build_that_passes_its_limit_is_stopped(tmp_path):
    with running(tmp_path / "data", "--build-memory-mib", "20") as server:
        assert_error(server.send_model("k", scale(2)), 400, "bad_model", "--build-memory-mib")


def test_bad_settings_stop_the_start_with_their_cause(tmp_path):
    assert "--max-queue" in refusal_to_start("--max-queue", "0")
    flags = ("--port", "0", "--data-dir", tmp_path / "data")
    assert "'abacus'" in refusal_to_start(*flags, "--opencl-device", "abacus")
    (tmp_path / "data/store/format.json").write_text('{"format": 99}')
    assert "format 99" in refusal_to_start(*flags)


def paste(line):
    command = [*shlex.split(line), "--silent", "--noproxy", "*"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("has_hub", [True, False])
@pytest.mark.slow
def test_the_demos_curl_lines_work_as_pasted(tmp_path, has_hub):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    with running(tmp_path / "data", "--demo", env={} if has_hub else offline) as server:
        is_untrained = "could not be downloaded" in server.log
        if has_hub and is_untrained:
            pytest.skip("huggingface.co cannot be reached")
        assert is_untrained != has_hub
        tight, loose, impossible = re.findall(r"^curl .*", server.log, re.MULTILINE)
        # A busy machine may refuse the tight one for a while.
        first = eventually(lambda: "served" in (answer := paste(tight)) and answer)
        second = eventually(lambda: "served" in (answer := paste(loose)) and answer)
        assert (first["served"]["mode"], first["served"]["backend"]) == ("latency", "opencl")
        batcher = server.get(f"/models/{second['model']}").json()["lanes"]["throughput"]["backend"]
        assert (second["served"]["mode"], second["served"]["backend"]) == ("throughput", batcher)
        for answer in (first, second):
            assert ("cat" if has_hub else "untrained") in answer["results"][0]["classes"][0][
                "label"
            ]
        assert paste(impossible)["code"] == "deadline_too_tight"
