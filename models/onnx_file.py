"""Reading an uploaded ONNX file. It is untrusted, so only the builder process does this."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import prod
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from duolane.models import external_data
from duolane.models.errors import BadModel
from duolane.models.formats import HEAD_BYTES, other_format
from duolane.models.spec import DATATYPES, PRECISION_KEY, VARIABLE, ModelSpec, Shape, TensorSpec

# These give values within those of their first input, or what rounding leaves of them.
_SAME_VALUES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Dropout"}
_SAME_VALUES |= {"Gather", "Slice", "Split", "Cast", "QuantizeLinear", "DequantizeLinear"}
_SAME_VALUES |= {"Clip", "ReduceMean", "ReduceMax", "ReduceMin"}
# These give values within those of all their inputs.
_JOINING = {"Concat", "Mean", "Max", "Min"}
_PRECISIONS: dict[int, str] = {
    onnx.TensorProto.FLOAT: "fp32",
    onnx.TensorProto.FLOAT16: "fp16",
    onnx.TensorProto.INT8: "int8",
    onnx.TensorProto.UINT8: "int8",
}

# Before it, every weight had to be listed as an input, and ONNX Runtime takes them as constants.
_FIRST_IR_WITH_DEFAULTS = 4

LARGEST_FILE = 2**31 - 1  # protobuf's limit


def read_model(path: Path) -> onnx.ModelProto:
    """Read and check a stored or linked model, without loading its external data."""
    model = parse_model(path)
    external_data.check_linked(model, path.parent)
    return model


def read_whole_model(path: Path) -> onnx.ModelProto:
    """As `read_model`, with the external data loaded."""
    model = read_model(path)
    onnx.load_external_data_for_model(model, str(path.parent))
    return model


def parse_model(path: Path) -> onnx.ModelProto:
    """Parse a model whose external data may point anywhere, so no engine may get this file."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head:
        raise BadModel("The upload is empty. Send an ONNX file, as with `curl -T model.onnx`.")
    if what := other_format(head):
        raise BadModel(f"The upload is not an ONNX file: it looks like {what}.")
    if path.stat().st_size > LARGEST_FILE:
        raise BadModel("An ONNX file cannot be over 2 GiB. Save its weights as external data.")
    data = path.read_bytes()
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        # Exporters write the IR version first, as field 1.
        if data[0] == 0x08:
            message = f"The ONNX file is cut short or damaged ({len(data)} bytes came)."
            raise BadModel(f"{message} Upload it again.") from error
        raise BadModel("The upload is not an ONNX file. Export the model to ONNX.") from error
    if not model.graph.output:
        raise BadModel("The upload is not an ONNX file, or is cut short: it holds no graph.")
    if not model.opset_import:
        raise BadModel("The ONNX file is cut short or damaged: it names no operator set.")
    graph = model.graph
    names = [node.op_type for node in graph.node] + [v.name for v in (*graph.input, *graph.output)]
    if bytes in map(type, names):  # which is how protobuf gives a string that is not UTF-8
        raise BadModel("The ONNX file is damaged: a name in it is not UTF-8.")
    return model


def describe_model(model: onnx.ModelProto) -> ModelSpec:
    graph = model.graph
    outputs = graph.output
    if not all(value.type.WhichOneof("value") for value in outputs):  # engines do not need one
        with suppress(onnx.shape_inference.InferenceError, ValueError):
            outputs = onnx.shape_inference.infer_shapes(model).graph.output
    weights = {tensor.name for tensor in graph.initializer}
    inputs = tuple(_describe(value) for value in graph.input if value.name not in weights)
    for tensor in inputs:
        if tensor.structured:
            raise BadModel(f"Input {tensor.name!r} is not a tensor. Only tensors can be sent.")
    return ModelSpec(
        inputs=inputs,
        outputs=tuple(_describe(value) for value in outputs),
        nodes=len(graph.node),
        precision=_precision(model),
        probability_outputs=_probability_outputs(graph),
        quantizes_dynamically=any(
            node.op_type.startswith("DynamicQuantize") for node in graph.node
        ),
        optional_inputs=_optional_inputs(model, weights),
    )


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node, including those in subgraphs and functions."""

    def within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            yield node
            for graph in subgraphs(node):
                yield from within(graph.node)

    yield from within(model.graph.node)
    for function in model.functions:
        yield from within(function.node)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def declared_shape(value: onnx.ValueInfoProto) -> Shape | None:
    """The value's shape, or None if not even its rank is declared."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else VARIABLE for dim in tensor.shape.dim)


def _optional_inputs(model: onnx.ModelProto, weights: set[str]) -> tuple[TensorSpec, ...]:
    found = []
    for value in model.graph.input if model.ir_version >= _FIRST_IR_WITH_DEFAULTS else ():
        if value.name in weights:
            with suppress(BadModel):  # of a type that cannot be sent, so it keeps its default
                found.append(_describe(value))
    return tuple(found)


def _probability_outputs(graph: onnx.GraphProto) -> tuple[str, ...]:
    probabilities: set[str] = set()
    logarithms: set[str] = set()  # of probabilities
    for node in graph.node:  # each comes after those that it reads
        passes_on = node.op_type in _SAME_VALUES and probabilities.intersection(node.input[:1])
        joins = node.op_type in _JOINING and probabilities.issuperset(node.input)
        undoes_log = node.op_type == "Exp" and logarithms.intersection(node.input)
        if node.op_type == "LogSoftmax":
            logarithms.update(node.output)
        if node.op_type in ("Softmax", "Sigmoid") or passes_on or joins or undoes_log:
            probabilities.update(node.output)
    return tuple(value.name for value in graph.output if value.name in probabilities)


def _precision(model: onnx.ModelProto) -> str:
    """The precision that a variant declares, or else that of most of the weights."""
    weights = dict.fromkeys(("fp32", "fp16", "int8"), 0)
    for entry in model.metadata_props:
        if entry.key == PRECISION_KEY and entry.value in weights:
            return str(entry.value)
    for tensor in model.graph.initializer:
        if tensor.data_type in _PRECISIONS:
            weights[_PRECISIONS[tensor.data_type]] += prod(tensor.dims)
    return max(weights, key=weights.__getitem__)


def _describe(value: onnx.ValueInfoProto) -> TensorSpec:
    if not value.type.WhichOneof("value"):
        raise BadModel(f"{value.name!r} has no type, and none can be inferred. Declare it.")
    if not value.type.HasField("tensor_type"):
        return TensorSpec(value.name, "BYTES", (VARIABLE,), structured=True)
    tensor = value.type.tensor_type
    try:
        datatype = DATATYPES[onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)]
    except KeyError as error:
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        kind = names.get(tensor.elem_type, tensor.elem_type)
        raise BadModel(
            f"{value.name!r} has the type {kind}, which cannot be sent. Cast it inside the model."
        ) from error
    return TensorSpec(value.name, datatype, declared_shape(value))
