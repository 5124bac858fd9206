"""Built folders, and the promises that `load` makes to a serving process."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from duolane.backends.base import load_now
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.models.errors import BadInput, UnsupportedModel
from tests.backends.engine import Engine, assert_agree, reference
from tests.backends.graphs import Net


@pytest.fixture(scope="module")
def net() -> Net:
    net = Net()
    net.add("Relu", net.add("MatMul", net.input(3, 40), net.weights(40, 20)), output="y")
    return net


@pytest.fixture(scope="module")
def built(engine: Engine, net: Net) -> Path:
    return engine.build(net)


SERVE = """
import sys
from pathlib import Path
import numpy as np
from duolane.backends.base import load_now
from duolane.backends.opencl import devices
from duolane.backends.opencl.backend import OpenCLBackend

folder, cache = map(Path, sys.argv[1:])
devices.configure(2, cache)
device = next(device for device in devices.list_devices() if device.kind == "cpu")
runner = load_now(OpenCLBackend(device, threads=2, cache_dir=cache), folder)
libraries = set(cache.rglob("*.so"))
np.save(folder / "y.npy", runner.run({"input0": np.load(folder / "x.npy")})["y"])
assert set(cache.rglob("*.so")) == libraries, "the first launch compiled something"
compiler = ("opencl.compiler", "graph.ir", "graph.passes")
assert not [name for name in sys.modules if name == "onnx" or name.endswith(compiler)]
"""


def test_a_moved_folder_serves_in_a_process_with_no_cache_and_no_compiler(
    built: Path, net: Net, tmp_path: Path
) -> None:
    folder = shutil.copytree(built, tmp_path / "moved")
    np.save(folder / "x.npy", net.feeds["input0"])
    command = [sys.executable, "-c", SERVE, folder, tmp_path / "cache"]
    subprocess.run(command, check=True, env={**os.environ, "PATH": ""})
    assert_agree({"y": np.load(folder / "y.npy")}, reference(net))


@pytest.mark.parametrize("name", ["seal.json", "plan.json", "program.bin", "weights.bin"])
@pytest.mark.parametrize("damage", ["missing", "cut short", "altered"])
def test_a_damaged_folder_is_refused(
    engine: Engine, built: Path, tmp_path: Path, name: str, damage: str
) -> None:
    path = shutil.copytree(built, tmp_path / "copy") / name
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.unlink()
    if damage != "missing":
        path.write_bytes(content if damage == "altered" else content[: len(content) // 2])
    with pytest.raises(UnsupportedModel, match="damaged"):
        load_now(engine.backend, path.parent)


def test_a_folder_from_another_compiler_is_refused(
    engine: Engine, built: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(engine.backend, "fingerprint", "another")
    with pytest.raises(UnsupportedModel, match="another device, driver or compiler"):
        load_now(engine.backend, built)


@pytest.mark.parametrize("name", ["graph/passes/affine.py", "opencl/kernels/prelude.cl"])
def test_the_fingerprint_changes_with_the_compilers_source(
    engine: Engine, monkeypatch: pytest.MonkeyPatch, name: str
) -> None:
    before, read = OpenCLBackend.fingerprint.func(engine.backend), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(name))
    assert OpenCLBackend.fingerprint.func(engine.backend) != before


def test_outputs_belong_to_the_caller(engine: Engine, built: Path, net: Net) -> None:
    with closing(load_now(engine.backend, built)) as runner:
        first = runner.run(net.feeds)
        runner.run({"input0": np.zeros((3, 40), np.float32)})
    assert_agree(first, reference(net))


def test_another_shape_is_bad_input(engine: Engine, built: Path) -> None:
    with closing(load_now(engine.backend, built)) as runner, pytest.raises(BadInput, match="3, 40"):
        runner.run({"input0": np.zeros((4, 40), np.float32)})


def test_building_needs_no_linker_on_the_machine(
    engine: Engine, monkeypatch: pytest.MonkeyPatch
) -> None:
    if "PoCL 3.0" not in engine.backend.driver.identity:
        pytest.skip("Only the PoCL from pip comes without a linker.")
    monkeypatch.setenv("PATH", "")
    net = Net()
    net.add("Conv", net.input(1, 3, 5, 300), net.weights(2, 3, 3, 3), pads=[1] * 4)  # calls memset
    engine.check(net)


def test_a_failed_kernel_build_gives_the_compilers_reason(engine: Engine) -> None:
    with pytest.raises(UnsupportedModel, match="no_such_name"):
        engine.backend.driver.compile("__kernel void k() { no_such_name; }")
