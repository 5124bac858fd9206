"""The server without the packages that Android lacks, and without the extras."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.live import DUOLANE, assert_error, free_port, running
from tests.onnx_models import attention, model, scale
from tests.uploads import zipped

PHOTO = Path(__file__).parents[2] / "models" / "zoo" / "cat.jpg"
MODULES = {"huggingface-hub": "huggingface_hub"}
EXTRAS = ("grpc", "opentelemetry.sdk", "opentelemetry.exporter", "obstore", "matplotlib")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Variables under which no process of the server can import them."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    absent = [
        MODULES.get(wanted.name, wanted.name)
        for wanted in map(Requirement, project["dependencies"])
        if wanted.marker and not wanted.marker.evaluate({"sys_platform": "android"})
    ]
    assert {"uvloop", "pyopencl", "tokenizers"} < set(absent)
    folder = tmp_path_factory.mktemp("bare")
    code = f"import sys; sys.modules.update(dict.fromkeys({[*absent, *EXTRAS]}))"
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


def duolane(bare, *arguments):
    command = [DUOLANE, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | bare, capture_output=True, text=True, timeout=99
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def test_it_serves_tensors_and_photos_on_both_lanes_and_says_what_it_lacks(bare, tmp_path):
    otel = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    with running(tmp_path / "data", env=bare | otel) as server:
        server.upload("double", scale(2))
        for mode in ("latency", "throughput"):
            answer = server.answer("double", {"x": [[1, 2, 3]]}, mode=mode)
            assert answer["outputs"] == {"y": [[2, 4, 6]]}
            assert answer["served"]["backend"] == "onnxruntime"
        hue = "(float[N, 3, 8, 8] x) => (float[N, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }"
        server.upload("hue", model(hue), {"image": "imagenet", "labels": ["red", "green", "blue"]})
        assert (
            server.answer("hue", PHOTO.read_bytes())["results"][0]["classes"][0]["label"] == "red"
        )
        files = {"model.onnx": attention().SerializeToString(), "tokenizer.json": b"{}"}
        assert_error(server.send_model("text", zipped(files)), 400, "bad_model", "tokenizers")
        for lacking in ("uvloop", "pyopencl", "`tracing` extra"):
            assert lacking in server.log
        assert "huggingface-hub" in duolane(bare, "push", "m", "hf:a/b", "--url", server.url)


@pytest.mark.slow
def test_devices_names_what_is_missing(bare):
    assert "pyopencl" in duolane(bare, "devices")


@pytest.mark.slow
def test_a_flag_that_needs_a_missing_package_is_refused(bare, tmp_path):
    serve = ("serve", "--port", 0, "--data-dir", tmp_path, "--grpc-port", 0)
    endpoint = f"http://127.0.0.1:{free_port()}"
    assert "`tracing` extra" in duolane(bare, *serve, "--otlp-endpoint", endpoint)


@pytest.mark.slow
def test_the_demo_falls_back_on_its_built_in_model(bare, tmp_path):
    with running(tmp_path / "data", "--demo", env=bare) as server:
        assert server.answer("untrained-resnet10", PHOTO.read_bytes())["results"]
