"""The operators other than convolutions and products. CPUs and GPUs share their kernels."""

from collections.abc import Mapping

from duolane.backends.opencl.compiler.lowering import Operator
from duolane.backends.opencl.compiler.operators import (
    attention,
    elementwise,
    gather,
    movement,
    normalization,
    packed,
    pooling,
    reductions,
)

OPERATORS: Mapping[str, Operator] = {
    **attention.OPERATORS,
    **elementwise.OPERATORS,
    **gather.OPERATORS,
    **movement.OPERATORS,
    **normalization.OPERATORS,
    **packed.OPERATORS,
    **pooling.OPERATORS,
    **reductions.OPERATORS,
}
