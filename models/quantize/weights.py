"""A layer's weights as integers, with a scale for each output channel."""

from dataclasses import dataclass

import numpy as np

from duolane.models.quantize.network import Network, Step, attribute, channel_axis
from duolane.models.spec import Tensor

# Seven bits. x86 without VNNI adds two products in 16 bits, which eight-bit weights can overflow,
# and ONNX Runtime then saturates without a word.
LARGEST_WEIGHT = 63
LARGEST_BIAS = 2**30  # leaves half of the 32-bit sum to the products


@dataclass(frozen=True, slots=True)
class Weights:
    integers: Tensor
    scales: Tensor
    bias: Tensor | None  # still in float, since its scale depends on the input's


def quantize_weights(
    network: Network, layer: Step, input_means: Tensor, input_scale: float
) -> Weights:
    """Quantize a layer's weights, and correct its bias for the rounding.

    `input_means` has each input channel's mean. `input_scale` is the input's smallest scale.
    """
    node, axis = layer.node, channel_axis(layer.node)
    original = np.moveaxis(network.values(node.input[1]), axis, 0)
    values = original.reshape(*original.shape[:2], -1)  # outputs, inputs, taps
    has_bias = len(node.input) > 2 and node.input[2]
    bias = network.values(node.input[2]).ravel() if has_bias else np.zeros(len(values))

    scales = np.abs(values).max(axis=(1, 2)) / LARGEST_WEIGHT
    # A channel that batch norm switched off has next to no weights, but still a bias.
    scales = np.maximum(scales, np.abs(bias) / (LARGEST_BIAS * input_scale))
    scales = np.maximum(scales, 1e-30 / input_scale).astype(np.float32)
    exact = values / scales[:, None, None]
    rounded = round_in_balance(exact)

    # What rounding adds to a channel on average is taken off its bias.
    groups = int(attribute(node, "group", 1))
    excess = (rounded - exact).sum(axis=2).reshape(groups, -1, values.shape[1])
    drift = (excess @ input_means.reshape(groups, -1, 1)).ravel() * scales
    integers = np.moveaxis(rounded.astype(np.int8).reshape(original.shape), 0, axis)
    return Weights(integers, scales, None if node.op_type == "MatMul" else bias - drift)


def round_in_balance(exact: Tensor) -> Tensor:
    """Rounds so that the errors along the last axis add up to half a step at most.

    A kernel's taps see neighbouring pixels, which are much alike, so it is the sum of their errors
    that shows. Those nearest to a half are rounded the other way until it is small.
    """
    rounded: Tensor = np.rint(exact)
    if exact.shape[-1] > 1:
        errors = rounded - exact
        surplus = np.rint(errors.sum(axis=-1, keepdims=True))
        direction = np.sign(surplus)
        ranks = np.argsort(np.argsort(-errors * direction))
        rounded -= direction * (ranks < np.abs(surplus))
    return rounded.clip(-LARGEST_WEIGHT, LARGEST_WEIGHT)
