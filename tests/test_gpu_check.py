"""`make gpu-check`, rehearsed on the CPU."""

import os
import site
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.gpu_check import __main__ as entry
from benchmarks.gpu_check import speed
from benchmarks.gpu_check.networks import sample
from benchmarks.gpu_check.onnx_layers import as_onnx
from benchmarks.gpu_check.report import markdown, read
from benchmarks.gpu_check.steps import TITLES, Lacking, Setup
from tests.onnx_models import reference

pytestmark = pytest.mark.slow


def test_from_a_bare_checkout_it_rehearses_every_step_and_says_so(tmp_path):
    (packages := tmp_path / "packages").mkdir()
    for path in Path(site.getsitepackages()[0]).iterdir():
        if "duolane" not in path.name:
            (packages / path.name).symlink_to(path)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    flags = ("--rehearse", "--minutes", "60", "--report", report := tmp_path / "report.md")
    done = subprocess.run(
        [tmp_path / "bare/bin/python", "-m", "benchmarks.gpu_check", *flags],
        cwd=entry.ROOT,
        # Most of a rehearsal is compiling, and this halves that.
        env=os.environ | {"PYTHONPATH": str(packages), "POCL_EXTRA_BUILD_FLAGS": "-cl-opt-disable"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    text = report.read_text()
    assert "**No GPU was used.**" in text
    rows = {row.split(" | ")[0].strip("| "): row for row in text.splitlines()}
    assert all("PyTorch" in row for row in rows.values() if "Left out" in row)
    for title in TITLES.values():
        for batch in (1, 32):
            assert rows[f"{title}, batch {batch}, error"].endswith("| met |")
            assert "Our kernels" in rows[f"{title}, batch {batch}, ms"]
    for name in ("Kernels", "A token id out of range", "FP16, error", "The server's lanes"):
        assert rows[name].endswith("| met |")
    assert rows["Language model, llama in bfloat16"].endswith("| met |")
    assert "images per joule" in text
    assert rows["The same beside requests of 32 images"].endswith("on time | not judged |")


@pytest.mark.parametrize(("name", "millions"), [("googlenet", 7.0), ("resnet50", 25.5)])
def test_the_full_networks_have_their_known_sizes_and_run(name, millions):
    network = as_onnx(name, is_small=False)
    assert round(sum(len(t.raw_data) for t in network.graph.initializer) / 4e6, 1) == millions
    output = reference(network, sample(name, 2, is_small=False))["output"]
    assert output.shape == (2, 1000)
    assert abs(output).max() < 1000  # well within FP16's range
    assert abs(output[0] - output[1]).max() > 0.1 * abs(output).max()  # so mixed-up rows would show


def test_on_a_gpu_a_miss_and_a_failure_count_and_a_lack_does_not(tmp_path):
    setup = Setup(tmp_path, gpu="Card")
    for error in (RuntimeError("a | b"), ModuleNotFoundError(name="msgspec"), Lacking("No torch.")):
        with setup.attempt("Step", "Right"):
            raise error
    setup.race("Speed", "2 ms", "Under 1 ms", False)
    text = markdown(read(tmp_path), setup.gpu, 1)
    assert "0 met, 3 MISSED, 1 not judged" in text
    assert "| Step | Failed: RuntimeError: a \\| b | Right | MISSED |" in text


@pytest.mark.parametrize(("build_s", "tuning_s"), [(5, [0, 15]), (11, [0])])
def test_on_a_gpu_a_plan_is_built_before_any_time_goes_to_tuning(
    tmp_path, monkeypatch, build_s, tuning_s
):
    asked, setup = [], Setup(tmp_path, gpu="Card", seconds=30)
    monkeypatch.setattr(speed, "_compile", lambda setup, name, rows, tune_s: asked.append(tune_s))
    monkeypatch.setattr(speed, "time", SimpleNamespace(monotonic=lambda: build_s * len(asked)))
    with setup.attempt("Step"):
        speed.build(setup, "googlenet", 1)
    assert asked == tuning_s
    assert ("timed untuned" in markdown(read(tmp_path), setup.gpu, 1)) == (len(asked) == 1)


def test_a_step_that_overruns_is_stopped_and_the_next_still_run(tmp_path):
    flags = ("--rehearse", "--minutes", "0", "--report", report := tmp_path / "report.md")
    command = [sys.executable, "-m", "benchmarks.gpu_check", *flags]
    assert subprocess.run(command, cwd=entry.ROOT, capture_output=True).returncode == 1
    assert report.read_text().count("See --minutes.") == len(entry.STEPS)
