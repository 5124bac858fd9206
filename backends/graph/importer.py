"""ONNX to a graph, for fixed input shapes.

Shapes and constants are worked out together, node by node, because each feeds the other: a Reshape
has a known shape only once the arithmetic on another tensor's Shape has been done.
"""

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from duolane.backends.graph.constants import levels_of, quantized
from duolane.backends.graph.contrib import contrib_types
from duolane.backends.graph.exporter import export_part
from duolane.backends.graph.ir import Graph, Levels, Node, TensorType
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Shapes, Tensor

_SHAPE_LIKE = 1024  # shape inference is shown constants up to this many elements
_MAX_FOLDED_BYTES = 1 << 30
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_INFERRED_AS_OF = {
    # Before 22, ONNX counts a last window that starts in the padding. ONNX Runtime never does.
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), 22),
    "LayerNormalization": 17,  # ONNX Runtime has it in every opset
}

# Given a model of one node, the types of those of its outputs whose shapes no data can change.
HostTypes: TypeAlias = Callable[[onnx.ModelProto], Mapping[str, TensorType]]


def import_model(
    model: onnx.ModelProto, shapes: Shapes, host_types: HostTypes | None = None
) -> Graph:
    """Import every node, whether or not a device can run it. Partitioning decides that later.

    Without `host_types`, all that follows an operator which ONNX does not know stays untyped.
    """
    if model.graph.sparse_initializer:
        raise UnsupportedModel("The model has sparse weights.")
    importer = _Importer(model, host_types)
    inputs = [value for value in model.graph.input if value.name not in importer.constants]
    for value in inputs:
        if value.name not in shapes or not value.type.HasField("tensor_type"):
            raise UnsupportedModel(f"The input {value.name!r} is not a tensor of known shape.")
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        importer.types[value.name] = TensorType(dtype, tuple(shapes[value.name]))
    nodes = [importer.add(index, proto) for index, proto in enumerate(model.graph.node)]
    return Graph(
        inputs=tuple(value.name for value in inputs),
        outputs=tuple(value.name for value in model.graph.output),
        nodes=tuple(node for node in nodes if node),
        types=importer.types,
        constants=importer.constants,
        opset=importer.opsets.get("", 1),
        quantized=importer.quantized,
    )


