import os
import re
import subprocess
import sys

import onnx
import pytest

from duolane.models.errors import BadInput, BadModel
from duolane.server.cli import inspect as command
from tests.backends.graphs import Net
from tests.live import DUOLANE

HOSTILE = "[red]x[/bold]\x1b[2J:smile:"
WITH_A_WRONG_KERNEL = """
from duolane.backends.graph.formulas import FORMULAS
from duolane.server.cli.main import main

FORMULAS["Relu"] = "{a}"
main()
"""


def inspect(*arguments, program=(DUOLANE,)):
    environment = os.environ | {"COLUMNS": "200"}
    return subprocess.run(
        [*program, "inspect", *arguments], capture_output=True, text=True, env=environment
    )


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    net = Net()
    x = net.add("Conv", net.input(1, 3, 8, 8), net.weights(16, 3, 1, 1))
    net.add("Neg", net.add("Relu", x, output=HOSTILE))
    net.add("Tanh", HOSTILE)
    model = net.model()
    model.graph.node[-1].name = "squash"
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "side"
    onnx.save(model, path := tmp_path_factory.mktemp("inspect") / "model.onnx")
    return path


def test_it_shows_stages_times_and_agreement(file):
    flags = "--shape 1x3x200x200 --activation-mib 4 --host-node squash --profile --verify"
    done = inspect(file, *flags.split())
    assert done.returncode == 0, done.stderr
    assert re.search(r"tiles of 1x3x\d+x\d+", done.stdout)
    assert re.search(r"Neg +map +0\.\d\d +\d+\.\d{3} +\d+\.\d", done.stdout)
    assert re.search(r"Tanh: pinned by host_nodes +squash", done.stdout)
    assert "Every layer and output agrees" in done.stdout


def test_a_wrong_layer_is_named_as_plain_text_and_fails_the_command(file):
    done = inspect(file, "--verify", program=(sys.executable, "-c", WITH_A_WRONG_KERNEL))
    assert done.returncode == 1
    assert r"first layer that differs is [red]x[/bold]\x1b[2J:smile: (Conv+Relu)" in done.stdout
    assert "\x1b" not in done.stdout


def test_a_model_that_the_device_cannot_run_gets_the_reason(tmp_path):
    net = Net()
    net.add("NonZero", net.input(4))
    onnx.save(net.model(), tmp_path / "model.onnx")
    assert re.search("whole model.*NonZero", inspect(tmp_path / "model.onnx").stdout)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("1x3xlarge", "not like 1x128"),
        ("image=1x3x8x8", "no input 'image'"),
        ("1x4x8x8", "has the shape [1, 3, -1, -1]"),
    ],
)
def test_a_bad_shape_is_explained(file, shape, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        command.inspect(file, shape=[shape])


def test_a_file_that_is_no_model_is_explained(tmp_path):
    (path := tmp_path / "page.onnx").write_text("<html>")
    with pytest.raises(BadModel, match="looks like a web page"):
        command.inspect(path)


def test_a_model_with_external_data_is_verified(file, tmp_path):
    options = {"save_as_external_data": True, "location": "model.onnx.data", "size_threshold": 0}
    onnx.save(onnx.load(file), tmp_path / "model.onnx", **options)
    assert (tmp_path / "model.onnx.data").exists()
    done = inspect(tmp_path / "model.onnx", "--shape", "1x3x8x8", "--verify")
    assert (done.returncode, "Conv" in done.stdout) == (0, True), done.stderr
