"""The heavy operators for CPU devices: few work-items, long loops, tiles of vector registers."""

from collections.abc import Mapping

from duolane.backends.opencl.compiler.cpu import conv, matmul
from duolane.backends.opencl.compiler.lowering import Operator

OPERATORS: Mapping[str, Operator] = {**conv.OPERATORS, **matmul.OPERATORS}
