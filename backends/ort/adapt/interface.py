"""The inputs and outputs that callers see, where the config makes them differ from the model's.

It is done in the graph, so that every protocol, engine and variant sees the same.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from duolane.models.config.reshape import Reshape
from duolane.models.errors import BadConfig
from duolane.models.onnx_file import declared_shape, subgraphs
from duolane.models.spec import VARIABLE, Shape

_FIRST_OPSET_WITH_ALLOWZERO = 14
_ANY_OPSET = 13  # for a model that uses only other domains


def keep_outputs(model: onnx.ModelProto, names: Collection[str]) -> bool:
    """Drop the outputs that are not in `names`, if any are named. Returns whether any were."""
    outputs = model.graph.output
    own = [value.name for value in outputs]
    if unknown := [name for name in names if name not in own]:
        raise BadConfig(
            f"The config's `outputs` names {unknown[0]!r:.80}, but the model's outputs are {own}. "
            "An upload without a config keeps the newest version's, so send one."
        )
    unwanted = [value for value in outputs if names and value.name not in names]
    for value in unwanted:
        outputs.remove(value)
    return bool(unwanted)


def reshape(model: onnx.ModelProto, reshapes: Mapping[str, Reshape]) -> bool:
    """Wrap the named inputs and outputs in Reshape nodes. Returns whether the model changed."""
    graph, changed = model.graph, False
    inputs, outputs = (
        {value.name: value for value in side} for side in (graph.input, graph.output)
    )
    for name, wanted in reshapes.items():
        if (value := inputs.get(name) or outputs.get(name)) is None:
            raise BadConfig(
                f"reshape names {name!r:.80}, which is no input or output of the model."
            )
        if not _is_needed(value, wanted):
            continue
        if name in inputs and name in outputs:
            raise BadConfig(f"{name!r} cannot be reshaped: it is both an input and an output.")
        inner, shape = f"{name}/as_in_model", wanted.shape or ()
        _rename(graph, name, inner)
        for weights in (tensor for tensor in graph.initializer if tensor.name == name):
            if name in inputs:  # they are its default value
                weights.dims[:] = _filled(wanted.dims, shape, tuple(weights.dims))
            else:
                weights.name = inner
        if name in inputs:
            for position, node in enumerate(_reshaping(model, name, wanted.dims, inner, shape)):
                graph.node.insert(position, node)
        else:
            graph.node.extend(_reshaping(model, inner, shape, name, wanted.dims))
        _declare(value, wanted.dims)
        changed = True
    return changed


def _is_needed(value: onnx.ValueInfoProto, wanted: Reshape) -> bool:
    own = declared_shape(value)
    if wanted.shape is None:
        return own == () and wanted.dims != ()
    # A variant is made from the reshaped model, and then loaded with the same config.
    if own != wanted.dims and _may_match(own, wanted.shape):
        return True
    if _may_match(own, wanted.dims):
        return False
    raise BadConfig(
        f"reshape says that the model has {value.name!r} as {list(wanted.shape)}, but it has "
        f"{list(own or ())}. A batch axis counts, as Triton's max_batch_size adds one."
    )


def _may_match(own: Shape | None, sizes: Shape) -> bool:
    return own is None or (
        len(own) == len(sizes)
        and all(a == b or VARIABLE in (a, b) for a, b in zip(own, sizes, strict=True))
    )


def _filled(dims: Shape, shape: Shape, actual: Shape) -> list[int]:
    """`dims`, with its variable sizes taken from `actual`, an instance of `shape`."""
    sizes = (size for size, declared in zip(actual, shape, strict=False) if declared == VARIABLE)
    return [next(sizes, 1) if size == VARIABLE else size for size in dims]


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Rename a tensor everywhere except in the graph's own lists of inputs and outputs."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
    for value in graph.value_info:
        value.name = new if value.name == old else value.name
    for branch in (branch for node in graph.node for branch in subgraphs(node)):
        if old not in {v.name for v in branch.input} | {t.name for t in branch.initializer}:
            _rename(branch, old, new)
            for value in branch.output:
                value.name = new if value.name == old else value.name


def _reshaping(
    model: onnx.ModelProto, source: str, before: Shape, result: str, after: Shape
) -> list[onnx.NodeProto]:
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None)
    if opset is None:
        opset = model.opset_import.add(version=_ANY_OPSET).version
    sizes, fixed, given, both, picks = (
        f"{result}/{part}" for part in ("sizes", "fixed", "given", "both", "picks")
    )
    if after.count(VARIABLE) <= 1:
        return [_constant(sizes, after), helper.make_node("Reshape", [source, sizes], [result])]
    # Reshape infers only one size. Each is picked from the source's own, or from the fixed ones.
    variable = (axis for axis, size in enumerate(before) if size == VARIABLE)
    places = [next(variable) if n == VARIABLE else len(before) + i for i, n in enumerate(after)]
    keeps_zeros = 1 if opset >= _FIRST_OPSET_WITH_ALLOWZERO else None
    return [
        _constant(fixed, after),
        _constant(picks, tuple(places)),
        helper.make_node("Shape", [source], [given]),
        helper.make_node("Concat", [given, fixed], [both], axis=0),
        helper.make_node("Gather", [both, picks], [sizes]),
        helper.make_node("Reshape", [source, sizes], [result], allowzero=keeps_zeros),
    ]


def _constant(name: str, values: Shape) -> onnx.NodeProto:
    tensor = numpy_helper.from_array(np.array(values, np.int64))
    return helper.make_node("Constant", [], [name], value=tensor)


def _declare(value: onnx.ValueInfoProto, dims: Shape) -> None:
    shape = value.type.tensor_type.shape
    shape.Clear()
    shape.SetInParent()
    for axis, size in enumerate(dims):
        if size == VARIABLE:
            shape.dim.add(dim_param=f"{value.name}/{axis}")
        else:
            shape.dim.add(dim_value=size)
