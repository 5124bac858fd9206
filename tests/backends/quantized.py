"""QDQ nets whose scales are powers of two: floats are exact, and there is one right answer."""

from contextlib import closing
from pathlib import Path

import numpy as np

from duolane.backends.base import load_now
from duolane.backends.inspection.reference import run_as_written
from tests.backends.engine import Engine
from tests.backends.graphs import Net


class QuantizedNet(Net):
    def pair(self, x, scale=2.0**-5, zero=128, dtype=np.uint8):
        """Q and then DQ. `zero` is as for unsigned bytes."""
        parameters = self.scalar(scale), self.constant(dtype(zero - 128 * (dtype == np.int8)))
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *parameters), *parameters)

    def bytes(self, *shape, **quantization):
        return self.pair(self.input(*shape), **quantization)

    def levels(self, values, axis=0, zero=0, dtype=np.int8, per_channel=True):
        """Weights, scaled so that a layer's results are about as large as its inputs."""
        count = values.shape[axis]
        typical = np.sqrt(np.square(values.astype(float)).sum() / count)
        powers = self._random.integers(0, 2, count if per_channel else ())
        scales = np.asarray(2.0 ** -(np.ceil(np.log2(typical)) + powers), np.float32)
        operands = (values + zero).astype(dtype), scales, np.full(scales.shape, zero, dtype)
        return self.add("DequantizeLinear", *map(self.constant, operands), axis=axis)

    def random_levels(self, *shape, low=-127, high=127, **options):
        spread = self._random.normal(0, (high - low) / 5, shape)
        return self.levels(spread.round().clip(low, high).astype(int), **options)

    def bias(self, count):
        return self.constant((self._random.integers(-16, 16, count) / 32).astype(np.float32))

    def conv(self, x, inputs, outputs, kernel, **attributes):
        weights = self.random_levels(outputs, inputs, *kernel)
        return self.add("Conv", x, weights, self.bias(outputs), **attributes)


def check_exactly(engine: Engine, net: Net, *outputs: str, atol=0, **settings) -> Path:
    folder = engine.build(net, *outputs, **settings)
    expected = run_as_written(net.model(*outputs), net.feeds, 1)
    with closing(load_now(engine.backend, folder)) as runner:
        for _ in range(2):  # the second run meets the arena as the first left it
            actual = runner.run(net.feeds)
            for name, wanted in expected.items():
                np.testing.assert_allclose(actual[name], wanted, 0, atol, err_msg=name, strict=True)
    return folder
