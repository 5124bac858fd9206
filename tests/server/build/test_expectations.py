"""A wrong plan cannot pass the check at load. Each here is built from a model with a flaw."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from duolane.backends.base import BuildRequest, load_now
from duolane.backends.catalog import OPENCL, OVERLAY, Catalog
from duolane.backends.ort.cpu import CpuBackend
from duolane.models.errors import UnsupportedModel
from duolane.models.processing.tensor_files import load_tensors
from duolane.server.build.jobs.expectations import sample_for, write_expectations
from duolane.server.build.messages import Compile
from duolane.server.build.plan_check import check_plan
from tests.backends.graphs import Net
from tests.backends.quantized import QuantizedNet

SAME = {"pads": [1] * 4}


@dataclass
class Bench:
    catalog: Catalog

    def check(self, net, built_from=None, backend=OPENCL, budget=None) -> Path:
        """Take a plan of `built_from` through both halves of the check, as the plan of `net`."""
        folder = Path(mkdtemp(dir=self.catalog.cache_dir.parent))
        right, built, plan = folder / "right.onnx", folder / "built.onnx", folder / "plan"
        onnx.save(net.model(), right)
        onnx.save(built_from or net.model(), built)
        plan.mkdir()
        device = self.catalog.survey(backend).chosen[0]
        compiler = self.catalog.compiler(device)
        compiler.build(BuildRequest(built, net.shapes, (), budget), plan)
        job = Compile(str(right), device, "", net.shapes, None, (), budget)
        model, reference = onnx.load(right), load_now(CpuBackend(2), right)
        sample = sample_for(job, model, reference)
        write_expectations(job, model, reference, sample, plan, folder, self.catalog)
        with closing(load_now(compiler, plan)) as runner:
            asyncio.run(check_plan(folder, lambda inputs: asyncio.to_thread(runner.run, inputs)))
        return folder

    def tells_apart(self, net, flawed, message, **settings) -> Path:
        with pytest.raises(UnsupportedModel, match=message):
            self.check(net, flawed, **settings)
        return self.check(net, **settings)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(Catalog(2, tmp_path_factory.mktemp("plans") / "cache"))


def changed(net, name, change):
    model = net.model()
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    value = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(value), value.dtype), name))
    return model


def test_a_detector_that_finds_nothing_is_checked_by_its_scores(bench):
    net = Net()
    scores = net.add("Sigmoid", net.add("MatMul", net.input(4, 8), w := net.weights(8, 8)))
    net.add("NonZero", net.add("Greater", scores, net.scalar(1)))
    bench.tells_apart(net, changed(net, w, np.transpose), f"disagrees.*{scores}")


def test_large_boxes_do_not_hide_wrong_scores(bench):
    net = Net()
    x = net.input(4, 8)
    boxes = net.add("Mul", net.add("MatMul", x, net.weights(8, 4)), net.scalar(640))
    scores = net.add("Sigmoid", net.add("MatMul", x, w := net.weights(8, 4)))
    net.add("Concat", boxes, scores, axis=1)
    bench.tells_apart(net, changed(net, w, np.negative), f"disagrees.*{scores}")


def test_a_model_that_makes_nan_of_negative_inputs_is_checked_on_positive_ones(bench):
    net = Net()
    net.add("MatMul", net.add("Log", net.input(1, 32)), w := net.weights(32, 8))
    folder = bench.tells_apart(net, changed(net, w, np.negative), "disagrees")
    assert (load_tensors(folder / "inputs.npz")["input0"] > 0).all()


@pytest.mark.parametrize("op", ["Sqrt", "Relu"])
def test_a_plan_that_no_input_shows_at_work_is_declined_for_that_reason(bench, op):
    net = Net()
    x = net.add(op, net.add("Neg", net.add("Abs", net.input(2, 8))))
    net.add("MatMul", x, net.weights(8, 8))
    with pytest.raises(UnsupportedModel, match=r"cannot be checked.*MatMul.*`samples`"):
        bench.check(net)


def test_a_mask_is_also_tried_with_something_hidden(bench):
    net = Net()
    hidden = net.add("Sub", net.scalar(1), net.feed(np.ones((1, 9), np.float32), "mask"))
    scores = net.add("MatMul", net.input(4, 8), net.weights(8, 9))
    net.add("Softmax", net.add("Add", scores, net.add("Mul", hidden, low := net.scalar(-1e4))))
    bench.tells_apart(net, changed(net, low, np.zeros_like), "disagrees")


def quantized_network():
    """Its scales are no powers of two, so right engines round some values differently."""
    net = QuantizedNet()
    x = net.bytes(1, 8, 48, 48, scale=0.031, dtype=np.int8)
    for _ in range(2):
        y = net.add("Conv", x, net.random_levels(8, 8, 3, 3), bias := net.bias(8), **SAME)
        y = net.pair(y, 0.029, dtype=np.int8)
        x = net.pair(net.add("Add", x, y), 0.058, dtype=np.int8)  # half of these are ties
    net.pair(net.add("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]), 0.058)
    return net, bias


@pytest.mark.parametrize(
    "settings", [{}, {"budget": 48 << 10}, {"backend": OVERLAY}], ids=["whole", "tiles", "overlay"]
)
def test_an_int8_plan_with_one_channel_half_a_step_off_is_refused(bench, settings):
    net, bias = quantized_network()
    flawed = changed(net, bias, lambda values: values + 0.029 / 2 * (np.arange(8) == 5))
    folder = bench.tells_apart(net, flawed, "disagrees.*layer", **settings)
    assert ("budget" in settings) == (
        b'"tiling":{' in b"".join(map(Path.read_bytes, folder.glob("plan/plan.json")))
    )


def test_a_worker_must_give_the_answers_whose_layers_were_checked(bench):
    net, _ = quantized_network()
    folder = bench.check(net)

    async def a_step_off(inputs):
        outputs = load_tensors(folder / "checked0.npz")
        next(iter(outputs.values())).flat[7] += 0.058
        return outputs

    with pytest.raises(UnsupportedModel, match="disagrees with its checked layers"):
        asyncio.run(check_plan(folder, a_step_off))
