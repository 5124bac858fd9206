"""Small QDQ models, written one quantized layer at a time."""

import numpy as np
import onnx

from tests.backends.graphs import Net


class QuantizedNet(Net):
    def __init__(self, kind=np.uint8):
        super().__init__()
        self._kind = kind

    def rounded(self, x, scale=0.03, zero=120):
        """Through a Q and its DQ. `zero` is as for unsigned bytes."""
        return self.dequantized(self.quantized(x, scale, zero), scale, zero)

    def quantized(self, x, scale=0.03, zero=120):
        return self.add("QuantizeLinear", x, *self._numbers(scale, zero))

    def dequantized(self, x, scale=0.03, zero=120):
        return self.add("DequantizeLinear", x, *self._numbers(scale, zero))

    def image(self, *shape):
        return self.rounded(self.input(*shape))

    def conv(self, x, *shape, x_scale=0.03, weight_zero=0, **attributes):
        """`shape` is that of the weights. The result is left in float."""
        levels = self._random.integers(-127, 128, shape, np.int8)
        scales = self._random.uniform(0.5, 1, shape[0]) / (64 * np.prod(shape[1:]) ** 0.5)
        biases = self._random.integers(-3000, 3000, shape[0], np.int32)
        weights = self._levels(levels, scales, weight_zero)
        return self.add("Conv", x, weights, self._levels(biases, scales * x_scale), **attributes)

    def model(self, *outputs):
        """With typed outputs, as a server needs them."""
        return onnx.shape_inference.infer_shapes(super().model(*outputs))

    def _levels(self, levels, scales, zero=0):
        operands = (levels, scales.astype(np.float32), np.full(len(scales), zero, levels.dtype))
        return self.add("DequantizeLinear", *map(self.constant, operands), axis=0)

    def _numbers(self, scale, zero):
        return self.scalar(scale), self.constant(self._kind(zero + np.iinfo(self._kind).min))


def small_cnn(images=1, width=8):
    """A residual block between a first layer and a classifier. Its output is `scores`."""
    net, same = QuantizedNet(), {"pads": [1] * 4}
    x = net.rounded(net.conv(net.image(images, 3, 16, 16), width, 3, 3, 3, **same), zero=0)
    x = net.rounded(net.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), zero=0)
    y = net.rounded(net.conv(x, width, width, 3, 3, **same), 0.05)
    x = net.rounded(net.add("Relu", net.add("Add", x, y)), 0.05, zero=0)
    x = net.add("Flatten", net.rounded(net.add("GlobalAveragePool", x), 0.02, zero=0))
    net.add("Gemm", x, net.weights(10, width), transB=1, output="scores")
    return net
