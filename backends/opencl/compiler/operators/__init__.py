"""The light operators, whose kernels serve every family of devices."""

from collections.abc import Mapping

from duolane.backends.opencl.compiler.lowering import Operator
from duolane.backends.opencl.compiler.operators import (
    attention,
    concat,
    elementwise,
    gather,
    movement,
    normalization,
    pooling,
    reductions,
)

OPERATORS: Mapping[str, Operator] = {
    **attention.OPERATORS,
    **concat.OPERATORS,
    **elementwise.OPERATORS,
    **gather.OPERATORS,
    **movement.OPERATORS,
    **normalization.OPERATORS,
    **pooling.OPERATORS,
    **reductions.OPERATORS,
}
