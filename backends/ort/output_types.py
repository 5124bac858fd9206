"""Asks ONNX Runtime for the types of a node's outputs, where ONNX's own inference has none."""

from contextlib import closing, suppress

import numpy as np
import onnx

from duolane.backends.graph.ir import TensorType
from duolane.backends.ort.cpu import TimeoutRunner
from duolane.backends.ort.session import open_session
from duolane.models.errors import BadInput, BadModel, OutOfMemory
from duolane.models.spec import Tensor, Tensors

# ONNX Runtime infers few shapes in this domain, but no operator in it sizes a tensor by the data.
_FIXED_SHAPES = "ai.onnx.ml"
_TIMEOUT_S = 60  # a function may hold a Loop that never ends on made-up inputs


def output_types(model: onnx.ModelProto) -> dict[str, TensorType]:
    """For a model of one node with fixed inputs: the outputs whose shapes the data cannot change.

    No number of runs could show that, so a shape counts only if ONNX Runtime infers it. A run must
    then confirm it, because the inference of some operators disagrees with their kernels.
    """
    try:
        session = open_session(model.SerializeToString(), threads=1)
    except BadModel:
        return {}
    trusted = model.graph.node[0].domain == _FIXED_SHAPES
    inferred = {
        output.name: tuple(output.shape)
        for output in session.get_outputs()
        if output.type.startswith("tensor(")
        and (trusted or all(isinstance(size, int) for size in output.shape))
    }
    # An unknown rank is reported as that of a scalar, so no scalar can be told from it.
    inferred = {name: shape for name, shape in inferred.items() if shape or trusted}
    if not inferred:
        return {}
    with closing(TimeoutRunner(session, _TIMEOUT_S)) as runner:
        results = _any_run(runner, model.graph)
    return {
        name: TensorType(value.dtype, value.shape)
        for name, value in results.items()
        if name in inferred and (trusted or value.shape == inferred[name])
    }


def _any_run(runner: TimeoutRunner, graph: onnx.GraphProto) -> Tensors:
    """Zeros suit an index, and ones a length or a divisor."""
    for filler in (0, 1):
        with suppress(BadInput, OutOfMemory):
            return runner.run({port.name: _filled(port, filler) for port in graph.input})
    return {}


def _filled(port: onnx.ValueInfoProto, filler: int) -> Tensor:
    tensor = port.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    shape = [dim.dim_value for dim in tensor.shape.dim]
    return np.full(shape, str(filler) if dtype.kind == "O" else filler, dtype)
