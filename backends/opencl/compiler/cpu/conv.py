"""Conv and ConvTranspose: picks an algorithm for each layer."""

from duolane.backends.opencl.compiler.convolution import Convolution, convolution_operators
from duolane.backends.opencl.compiler.cpu import depthwise, direct, thin, winograd
from duolane.backends.opencl.compiler.lowering import Lowering


def _lower_layer(layer: Convolution, lowering: Lowering) -> None:
    target = lowering.target
    special = depthwise.options(layer) or thin.options(layer, target)
    options = special or [*winograd.options(layer, target), *direct.options(layer, target)]
    lowering.choose(layer.signature, options).lower(layer, lowering)


OPERATORS = convolution_operators(_lower_layer)
