"""Models that are divided between the device and ONNX Runtime."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from duolane.backends.base import Device, load_now
from duolane.backends.hybrid import HybridBackend
from duolane.backends.opencl.compiler.families import partition
from duolane.models.errors import BadInput, UnsupportedModel
from tests.backends.contrib import ContribNet
from tests.backends.graphs import Net
from tests.backends.hybrid_check import Built, Hybrid

WIDTH = 256  # a product of this size pays for its crossing


def heavy(net: Net, x: str, **names: str) -> str:
    return net.add("MatMul", x, net.weights(WIDTH, WIDTH), **names)


def unsupported(net: Net, x: str) -> str:
    return net.add("Trilu", x)


def body(*nodes: onnx.NodeProto) -> onnx.GraphProto:
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    return helper.make_graph(nodes, "body", [], [result])


@pytest.fixture(scope="module")
def net() -> Net:
    net = Net()
    x = unsupported(net, net.input(WIDTH, WIDTH))
    skip = heavy(net, x)
    x = net.add("Add", heavy(net, unsupported(net, skip)), skip)
    net.add("Det", net.add("Slice", x, net.constant([0, 0]), net.constant([2, 2])))
    net.add("Relu", x)
    return net


@pytest.fixture(scope="module")
def built(hybrid: Hybrid, net: Net) -> Built:
    return hybrid.check(net.model(), net.feeds)


def test_the_host_runs_before_between_and_after(built: Built) -> None:
    assert built.sides == ["host", "device", "host", "device", "host"]
    assert (built.report.nodes_on_device, built.report.nodes_on_host) == (5, 3)
    assert built.report.host_reasons == ("Trilu (2), Det: there is no kernel for it",)


def test_parallel_branches_share_their_crossings(hybrid: Hybrid) -> None:
    net = Net()
    x = net.input(WIDTH, WIDTH)
    net.add("Sum", *(heavy(net, unsupported(net, heavy(net, x))) for _ in range(3)))
    assert hybrid.check(net.model(), net.feeds).sides == ["device", "host", "device"]


def test_light_work_between_host_nodes_stays_on_the_host(hybrid: Hybrid) -> None:
    net = Net()
    x = unsupported(net, heavy(net, net.input(WIDTH, WIDTH)))
    unsupported(net, net.add("MatMul", net.add("Relu", x), net.weights(WIDTH, 2)))
    built = hybrid.check(net.model(), net.feeds)
    assert built.sides == ["device", "host"]
    assert built.report.host_reasons[1].startswith("Relu, MatMul: too little work")


@pytest.mark.parametrize("condition", [False, True])
def test_branches_read_tensors_from_the_graph_around_them(hybrid: Hybrid, condition: bool) -> None:
    net = Net()
    x, flag = heavy(net, net.input(WIDTH, WIDTH)), net.feed(np.array(condition))
    folded = net.add("Neg", net.weights(WIDTH))
    inner = helper.make_node(
        "If",
        [flag],
        ["inner"],
        then_branch=body(helper.make_node("Add", [x, folded], ["sum"])),
        else_branch=body(helper.make_node("Abs", [x], ["size"])),
    )
    negated = body(helper.make_node("Neg", [x], ["negated"]))
    heavy(net, net.add("If", flag, then_branch=body(inner), else_branch=negated))
    assert hybrid.check(net.model(), net.feeds).sides == ["device", "host", "device"]


def test_a_loop_carries_the_devices_result(hybrid: Hybrid) -> None:
    net = Net()
    x = heavy(net, net.input(WIDTH, WIDTH))
    step = onnx.parser.parse_graph(
        f"""step (int64 i, bool go, float[?, ?] total) => (bool again, float[?, ?] more) {{
            again = Identity(go)
            more = Add(total, {x})
        }}"""
    )
    net.add("Relu", net.add("Loop", net.feed(np.array(3)), net.constant(True), x, body=step))
    assert hybrid.check(net.model(), net.feeds).sides == ["device", "host"]


def test_what_follows_a_data_dependent_shape_runs_on_the_host(hybrid: Hybrid) -> None:
    net = Net()
    x = heavy(net, net.input(WIDTH, WIDTH))
    boxes = net.add("Reshape", x, net.constant([1, -1, 4]))
    scores = net.input(1, 1, WIDTH * WIDTH // 4)
    kept = net.add("NonMaxSuppression", boxes, scores, net.constant([5]), net.scalar(0.5))
    net.add("Gather", boxes, net.add("Gather", kept, net.constant(2), axis=1), axis=1)
    built = hybrid.check(net.model(), net.feeds)
    assert built.sides == ["device", "host"]
    assert "Gather (2): a shape is not known ahead of time" in built.report.host_reasons


def test_an_operator_that_onnx_cannot_type_is_on_the_host_alone(hybrid: Hybrid) -> None:
    net = ContribNet()
    x = net.add("Normalizer", heavy(net, net.input(WIDTH, WIDTH)), domain="ai.onnx.ml", norm="L2")
    heavy(net, net.add("Reshape", x, net.add("Shape", x)))
    assert hybrid.check(net.model(), net.feeds).sides == ["device", "host", "device"]


def test_a_host_part_that_gives_another_shape_fails_the_run(hybrid: Hybrid) -> None:
    net = Net()
    x, flag = heavy(net, net.input(WIDTH, WIDTH)), net.feed(np.array(True))
    chosen = body(helper.make_node("Neg", [x], ["negated"]))
    heavy(net, net.add("If", flag, then_branch=chosen, else_branch=chosen))
    folder = hybrid.check(net.model(), net.feeds).folder
    with closing(load_now(hybrid.backend, folder)) as runner:
        host = runner.runners[1]
        run = host.run
        host.run = lambda inputs: {name: y[:1] for name, y in run(inputs).items()}
        with pytest.raises(BadInput, match="This plan needs"):
            runner.run(net.feeds)


def test_strings_and_sequences_stay_on_the_host(hybrid: Hybrid) -> None:
    net = Net()
    digits = net.feed(np.array([[str(number) for number in range(WIDTH)]], object))
    x = heavy(net, net.add("Cast", digits, to=TensorProto.FLOAT))
    sequence = net.add("SequenceConstruct", x, net.add("Relu", x))
    net.add("SequenceAt", sequence, net.constant(1))
    assert hybrid.check(net.model(), net.feeds).sides == ["host", "device", "host"]


def test_inputs_and_constants_may_be_outputs(hybrid: Hybrid) -> None:
    net = Net()
    x = net.input(WIDTH, WIDTH)
    outputs = (x, net.add("Shape", x), heavy(net, unsupported(net, x)))
    hybrid.check(net.model(*outputs), net.feeds)


def test_host_nodes_pins_by_name(hybrid: Hybrid) -> None:
    net = Net()
    x = heavy(net, net.input(WIDTH, WIDTH), name="first")
    heavy(net, heavy(net, x), output="last")
    built = hybrid.check(net.model(), net.feeds, host_nodes=("first", "last"))
    assert built.sides == ["host", "device", "host"]
    assert built.report.host_reasons == ("MatMul (2): pinned by host_nodes",)
    with pytest.raises(UnsupportedModel, match="'fisrt', but the model has no such node"):
        hybrid.check(net.model(), net.feeds, host_nodes=("fisrt",))


def test_a_model_with_only_light_work_for_the_device_is_refused(hybrid: Hybrid) -> None:
    net = Net()
    net.add("Relu", unsupported(net, net.input(3, 3)))
    with pytest.raises(UnsupportedModel, match="Trilu: there is no kernel"):
        hybrid.check(net.model(), net.feeds)


def test_a_quantized_model_is_not_cut_at_every_layer(hybrid: Hybrid) -> None:
    net = Net()
    x, scale = net.input(WIDTH, WIDTH), net.scalar(0.1)
    for _ in range(2):
        x = heavy(net, net.add("DequantizeLinear", net.add("QuantizeLinear", x, scale), scale))
    assert len(partition(net.graph(), hybrid.backend.engine.target).parts) == 1


def test_only_integers_cross_where_a_quantized_model_is_cut(hybrid: Hybrid) -> None:
    net = Net()
    scale = net.scalar(0.1)
    bytes_ = net.add("QuantizeLinear", heavy(net, net.input(WIDTH, WIDTH)), scale)
    x = net.add("DequantizeLinear", bytes_, scale)
    net.add("Add", heavy(net, unsupported(net, x)), x)
    first, host, last = partition(net.graph(), hybrid.backend.engine.target).parts
    assert first.graph.outputs == host.graph.inputs == (bytes_,)
    assert bytes_ in last.graph.inputs


def test_another_shape_is_bad_input(hybrid: Hybrid, built: Built) -> None:
    with closing(load_now(hybrid.backend, built.folder)) as runner, pytest.raises(BadInput):
        runner.run({"input0": np.zeros((3, WIDTH), np.float32)})


@pytest.mark.parametrize("name", ["parts.json", "2.onnx", "3/weights.bin"])
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_folder_is_refused(
    hybrid: Hybrid, built: Built, tmp_path: Path, name: str, damage: str
) -> None:
    folder = shutil.copytree(built.folder, tmp_path / "copy")
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage == "cut short":
        (folder / name).write_bytes(content[:-9])
    with pytest.raises(UnsupportedModel, match="damaged"):
        load_now(hybrid.backend, folder)


LOAD = """
import sys
from pathlib import Path
from duolane.backends.base import load_now
from duolane.backends.catalog import OPENCL, Catalog

whole, divided, cache = map(Path, sys.argv[2:])
catalog = Catalog(2, cache)
backend = catalog.open(catalog.survey(OPENCL, sys.argv[1]).chosen[0])
load_now(backend, whole)
assert "onnxruntime" not in sys.modules
load_now(backend, divided)
compiler = ("opencl.compiler", "graph.ir", "graph.passes")
assert not [name for name in sys.modules if name == "onnx" or name.endswith(compiler)]
"""


def test_loading_imports_no_compiler_and_onnx_runtime_only_if_needed(
    device: Device, net: Net, tmp_path: Path
) -> None:
    # Not the fixture, which may pose as a device that the other process does not have.
    native = Hybrid(HybridBackend(device, threads=2, cache_dir=tmp_path), tmp_path)
    plain = Net()
    plain.add("Relu", plain.input(3))
    folders = [native.check(each.model(), each.feeds).folder for each in (plain, net)]
    subprocess.run([sys.executable, "-c", LOAD, device.driver, *folders, tmp_path], check=True)
