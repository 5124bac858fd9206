"""`duolane fpga check`, on Intel's emulator. `make test-fpga` runs these."""

import shlex
import subprocess

import onnx
import pytest

from tests.backends.overlay.qdq import small_cnn
from tests.live import DUOLANE

SIZE = ("--array", "8x4", "--memory-kib", "64")


@pytest.fixture(autouse=True)
def emulator(pytestconfig):
    if pytestconfig.getoption("--opencl-driver") != "FPGA":
        pytest.skip("needs Intel's channels")


def duolane(*arguments):
    return subprocess.run([DUOLANE, *arguments], check=True, capture_output=True, text=True).stdout


def test_a_model_is_exact_on_a_ring(tmp_path):
    onnx.save(small_cnn(width=19).model(), path := tmp_path / "model.onnx")
    report = duolane("fpga", "check", path, "--engines", "4", *SIZE)
    assert "5 + 5 + 5 + 4" in report
    assert "Against the reference: 0 of" in report
    assert "Against one engine: 0 of" in report


def test_an_exported_ring_passes_the_check_that_export_suggests(tmp_path):
    said = duolane("fpga", "export", tmp_path, "--engines", "2", "--build-on", "FPGA", *SIZE)
    report = duolane(*shlex.split(said.partition("To check: duolane ")[2]))
    assert "Against the reference: 0 of 350 bytes differ" in report
    assert "one engine" not in report
