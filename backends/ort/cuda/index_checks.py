"""Makes an index that is out of range fail a run on a GPU, as it does on the CPU.

CUDA's Gather writes zeros for one, so a bad token id would get a plausible answer. ONNX has no
assertion, but a Reshape is checked on the host. So the bad indices are counted, and one element is
reshaped to 1 + that many. The lookup takes its indices through that Reshape, and so waits for it.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from duolane.backends.ort.rewrites import Replacement, TensorType, graphs

_ALONG_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements", "GatherBlockQuantized")
_BY_COORDINATES = ("GatherND", "ScatterND")
# The positions of its words, segments and places, each with that of its table. They are 32-bit
# indices, and do not count from the end.
_EMBEDDING, _EMBEDDED = "EmbedLayerNormalization", ((0, 2), (1, 4), (8, 3))

# The Reshape's name carries the message, since ONNX Runtime names the node that failed.
_NAME = "<index check {}: {}>"
_FAILED = re.compile(r"<index check \d+: (.*?)>' Status")


def failed_check(message: str) -> str | None:
    """What was wrong, if this error of ONNX Runtime's comes from a check."""
    return found[1] if (found := _FAILED.search(message)) else None


def add_index_checks(model: onnx.ModelProto, types: Mapping[str, TensorType]) -> bool:
    """Returns whether the model needed any."""
    checks = _Checks(model, types)
    for graph in [*graphs(model.graph)]:
        for position in reversed(range(len(graph.node))):
            for new in reversed(checks.before(graph.node[position])):
                graph.node.insert(position, new)
    return checks.count > 0


class _Checks:
    def __init__(self, model: onnx.ModelProto, types: Mapping[str, TensorType]) -> None:
        self._types = types
        self.count = 0
        self._shapes: set[str] = set()  # their length is a rank, which no request changes
        self._constants: dict[str, TensorProto] = {}
        defaults = {value.name for value in model.graph.input}  # a request may override these
        for graph in graphs(model.graph):
            self._constants |= {t.name: t for t in graph.initializer if t.name not in defaults}
            for node in graph.node:
                if node.op_type == "Shape":
                    self._shapes.update(node.output)
                elif node.op_type == "Constant":
                    tensors = (each.t for each in node.attribute if each.name == "value")
                    self._constants.update(zip(node.output, tensors, strict=False))

    def before(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The nodes that check this one's indices. It is changed to read their results."""
        if node.op_type == _EMBEDDING:
            given = [(i, table) for i, table in _EMBEDDED if any(node.input[i : i + 1])]
            return [new for i, table in given for new in self._check(node, i, table)]
        if node.op_type in (*_ALONG_AXIS, *_BY_COORDINATES) and not self._is_safe(node):
            return self._check(node, 1, 0)
        return []

    def _is_safe(self, node: onnx.NodeProto) -> bool:
        """Whether its indices are constant, and within every size that their axis can have."""
        data, indices = node.input[:2]
        if (constant := self._constants.get(indices)) is None:
            return False
        if data in self._shapes:
            return True
        if node.op_type in _BY_COORDINATES or constant.data_location == TensorProto.EXTERNAL:
            return False
        size, values = self._size(node, data) or 1, numpy_helper.to_array(constant)
        return bool(np.all((-size <= values) & (values < size)))

    def _size(self, node: onnx.NodeProto, data: str) -> int:
        """Of the axis that is indexed, or 0 if that is not known."""
        sizes, axis = self._types[data].shape.dim if data in self._types else (), _axis(node)
        is_known = -len(sizes) <= axis < len(sizes) and node.op_type not in _BY_COORDINATES
        return int(sizes[axis].dim_value) if is_known else 0

    def _check(self, node: onnx.NodeProto, position: int, table: int) -> list[onnx.NodeProto]:
        self.count += 1
        data, indices, is_embedding = node.input[table], node.input[position], table > 0
        steps = Replacement(checked := f"{indices}~checked{self.count}")
        shape = steps.add("Shape", data)
        if node.op_type in _BY_COORDINATES:
            first = steps.constant([_attributes(node).get("batch_dims", 0)], np.int64)
            count = steps.add("Gather", steps.add("Shape", indices), steps.constant([-1], np.int64))
            sizes = steps.add("Slice", shape, first, steps.add("Add", first, count))
        else:
            sizes = steps.add("Gather", shape, steps.constant(_axis(node), np.int64))

        # In doubles, which every opset can compare: -size <= i < size is |i + 0.5| < size.
        values, sizes = (steps.add("Cast", x, to=TensorProto.DOUBLE) for x in (indices, sizes))
        if is_embedding:  # 0 <= i < size is -size <= 2i - size < size
            values = steps.add("Sub", steps.add("Add", values, values), sizes)
        distances = steps.add("Abs", steps.add("Add", values, steps.constant(0.5, np.float64)))
        bad = steps.add("Cast", steps.add("Greater", distances, sizes), to=TensorProto.FLOAT)
        total = steps.add("ReduceSum", bad, keepdims=0)
        length = steps.add("Add", total, steps.constant([1], np.float32))

        size = self._size(node, data)
        bounds = f"the range [{0 if is_embedding else -size}, {size - 1}]" if size else "its axis"
        message = f"An index of {node.op_type}, in {indices!r}, is outside {bounds}."
        zeros = steps.add(
            "Reshape",
            steps.constant([0], np.float32),
            steps.add("Cast", length, to=TensorProto.INT64),
            name=_NAME.format(self.count, message),
        )
        zero = steps.add("ReduceSum", zeros, keepdims=0)
        kind = TensorProto.INT32 if is_embedding else TensorProto.INT64
        steps.add("Add", *(steps.add("Cast", x, to=kind) for x in (indices, zero)))
        node.input[position] = checked
        return steps.finish()


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _axis(node: onnx.NodeProto) -> int:
    given = _attributes(node)
    return int(given.get("axis", given.get("gather_axis", 0)))
