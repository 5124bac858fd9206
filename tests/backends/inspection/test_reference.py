"""How far a low-precision model's outputs may be off."""

import numpy as np
from onnx import TensorProto

from duolane.backends.inspection.reference import has_low_precision, reference_for
from duolane.models.processing.compare import difference
from tests.backends.graphs import Net
from tests.backends.quantized import QuantizedNet


def features(net):
    return net.pair(net.conv(net.bytes(1, 8, 20, 20, scale=0.031), 8, 12, (1, 1)), 0.029)


def test_large_boxes_do_not_hide_wrong_scores():
    net = QuantizedNet()
    sizes = net.constant(np.float32([640] * 4 + [1] * 8).reshape(12, 1, 1))
    name = net.add("Mul", net.add("Sigmoid", features(net)), sizes)
    reference = reference_for(net.model(), net.feeds, 1)
    right = reference.outputs[name]
    assert difference({name: right}, {name: right * np.float32(1.005)}, reference.slack) is None
    wrong = np.concatenate((right[:, :4], 1 - right[:, 4:]), axis=1)
    assert difference({name: right}, {name: wrong}, reference.slack)


def test_a_few_labels_may_differ():
    net = QuantizedNet()
    name = net.add("ArgMax", features(net), axis=1)
    reference = reference_for(net.model(), net.feeds, 1)
    right = reference.outputs[name]
    nearly = right + (np.arange(400) < 3).reshape(right.shape)
    assert difference({name: right}, {name: nearly}, reference.slack) is None
    assert difference({name: right}, {name: right + 1}, reference.slack)


def test_precision_is_that_of_the_arithmetic_and_not_of_stored_weights():
    stored, computed = Net(), Net()
    weights = stored.add("Cast", stored.constant(np.float16([1])), to=TensorProto.FLOAT)
    stored.add("Mul", stored.input(1), weights)
    computed.add("Relu", computed.add("Cast", computed.input(1), to=TensorProto.FLOAT16))
    assert not has_low_precision(stored.model())
    assert has_low_precision(computed.model())
