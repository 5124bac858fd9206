"""Conv and ConvTranspose: picks an algorithm for each layer."""

from duolane.backends.opencl.compiler.convolution import Convolution, convolution_operators
from duolane.backends.opencl.compiler.cpu import depthwise, direct, winograd
from duolane.backends.opencl.compiler.lowering import Lowering


def _lower_layer(layer: Convolution, lowering: Lowering) -> None:
    options = depthwise.options(layer) or [
        *winograd.options(layer, lowering.target),
        *direct.options(layer, lowering.target),
    ]
    lowering.choose(layer.signature, options).lower(layer, lowering)


OPERATORS = convolution_operators(_lower_layer)
