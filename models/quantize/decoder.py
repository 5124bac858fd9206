"""Rewrites a decoder's matrices as 8-bit integers. It needs no calibration.

Each output has a scale for every `GROUP` inputs, in a blocked DequantizeLinear. Activations are
left as they are: a language model's have outliers that 8 bits cannot hold.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from duolane.models.errors import UnsupportedModel
from duolane.models.onnx_file import all_nodes
from duolane.models.spec import Tensor

GROUP = 64  # what the engine's kernels take
_OPSET, _IR_VERSION = 21, 10  # the first with blocks
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_CANDIDATES = 4  # scales to try for each group
_GROUPS_AT_ONCE = 2048  # so that the trials stay in the processor's cache
_IDS = "input_ids"


def quantize_decoder(model: onnx.ModelProto) -> onnx.ModelProto:
    """Change `model`, whose external data must be loaded, and return it."""
    _upgrade(model)
    graph = model.graph
    rewriter = _Rewriter(graph)
    nodes = [new for node in graph.node for new in rewriter.rewritten(node)]
    if not rewriter.has_changed:
        raise UnsupportedModel("The model has no matrices of floats to quantize.")
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    _replace_nodes(graph, kept[::-1])
    needed.update(name for node in all_nodes(model) for name in node.input)
    for values in (graph.initializer, graph.input):
        for index in reversed(range(len(values))):
            if values[index].name in rewriter.stored and values[index].name not in needed:
                del values[index]
    graph.ClearField("value_info")
    return model


def quantize_matrix(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The integers of [inputs, outputs], and their scales, which bfloat16 holds exactly."""
    inputs, outputs = matrix.shape
    groups = np.pad(matrix.T, ((0, 0), (0, -inputs % GROUP))).reshape(-1, GROUP)
    values, scales = np.empty(groups.shape, np.int8), np.empty(len(groups), np.float32)
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        part = slice(start, start + _GROUPS_AT_ONCE)
        values[part], scales[part] = _rounded(groups[part].astype(np.float32))
    return values.reshape(outputs, -1)[:, :inputs].T, scales.reshape(outputs, -1).T


def _rounded(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Of a few neighbouring scales, each group takes the one whose steps suit it best."""
    largest = np.maximum(np.abs(groups).max(axis=1, keepdims=True), np.float32(1e-30))
    if not np.isfinite(largest).all():
        raise UnsupportedModel("The model has weights that are not finite.")
    lowest = (largest / np.float32(127)).view(np.uint32) >> 16
    scales = ((lowest + np.arange(_CANDIDATES, dtype=np.uint32)) << 16).view(np.float32)
    errors = np.empty_like(scales)
    for index in range(_CANDIDATES):
        steps = groups / scales[:, index, None]
        steps -= np.rint(steps).clip(-127, 127)
        errors[:, index] = np.sqrt(np.einsum("gk,gk->g", steps, steps)) * scales[:, index]
    best = np.take_along_axis(scales, errors.argmin(axis=1)[:, None], axis=1)
    return np.rint(groups / best).clip(-127, 127), best[:, 0]


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.has_changed = False
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self._graph = graph
        self._producers = {node.output[0]: node for node in graph.node if node.output}

    def rewritten(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type in ("MatMul", "Gemm") and (found := self._matrix(node.input[1])):
            matrix, kind = found
            if settings.pop("transB", 0):
                matrix = matrix.T
            name = f"{node.output[0]}/weights"
            stored = self._store(name, *quantize_matrix(matrix))
            inputs = [node.input[0], name, *node.input[2:]]
            product = helper.make_node(node.op_type, inputs, node.output, node.name, **settings)
            return [*_dequantize(stored, name, 0, kind), product]
        if node.op_type == "Gather" and self._is_ids(node.input[1]):
            if settings.get("axis", 0) or not (found := self._matrix(node.input[0])):
                return [node]
            # Quantized as a head is, so that a tied one stays the same as its embedding.
            values, scales = quantize_matrix(found[0].T)
            stored = self._store(node.output[0], values.T, scales.T)
            rows = [f"{name}/rows" for name in stored]
            lookups = [
                helper.make_node("Gather", [name, node.input[1]], [picked])
                for name, picked in zip(stored, rows, strict=True)
            ]
            # Rows that are only widened next must not be rounded to 16 bits on the way.
            readers = {each.op_type for each in self._graph.node if node.output[0] in each.input}
            kind = TensorProto.FLOAT if readers == {"Cast"} else found[1]
            return [*lookups, *_dequantize(rows, node.output[0], -1, kind)]
        return [node]

    def _matrix(self, name: str) -> tuple[Tensor, int] | None:
        """A constant matrix of floats, and the type in which the graph uses it."""
        if tensor := self.stored.get(name):
            is_matrix = len(tensor.dims) == 2 and tensor.data_type in _FLOATS
            return (numpy_helper.to_array(tensor), tensor.data_type) if is_matrix else None
        node = self._producers.get(name)
        if not node or node.op_type not in ("Cast", "Identity", "Transpose"):
            return None
        if not (found := self._matrix(node.input[0])):
            return None
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        matrix = (
            found[0].transpose(settings.get("perm")) if node.op_type == "Transpose" else found[0]
        )
        return matrix, settings.get("to", found[1])

    def _is_ids(self, name: str) -> bool:
        node = self._producers.get(name)
        if node and node.op_type in ("Cast", "Identity", "Reshape"):
            return self._is_ids(node.input[0])
        return name == _IDS

    def _store(self, name: str, values: Tensor, scales: Tensor) -> list[str]:
        self.has_changed = True
        arrays = {f"{name}/int8": values, f"{name}/scales": scales}
        self._graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in arrays.items())
        return [*arrays]


def _dequantize(inputs: list[str], output: str, axis: int, kind: int) -> list[onnx.NodeProto]:
    wide = output if kind == TensorProto.FLOAT else f"{output}/float"
    nodes = [helper.make_node("DequantizeLinear", inputs, [wide], axis=axis, block_size=GROUP)]
    return (
        nodes if wide == output else [*nodes, helper.make_node("Cast", [wide], [output], to=kind)]
    )


def _replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)


def _upgrade(model: onnx.ModelProto) -> None:
    """ONNX's converter takes no model over 2 GiB, so it gets the matrices as inputs."""
    model.ir_version = max(model.ir_version, _IR_VERSION)
    opsets = [opset for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    if all(opset.version >= _OPSET for opset in opsets):
        return
    graph = model.graph
    listed, stored = ({value.name for value in each} for each in (graph.input, graph.initializer))
    matrices = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if len(tensor.dims) > 1 and tensor.name not in listed
    ]
    small = [tensor for tensor in graph.initializer if len(tensor.dims) < 2]
    bare = helper.make_graph(graph.node, "bare", [*graph.input, *matrices], graph.output, small)
    try:
        converted = onnx.version_converter.convert_version(
            helper.make_model(bare, ir_version=model.ir_version, opset_imports=model.opset_import),
            _OPSET,
        ).graph
    except Exception as error:  # its C++ exceptions share no narrower base
        raise UnsupportedModel(
            f"The model could not be converted to operator set {_OPSET}, which 8-bit weights need. "
            "Export it again with that one."
        ) from error
    _replace_nodes(graph, list(converted.node))
    graph.initializer.extend(t for t in converted.initializer if t.name not in stored)
    for opset in opsets:
        opset.version = _OPSET