class _Importer:
    def __init__(self, model: onnx.ModelProto, host_types: HostTypes | None) -> None:
        self._model, self._host_types = model, host_types
        self.opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self.types: dict[str, TensorType] = {}
        self.constants: dict[str, Tensor] = {}
        self.quantized: dict[str, Levels] = {}
        self._read = {name for node in model.graph.node for name in (*node.input, *_captures(node))}
        for tensor in model.graph.initializer:
            self._define(tensor.name, _array(tensor))

    def add(self, index: int, proto: onnx.NodeProto) -> Node | None:
        """The node, or None if it was folded into constants."""
        domain = _domain(proto.domain)
        node = Node(
            op=f"{domain}.{proto.op_type}" if domain else proto.op_type,
            inputs=tuple(proto.input),
            outputs=tuple(proto.output),
            attributes={attribute.name: _value(attribute) for attribute in proto.attribute},
            origins=(index,),
            captures=tuple(dict.fromkeys(_captures(proto))),
        )
        if not all(name in self.types for name in node.reads):
            return node
        self._infer(node, proto)
        values = self._fold(node, proto)
        if values is None:
            return node
        for name, value in zip(node.outputs, values, strict=False):
            known = self.types.get(name)
            self._define(name, np.asarray(value, known.dtype if known else None))
        return None

    def _define(self, name: str, value: Tensor) -> None:
        self.constants[name] = value
        self.types[name] = TensorType(value.dtype, value.shape)

    def _infer(self, node: Node, proto: onnx.NodeProto) -> None:
        known = contrib_types(node, self.types) or self._onnx_types(node, proto)
        read = self._read.intersection(node.outputs) - {""}
        # A subgraph's declared shapes may be wrong for the branch or the turn that a run takes.
        has_body = any(attribute.HasField("g") for attribute in proto.attribute)
        if self._host_types and not has_body and read - known.keys():
            known = {**self._host_types(self._alone(node)), **known}
        # All or none, so that nothing on the device ever follows from a node with such an output.
        if read <= known.keys():
            self.types |= known

    def _alone(self, node: Node) -> onnx.ModelProto:
        constants = {name: self.constants[name] for name in node.reads if name in self.constants}
        inputs = tuple(name for name in dict.fromkeys(node.reads) if name not in constants)
        outputs = tuple(filter(None, node.outputs))
        part = Graph(inputs, outputs, (node,), self.types, constants, self.opsets.get("", 1))
        return export_part(part, self._model)

    def _onnx_types(self, node: Node, proto: onnx.NodeProto) -> dict[str, TensorType]:
        domain = _domain(proto.domain)
        types = {name: _type_proto(self.types[name]) for name in node.reads}
        data = {
            name: numpy_helper.from_array(self.constants[name], name)
            for name in node.reads
            if name in self.constants and self.constants[name].size <= _SHAPE_LIKE
        }
        imports = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
        version = max(self.opsets.get(domain, 1), _INFERRED_AS_OF.get(node.op, 1))
        try:
            schema = onnx.defs.get_schema(proto.op_type, version, domain)
            inferred = shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=imports
            )
        except (
            onnx.defs.SchemaError,
            onnx.checker.ValidationError,
            shape_inference.InferenceError,
        ):
            return {}  # an output without a type is reported when the node is declined
        known = {}
        for name, result in inferred.items():
            tensor = result.tensor_type
            sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
            if tensor.elem_type and tensor.HasField("shape") and min(sizes, default=0) >= 0:
                dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
                known[name] = TensorType(dtype, tuple(sizes))
        return known

    def _fold(self, node: Node, proto: onnx.NodeProto) -> list[Any] | None:
        if node.op == "Shape":
            part = slice(node.attributes.get("start"), node.attributes.get("end"))
            return [np.array(self.types[node.inputs[0]].shape[part], np.int64)]
        if node.op == "Size":
            return [np.array(prod(self.types[node.inputs[0]].shape), np.int64)]
        if node.op == "Constant" and "value" in node.attributes:
            return [node.attributes["value"]]
        if not self._is_constant(node):
            return None
        if (value := self._fold_quantized(node)) is not None:
            return [value]
        from onnx.reference import ReferenceEvaluator  # slow to import, and many models need none

        feeds = {name: self.constants[name] for name in node.reads}
        # A bare node would be evaluated at the newest opset, whatever the model's is.
        ports = [
            [helper.make_empty_tensor_value_info(name) for name in names]
            for names in (feeds, node.outputs)
        ]
        graph = helper.make_graph([proto], "fold", ports[0], ports[1])
        try:
            with np.errstate(all="ignore"):  # MPNet takes the logarithm of 0, and discards it
                return list(ReferenceEvaluator(graph, opsets=self.opsets).run(None, feeds))
        except Exception:  # the evaluator has gaps; the node then runs like any other
            return None

    def _fold_quantized(self, node: Node) -> Tensor | None:
        if node.op == "QuantizeLinear":
            return quantized(node, self.constants, self.types[node.output].dtype)
        levels = None
        if node.op == "DequantizeLinear":
            levels = levels_of(node, self.constants)
        elif node.op == "Transpose" and (given := self.quantized.get(node.inputs[0])):
            axes = node.attributes.get("perm")
            levels = Levels(given.values.transpose(axes), given.scale.transpose(axes))
        if levels is None:
            return None
        self.quantized[node.output] = levels
        return np.asarray(levels.values.astype(np.float32) * levels.scale)

    def _is_constant(self, node: Node) -> bool:
        results = [self.types.get(name) for name in node.outputs]
        return (
            all(name in self.constants for name in node.reads)
            and not node.op.startswith(_RANDOM)
            and not any(isinstance(value, onnx.GraphProto) for value in node.attributes.values())
            and all(r and prod(r.shape) * r.dtype.itemsize <= _MAX_FOLDED_BYTES for r in results)
        )


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _captures(proto: onnx.NodeProto) -> Iterator[str]:
    for attribute in proto.attribute:
        for body in (attribute.g, *attribute.graphs):
            own = {"", *(value.name for value in body.input)}
            own.update(tensor.name for tensor in body.initializer)
            own.update(name for node in body.node for name in node.output)
            read = [name for node in body.node for name in (*node.input, *_captures(node))]
            read += [value.name for value in body.output]
            yield from (name for name in read if name not in own)


def _array(tensor: onnx.TensorProto) -> Tensor:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise UnsupportedModel("The model keeps its weights in other files.")
    return numpy_helper.to_array(tensor)


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    return tuple(value) if isinstance(value, list) else value


def _type_proto(tensor: TensorType) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape
    )
