"""Whole networks: a few small ones, or with --exhaustive all of them."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from benchmarks.workloads import light, model_file
from duolane.backends.opencl.plan import FP16
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Tensors
from tests.backends.hybrid_check import Hybrid

SMALL = ("squeezenet", "shufflenet")
LARGE = (
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "vgg19",
    "zfnet512",
)
SHARED = Path(__file__).parents[4] / "shared/data/models"


def random_feeds(model: onnx.ModelProto) -> Tensors:
    random, stored = np.random.default_rng(0), {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for port in (port for port in model.graph.input if port.name not in stored):
        tensor = port.type.tensor_type
        shape = [dim.dim_value or 7 for dim in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = random.normal(size=shape) if dtype.kind == "f" else random.integers(0, 99, shape)
        feeds[port.name] = values.astype(dtype)
    return feeds


def shared_model(name: str) -> onnx.ModelProto:
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not in shared/data/models beside the checkout.")
    return onnx.load(SHARED / name)


@pytest.mark.parametrize("name", [*SMALL, *LARGE])
def test_a_reference_network_runs_wholly_on_the_device(
    hybrid: Hybrid, name: str, exhaustive: bool
) -> None:
    if name in LARGE and not exhaustive:
        pytest.skip("`make conformance` runs the large networks.")
    model = light(name)
    if (last := model.graph.node[-1]).op_type == "Softmax":
        # With random weights it saturates, and would hide errors in the logits.
        model.graph.output.append(helper.make_empty_tensor_value_info(last.input[0]))
    built = hybrid.check(model, random_feeds(model))
    assert built.report.nodes_on_host == 0
    shutil.rmtree(built.folder)


@pytest.mark.parametrize("tokens", [16, 77])
def test_minilm_runs_wholly_on_the_device(hybrid: Hybrid, tokens: int, exhaustive: bool) -> None:
    if not exhaustive:
        pytest.skip("`make conformance` downloads MiniLM and runs it.")
    ids = np.random.default_rng(0).integers(0, 30522, (2, tokens))
    mask = (np.arange(tokens) < [[tokens], [9]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    assert hybrid.check(onnx.load(model_file("minilm")), feeds).report.nodes_on_host == 0


@pytest.mark.parametrize("name", ["winml/mnist.onnx", "ultraface/version-RFB-320.onnx"])
def test_a_trained_vision_model_runs_wholly_on_the_device(hybrid: Hybrid, name: str) -> None:
    model = shared_model(name)
    assert hybrid.check(model, random_feeds(model)).report.nodes_on_host == 0


def test_a_trained_recurrent_model_is_divided(hybrid: Hybrid) -> None:
    model = shared_model("tract/byte_sb_bidi_lstm.onnx")
    built = hybrid.check(model, random_feeds(model))
    assert built.sides == ["host", "device"]
    assert "LSTM (2): there is no kernel for it" in built.report.host_reasons


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("tract/xgboost_classifier_tree.onnx", "TreeEnsembleClassifier"),
        ("winml/SqueezeNet_fp16.onnx", r"Conv \(26\).*: float16"),
    ],
)
def test_a_trained_model_with_nothing_for_the_device_is_refused(
    hybrid: Hybrid, name: str, reason: str
) -> None:
    if "float16" in reason and FP16 in hybrid.backend.engine.target.abilities:
        pytest.skip("this device runs float16")
    model = shared_model(name)
    with pytest.raises(UnsupportedModel, match=reason):
        hybrid.check(model, random_feeds(model))
