"""The operators for GPUs: many work-items, in groups that share tiles through local memory.

These kernels are checked on PoCL and under Oclgrind. They have not been run on a GPU.
"""

from collections.abc import Mapping

from duolane.backends.opencl.compiler.gpu import attention, conv, matmul
from duolane.backends.opencl.compiler.lowering import Operator

OPERATORS: Mapping[str, Operator] = {**attention.OPERATORS, **conv.OPERATORS, **matmul.OPERATORS}
