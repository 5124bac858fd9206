"""The light operators, whose kernels serve every family of devices."""

from collections.abc import Mapping

from duolane.backends.opencl.compiler.lowering import Operator
from duolane.backends.opencl.compiler.operators import concat, elementwise, movement, pooling

OPERATORS: Mapping[str, Operator] = {
    **concat.OPERATORS,
    **elementwise.OPERATORS,
    **movement.OPERATORS,
    **pooling.OPERATORS,
}
