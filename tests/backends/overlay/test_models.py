"""QDQ models through the shared front end and the hybrid runner, against ONNX Runtime."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import msgspec
import numpy as np
import onnx
import onnxruntime
import pyopencl as cl
import pytest
from onnx import TensorProto

from duolane.backends.base import BuildRequest, load_now
from duolane.backends.catalog import OVERLAY, Catalog, OverlaySetup
from duolane.backends.overlay import source
from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import Unit
from duolane.backends.overlay.program import Executable
from duolane.models.errors import BadInput, SetupError, UnsupportedModel
from tests.backends.graphs import Net
from tests.backends.overlay.qdq import QuantizedNet, small_cnn

DESIGN = Design(8, 4, memory_kib=256)
STEP = 0.03


@pytest.fixture(scope="module")
def open_overlay(device, scratch):
    def open_(cache_dir=scratch / "cache", **setup):
        catalog = Catalog(2, cache_dir, OverlaySetup(**{"design": DESIGN} | setup))
        return catalog.compiler(replace(device, backend=OVERLAY))

    return open_


@pytest.fixture(scope="module")
def overlay(open_overlay):
    return open_overlay()


def build(backend, net, parent, *outputs, **settings):
    folder = Path(mkdtemp(dir=parent))
    onnx.save(net.model(*outputs), path := folder.with_suffix(".onnx"))
    return backend.build(BuildRequest(path, net.shapes, **settings), folder), folder


def check(backend, net, parent, *outputs, steps=1, **settings):
    """Against each node as ONNX defines it, in floats. Few results may be off, by `steps`."""
    report, folder = build(backend, net, parent, *outputs, **settings)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(folder.with_suffix(".onnx"), options)
    with closing(load_now(backend, folder)) as runner:
        got = runner.run(net.feeds)
    for port, expected in zip(session.get_outputs(), session.run(None, net.feeds), strict=True):
        assert (got[port.name].dtype, got[port.name].shape) == (expected.dtype, expected.shape)
        step = STEP if expected.dtype.kind == "f" else 1
        errors = np.abs(got[port.name].astype(float) - expected) / step
        assert errors.max() < steps + 0.01
        assert (errors > 0.5).mean() < 0.05
    return report


def after_a_convolution(net):
    return net.rounded(net.conv(net.image(2, 5, 9, 8), 6, 5, 1, 1))


def pool(op, **attributes):
    return lambda net, x: net.add(op, x, **attributes)


LAYERS = {
    "strides and pads": lambda n, x: n.conv(x, 7, 6, 3, 2, strides=[2, 1], pads=[2, 0, 1, 1]),
    "same": lambda n, x: n.conv(x, 7, 6, 4, 4, strides=[2, 2], auto_pad="SAME_LOWER"),
    "dilated": lambda n, x: n.conv(x, 3, 6, 3, 3, dilations=[2, 3], pads=[2] * 4),
    "grouped": lambda n, x: n.conv(x, 4, 3, 3, 3, group=2),
    "depthwise": lambda n, x: n.conv(x, 6, 1, 3, 3, group=6, pads=[1] * 4),
    "relu": lambda n, x: n.add("Relu", n.conv(x, 4, 6, 3, 3)),
    "clip": lambda n, x: n.add("Clip", n.conv(x, 4, 6, 3, 3), n.scalar(-0.5), n.scalar(1)),
    "relu alone": pool("Relu"),
    "dropout": pool("Dropout"),
    "max": pool("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    "mean": pool("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "mean inside": pool("AveragePool", kernel_shape=[3, 5], pads=[0, 2, 0, 2]),
    "global mean": pool("GlobalAveragePool"),
    "add": lambda n, x: n.add("Add", x, n.rounded(n.input(2, 6, 9, 8), 0.0213, 100)),
    "sum and relu": lambda n, x: n.add("Relu", n.add("Sum", x, n.image(2, 6, 9, 8))),
    "concat": lambda n, x: n.add("Concat", x, n.rounded(n.input(2, 3, 9, 8), 0.02, 7), x, axis=-3),
}


@pytest.mark.parametrize("kind", [np.uint8, np.int8])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_runs_on_the_overlay_as_onnx_defines_it(overlay, tmp_path, layer, kind):
    net = QuantizedNet(kind)
    net.rounded(LAYERS[layer](net, after_a_convolution(net)), 0.0271, 111)
    assert check(overlay, net, tmp_path).host_reasons == ()


def test_one_dimension_is_a_height_of_one(overlay, tmp_path):
    net = QuantizedNet()
    x = net.rounded(net.conv(net.image(1, 4, 30), 6, 4, 5, pads=[2, 1]))
    net.rounded(net.add("MaxPool", x, kernel_shape=[3]))
    assert check(overlay, net, tmp_path).host_reasons == ()


@pytest.mark.parametrize("kind", [np.uint8, np.int8])
def test_inputs_and_outputs_may_be_integers(overlay, tmp_path, kind):
    net = QuantizedNet(kind)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 3, 6, 6), np.uint8).view(kind)
    x = net.dequantized(net.feed(pixels))
    y = net.quantized(net.conv(x, 4, 3, 3, 3))
    assert check(overlay, net, tmp_path, y, net.dequantized(y), x).host_reasons == ()


ON_HOST = {
    "no unit for it": lambda n, x: n.add("LRN", x, size=3),
    "not quantized": lambda n, x: n.add("Conv", x, n.weights(6, 6, 1, 1)),
    "result is not quantized": lambda n, x: n.add("Add", n.conv(x, 6, 6, 1, 1), x),
    "do not fit signed bytes": lambda n, x: n.conv(x, 6, 6, 1, 1, weight_zero=20),
    "not in float32": lambda n, x: n.add(
        "Cast", n.add("Relu", n.add("Cast", x, to=TensorProto.FLOAT16)), to=TensorProto.FLOAT
    ),
    "over 4096 pixels": lambda n, x: n.conv(x, 6, 6, 1, 1, strides=[1, 5000]),
    "does not broadcast": lambda n, x: n.add("Add", x, n.image(2, 6, 1, 1)),
    "clamps only to a constant": lambda n, x: n.add("Max", x, n.image(2, 6, 9, 8)),
    "only along the channels": lambda n, x: n.add("Concat", x, x, axis=2),
}


@pytest.mark.parametrize("reason", ON_HOST)
def test_other_layers_run_on_the_host_and_the_report_says_why(overlay, tmp_path, reason):
    net = QuantizedNet()
    net.rounded(ON_HOST[reason](net, after_a_convolution(net)))
    assert reason in " ".join(check(overlay, net, tmp_path).host_reasons)


def test_a_connection_may_skip_a_layer_on_the_host(overlay, tmp_path):
    net, same = QuantizedNet(), {"pads": [1] * 4}
    x = net.rounded(net.conv(net.image(1, 32, 16, 16), 32, 32, 3, 3, **same))
    y = net.rounded(net.conv(net.rounded(net.add("Tanh", x)), 32, 32, 3, 3, **same))
    net.rounded(net.add("Add", x, y))
    report = check(overlay, net, tmp_path, steps=3)
    assert report.kernels == 3 + 5
    assert not any("Conv" in reason or "Add" in reason for reason in report.host_reasons)


def test_a_detectors_float_tail_takes_no_convolution_to_the_host(overlay, tmp_path):
    net = QuantizedNet()
    x = after_a_convolution(net)
    boxes, scores = (net.rounded(net.conv(x, 4, 6, 1, 1)) for _ in range(2))
    net.add("Transpose", net.add("Add", net.add("Transpose", boxes), net.scalar(1)))
    net.add("Transpose", scores)
    assert "Conv" not in " ".join(check(overlay, net, tmp_path).host_reasons)


def test_a_pinned_node_stays_on_the_host(overlay, tmp_path):
    net = QuantizedNet()
    net.rounded(name := net.conv(after_a_convolution(net), 4, 6, 3, 3))
    report = check(overlay, net, tmp_path, host_nodes=(name,))
    assert "Conv: pinned by host_nodes" in report.host_reasons


@pytest.mark.parametrize("images", [1, 3])
def test_the_rate_schedule_uses_the_stem_only_for_several_images(open_overlay, tmp_path, images):
    check(open_overlay(schedule="rate"), small_cnn(images), tmp_path)
    (file,) = tmp_path.rglob("program.bin")
    stream = msgspec.msgpack.decode(file.read_bytes()[32:], type=Executable).program.stream
    assert any(each.unit == Unit.STEM for each in stream) == (images > 1)


@pytest.mark.parametrize("joined", [False, True])
def test_a_long_thin_window_fits_if_its_pixels_can_share_the_rows(overlay, tmp_path, joined):
    net = QuantizedNet()
    x = net.rounded(net.conv(net.image(1, 1, 2200), 1, 1, 1))
    net.rounded(net.conv(x, 2, 1, 2100))
    if joined:  # so that its pixels lie apart
        net.rounded(net.add("Concat", x, x, axis=1))
    reasons = " ".join(check(overlay, net, tmp_path).host_reasons)
    assert ("more than 2048 passes" in reasons) == joined


def test_a_float_model_is_told_how_to_quantize(overlay, tmp_path):
    net = Net()
    net.add("Conv", net.input(1, 3, 8, 8), net.weights(4, 3, 3, 3))
    with pytest.raises(UnsupportedModel, match=r"duolane quantize.*/models/\{name\}/quantize"):
        build(overlay, net, tmp_path)


def test_a_model_whose_convolutions_all_need_the_host_is_refused(overlay, tmp_path):
    net = QuantizedNet()
    net.rounded(net.conv(net.image(1, 2000, 3, 3), 1, 2000, 3, 3))
    with pytest.raises(UnsupportedModel, match="more than 2048 passes"):
        build(overlay, net, tmp_path)


def test_an_output_that_is_just_an_input_is_refused(overlay, tmp_path):
    y = after_a_convolution(net := QuantizedNet())
    with pytest.raises(UnsupportedModel, match="computes the output 'input0'"):
        build(overlay, net, tmp_path, y, "input0")


def test_an_input_of_another_shape_is_refused(overlay, tmp_path):
    after_a_convolution(net := QuantizedNet())
    runner = load_now(overlay, build(overlay, net, tmp_path)[1])
    with closing(runner), pytest.raises(BadInput, match=r"float32\[2, 5, 9, 8\]"):
        runner.run({"input0": np.zeros((1, 5, 9, 8), np.float32)})


def test_a_damaged_plan_or_another_overlays_is_refused(overlay, open_overlay, tmp_path):
    after_a_convolution(net := QuantizedNet())
    _, folder = build(overlay, net, tmp_path)
    with pytest.raises(UnsupportedModel, match="another device or overlay"):
        load_now(open_overlay(design=Design(5, 3, 1)), folder)
    (folder / "program.bin").write_bytes((folder / "program.bin").read_bytes()[:-1])
    with pytest.raises(UnsupportedModel, match="damaged"):
        load_now(overlay, folder)


@pytest.fixture
def programs(monkeypatch):
    """What each OpenCL program that is made from now on is made from."""
    made, create = [], cl.Program.__init__

    def record(program, context, *arguments):
        made.append("source" if isinstance(arguments[0], str) else "binary")
        create(program, context, *arguments)

    monkeypatch.setattr(cl.Program, "__init__", record)
    return made


def test_loading_another_model_builds_no_opencl_program(open_overlay, programs, tmp_path):
    overlay = open_overlay(cache_dir=tmp_path / "empty")
    check(overlay, small_cnn(), tmp_path)
    assert programs == ["source", "binary"]
    check(overlay, small_cnn(images=2, width=11), tmp_path)
    assert programs == ["source", "binary"]


def test_with_a_binary_the_compiler_is_never_called(open_overlay, rig, programs, tmp_path):
    (binary := tmp_path / "overlay.bin").write_bytes(rig.binary(DESIGN))
    programs.clear()
    overlay = open_overlay(cache_dir=tmp_path / "empty", binary=binary)
    for width in (8, 11):
        check(overlay, small_cnn(width=width), tmp_path)
    assert programs == ["binary"]


def survey_with(binary, device, scratch, design=DESIGN):
    catalog = Catalog(2, scratch / "cache", OverlaySetup(design, binary=binary))
    return catalog.survey(OVERLAY, device.driver)


@pytest.mark.parametrize("expected", [Design(9, 4, 256), Design(8, 5, 256), Design(8, 4, 255)])
def test_a_binary_of_another_size_is_refused(rig, device, scratch, tmp_path, expected):
    (binary := tmp_path / "overlay.bin").write_bytes(rig.binary(DESIGN))
    assert survey_with(binary, device, scratch).chosen
    with pytest.raises(SetupError) as refusal:
        survey_with(binary, device, scratch, expected)
    assert f"has {DESIGN}, but the server expects {expected}" in str(refusal.value)
    assert "--overlay-array 8x4 --overlay-memory-kib 256" in str(refusal.value)


def describing(*facts):
    stores = "".join(f"facts[{i}] = {fact};" for i, fact in enumerate(facts))
    return f"kernel void describe(global int *facts) {{ {stores} }}"


WRONG_BINARIES = {
    "holds revision 00000001": describing(source.MAGIC, 1),
    "is not Duolane's overlay": describing(7),
    "not Duolane's overlay": "kernel void other(global int *x) { x[0] = 1; }",
    "was not built for": b"some text that is no binary at all" * 10,
    "is empty": b"",
    "cannot be read": None,
}


@pytest.mark.parametrize("reason", WRONG_BINARIES)
def test_any_other_file_is_refused_with_the_reason(rig, device, scratch, tmp_path, reason):
    content, binary = WRONG_BINARIES[reason], tmp_path / "overlay.bin"
    if content is not None:
        binary.write_bytes(rig.driver.compile(content) if isinstance(content, str) else content)
    with pytest.raises(SetupError, match=reason):
        survey_with(binary, device, scratch)
