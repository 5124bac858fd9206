"""The operators for GPUs: many work-items, in groups that share tiles through local memory.

These kernels are checked on PoCL and under Oclgrind. They have not been run on a GPU.
"""

from collections.abc import Mapping

from duolane.backends.opencl.compiler.gpu import conv, matmul
from duolane.backends.opencl.compiler.lowering import Operator

OPERATORS: Mapping[str, Operator] = {**conv.OPERATORS, **matmul.OPERATORS}
