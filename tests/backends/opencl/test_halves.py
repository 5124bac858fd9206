"""Float16 models. Those that need cl_khr_fp16 run under `make test-intel`."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

from duolane.backends.base import load_now
from duolane.backends.graph.ir import HALF
from duolane.backends.graph.passes import optimize
from duolane.backends.inspection.reference import run_as_written
from duolane.backends.opencl.compiler.families import partition
from duolane.backends.opencl.plan import FP16, HALF_FLAGS, Target
from duolane.models.errors import UnsupportedModel
from tests.backends.graphs import Net

SAME = {"pads": [1] * 4}


class HalfNet(Net):
    def constant(self, value):
        value = np.asarray(value)
        return super().constant(value.astype(HALF) if value.dtype == np.float32 else value)

    def halves(self, *shape):
        return self.feed(self._random.standard_normal(shape).astype(HALF))

    def conv(self, x, inputs, outputs, kernel, **attributes):
        weights = self.weights(outputs, inputs, kernel, kernel)
        return self.add("Conv", x, weights, self.weights(outputs), **attributes)


def classifier():
    net = HalfNet()
    x = net.add("Cast", net.input(1, 3, 12, 12), to=TensorProto.FLOAT16)
    x = net.add("MaxPool", net.add("Relu", net.conv(x, 3, 18, 3)), kernel_shape=[2, 2])
    branch = net.batch_norm(net.conv(x, 1, 18, 3, group=18, **SAME), 18)
    x = net.add("Relu", net.add("Add", net.conv(branch, 9, 18, 1, group=2), x))
    x = net.add("Concat", net.conv(x, 18, 5, 3, **SAME), x, axis=1)
    x = net.add("Flatten", net.add("GlobalAveragePool", net.conv(x, 23, 11, 1)))
    net.add("Cast", net.add("Gemm", x, net.weights(7, 11), transB=1), to=TensorProto.FLOAT)
    return net


def test_a_classifier_is_stored_and_multiplied_in_halves():
    graph = optimize(classifier().graph())
    assert {graph.types[node.output].dtype for node in graph.nodes[:-1]} == {HALF}
    layers = [node for node in graph.nodes if node.op in ("QConv", "QGemm")]
    assert [graph.constants[node.inputs[1]].dtype for node in layers] == [HALF] * 6


def test_a_device_without_the_extension_is_named_as_the_cause():
    target, graph = Target("cpu", 8, 16, 2, 1 << 30), classifier().graph()
    with pytest.raises(UnsupportedModel, match="float16 needs a device with cl_khr_fp16"):
        partition(graph, target)
    assert not partition(graph, replace(target, abilities=(FP16,))).reasons


@pytest.mark.parametrize(
    ("kernels", "flags"), [("native", ()), ("native", HALF_FLAGS), ("gpu", ())]
)
def test_answers_agree_to_the_precision_of_halves(engine, kernels, flags):
    if FP16 not in engine.backend.target.abilities:
        pytest.skip(f"this driver lacks {FP16}")
    engine, net = engine.posing_as(kernels), classifier()
    engine.backend.target = replace(engine.backend.target, abilities=(FP16, *flags))
    x = net.add("Tanh", net.add("MatMul", net.halves(2, 5, 9), net.weights(9, 6)))
    x = net.add("LayerNormalization", x, net.weights(6), net.weights(6))
    net.add("Softmax", net.add("MatMul", x, net.add("Transpose", x, perm=[0, 2, 1])))
    net.add("LRN", net.conv(net.halves(1, 1, 6, 6), 1, 7, 3), size=3, alpha=0.5)
    net.add("Transpose", net.halves(3, 5))
    # The products are beyond float16, and their sum is not.
    large = net.feed(np.float16([[-9984, 9984, 1, 2]]))
    net.add("MatMul", large, net.constant(np.float32([[16], [16], [0.5], [4]]).repeat(3, axis=1)))
    expected = run_as_written(net.model(), net.feeds, 1)
    with closing(load_now(engine.backend, engine.build(net))) as runner:
        for _ in range(2):
            for name, actual in runner.run(net.feeds).items():
                allowed = 4e-3 * float(np.abs(expected[name]).max())
                np.testing.assert_allclose(actual, expected[name], 0, allowed, strict=True)
