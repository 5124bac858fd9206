"""A decoder's graph, cut down to the arithmetic on what the tokens give.

Most nodes of an export only work out shapes, masks and positions, and exporters differ most in
those. They are never matched: ONNX Runtime evaluates them. Nodes that only move or convert values
are passed over too. Whether they move them as assumed is left to the proof of the built decoder.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from duolane.models.errors import UnsupportedModel
from duolane.models.onnx_file import subgraphs
from duolane.models.spec import Tensor, Tensors

IDS, PAST = "input_ids", "past_key_values."
PROBE_TOKENS = 2  # the last of the context, for which `Flow.value` is evaluated

_MOVES = {"Cast", "Identity", "Dropout", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Expand"}
_STORAGE = {"Cast", "Identity", "Transpose", "DequantizeLinear"}  # between a weight and its use
_SKIP_NORMS = {
    "SkipSimplifiedLayerNormalization": "SimplifiedLayerNormalization",
    "SkipLayerNormalization": "LayerNormalization",
}


@dataclass(frozen=True, slots=True)
class Operation:
    op: str
    inputs: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    result: int = 0  # which of the node's outputs this is

    def input(self, index: int) -> str:
        """Empty if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""


class Flow:
    """`flow[name]` is the operation that gives a value. A value is *live* if tokens affect it."""

    def __init__(self, model: onnx.ModelProto, folder: Path, context: int, head_width: int) -> None:
        """`folder` has the model's external data."""
        self.context, self.head_width = context, head_width
        self._model, self._folder = model, folder
        graph = model.graph
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._arrays: dict[str, Tensor] = {}
        self._probed: dict[str, Tensor] = {}
        self._origins: dict[str, str] = {}
        self._operations: dict[str, Operation] = {}
        self._live = {v.name for v in graph.input if v.name == IDS or v.name.startswith(PAST)}
        for node in graph.node:
            self._add(node)

    def __getitem__(self, name: str) -> Operation:
        return self._operations.get(name) or Operation("an input")

    def is_live(self, name: str) -> bool:
        return name in self._live

    def origin(self, name: str) -> str:
        """The value before it was moved or converted. The live inputs of operations are such."""
        return self._origins.get(name, name)

    def is_stored(self, name: str) -> bool:
        """Whether it is a weight, in whatever way the file keeps that."""
        source = self[name]
        return name in self._stored or (source.op in _STORAGE and self.is_stored(source.inputs[0]))

    def value(self, name: str) -> Tensor:
        """Of a value that is not live. A weight has the type in which it is stored."""
        if name in self._stored:
            if name not in self._arrays:
                tensor = onnx.TensorProto()
                tensor.CopyFrom(self._stored[name])  # reading external data changes a tensor
                self._arrays[name] = numpy_helper.to_array(tensor, str(self._folder))
            return self._arrays[name]
        if self[name].op in ("Cast", "Identity") and self.is_stored(name):
            return self.value(self[name].inputs[0])
        if name not in self._probed:
            # All at once, since their shapes may come from a run of the whole model.
            read = (n for x in self._live for n in self[x].inputs if n and not self.is_live(n))
            names = {name, *(n for n in read if not self.is_stored(n))} - self._probed.keys()
            self._probed |= self.evaluate(names, self.context - PROBE_TOKENS)
        return self._probed[name]

    def evaluate(self, names: Iterable[str], start: int) -> Tensors:
        """The values in a run of the positions from `start` to the end of the context."""
        part = self._part(outputs := sorted(names))
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self._folder)
        )
        feeds = {value.name: self._feed(value, start) for value in part.graph.input}
        try:
            session = ort.InferenceSession(
                part.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            return dict(zip(outputs, session.run(outputs, feeds), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise UnsupportedModel(
                f"its masks and positions cannot be evaluated for {self.context} tokens"
            ) from error

    def _add(self, node: onnx.NodeProto) -> None:
        if any(subgraphs(node)):
            raise UnsupportedModel(f"it has control flow ({node.op_type!r:.60})")
        op, outputs = node.op_type, list(node.output)
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if op == "Constant" and "value" in attributes:
            self._stored[outputs[0]] = attributes["value"]
            return
        is_live = op != "Shape" and any(map(self.is_live, node.input))
        if is_live:
            self._live.update(filter(None, outputs))
        if op in _MOVES:
            self._origins[outputs[0]] = self.origin(node.input[0])
            if is_live:
                return
        inputs = tuple(self.origin(name) if self.is_live(name) else name for name in node.input)
        if op in _SKIP_NORMS and len(inputs) <= (3 if "Simplified" in op else 4):
            total = outputs[3] if len(outputs) > 3 and outputs[3] else f"{outputs[0]}/sum"
            self._live.add(total)
            self._operations[total] = Operation("Add", inputs[:2])
            op, inputs, outputs = _SKIP_NORMS[op], (total, *inputs[2:]), outputs[:1]
            attributes.setdefault("epsilon", 1e-12)
        for index, name in enumerate(outputs):
            self._operations[name] = Operation(op, inputs, attributes, index)

    def _part(self, outputs: list[str]) -> onnx.ModelProto:
        """The model with only what `outputs` need."""
        graph, needed, nodes = self._model.graph, set(outputs), []
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                nodes.append(node)
        part = helper.make_graph(
            nodes[::-1],
            "part",
            [v for v in graph.input if v.name in needed and v.name not in self._stored],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [tensor for tensor in graph.initializer if tensor.name in needed],
        )
        model = self._model
        return helper.make_model(
            part,
            ir_version=model.ir_version,
            opset_imports=model.opset_import,
            functions=model.functions,
        )

    def _feed(self, value: onnx.ValueInfoProto, start: int) -> Tensor:
        tensor = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if value.name.startswith(PAST):
            return np.zeros((1, tensor.shape.dim[1].dim_value, start, self.head_width), dtype)
        positions = np.arange(start, self.context)[None]
        known = {IDS: 0 * positions, "position_ids": positions}
        return np.asarray(known.get(value.name, np.ones((1, self.context))), dtype)
