"""A model's reference outputs, and the tolerance that a correct engine must stay within.

Two correct engines round a few values of an INT8 layer differently, and later layers amplify that,
much more in some models than in others. So the tolerance is measured: the model is run again with
every rounding slightly disturbed, and an engine may differ by a few times as much as that run.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from duolane.backends.inspection import dynamic
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.models.processing.compare import MANY, ROUNDING, largest
from duolane.models.spec import Tensor, Tensors

_NUDGE = 1e-3  # of each value: a quarter of a step at most
_DISTURBED_RUNS, _MARGIN = 2, 3
_LEAST = ROUNDING[2]
_MOST = 0.5  # of an output's largest value, so that the check can fail on any model
_MOST_CHANNELS, _APART = 4096, 8  # channels get their own slack if most need this much less
_CAST_LIKE = 15  # the opset that brought it
_ROUNDING_TO_BYTES = ("QuantizeLinear", dynamic.QUANTIZE, dynamic.PRODUCT)


@dataclass(frozen=True, slots=True)
class Reference:
    outputs: Tensors
    slack: dict[str, Any]  # see compare.Slack


def has_low_precision(model: onnx.ModelProto) -> bool:
    """Whether it computes in INT8 or FP16. Weights that are only stored that way do not count."""
    graph, half = model.graph, TensorProto.FLOAT16
    halves = {tensor.name for tensor in graph.initializer if tensor.data_type == half}
    halves |= {value.name for value in graph.input if value.type.tensor_type.elem_type == half}
    for node in graph.node:
        if node.op_type in _ROUNDING_TO_BYTES or (
            node.op_type != "Cast" and halves & {*node.input}
        ):
            return True
        if any(a.t.data_type == half or (a.name, a.i) == ("to", half) for a in node.attribute):
            halves.update(node.output)
    return False


def reference_for(model: onnx.ModelProto, inputs: Tensors, threads: int) -> Reference:
    """The reference outputs and their tolerances, for a model that `has_low_precision`."""
    outputs = run_as_written(model, inputs, threads)
    quantizes = any(node.op_type in _ROUNDING_TO_BYTES for node in model.graph.node)
    seeds = range(_DISTURBED_RUNS if quantizes else 0)
    runs = [run_as_written(_disturbed(model, seed), inputs, threads) for seed in seeds]
    steps, slack = _steps(model), dict[str, Any]()
    for name, right in outputs.items():
        others = [run[name] for run in runs if run[name].shape == right.shape]
        if right.dtype.kind == "f":
            slack[name] = _slack_by_channel(right, others, steps.get(name, 0))
        elif name in steps:
            slack[name] = float(_slack(right, others, steps[name], None).item())
        else:  # labels or indices, which are either the same or not
            noise = max(
                (float(np.mean(other != right)) for other in others if other.size), default=0
            )
            slack[name] = min(_MOST, max(_LEAST, _MARGIN * noise))
    return Reference(outputs, slack)


def least_slack(model: onnx.ModelProto, tensors: Tensors) -> dict[str, float]:
    """The tolerance for a single rounding: one quantization step, or float16's precision."""
    steps = _steps(model)
    return {
        name: max(steps.get(name, 0), _LEAST * largest(x)) if x.dtype.kind == "f" else 1
        for name, x in tensors.items()
        if x.dtype.kind == "f" or name in steps
    }


def _steps(model: onnx.ModelProto) -> dict[str, float]:
    """One and a half quantization steps, for each result of a Q or DQ node."""
    scales, steps = {tensor.name: tensor for tensor in model.graph.initializer}, {}
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", dynamic.QUANTIZE):
            steps[node.output[0]] = 1.5
        elif node.op_type == "DequantizeLinear" and node.input[1] in scales:
            steps[node.output[0]] = 1.5 * float(numpy_helper.to_array(scales[node.input[1]]).max())
    return steps


def _slack_by_channel(right: Tensor, others: Sequence[Tensor], step: float) -> Any:
    """One tolerance for the tensor, or one for each channel if their scales differ widely.

    A detector has boxes and scores in one tensor, and the boxes' tolerance would hide wrong scores.
    """
    options = [_slack(right, others, step, None)]
    for axis, size in enumerate(right.shape):
        if 1 < size <= min(_MOST_CHANNELS, right.size // MANY):
            each = _slack(right, others, step, axis)
            # A quiet channel says little of its own noise, so it gets that of a typical one.
            if (typical := np.median(each)) * _APART < options[0].item():
                options.append(np.maximum(each, typical or options[0]))
    return min(options, key=np.median).tolist()


def _slack(right: Tensor, others: Sequence[Tensor], step: float, axis: int | None) -> Tensor:
    """The tolerance for the whole of `right`, or for each of its slices along `axis`."""

    def peaks(values: Tensor) -> Tensor:
        over = tuple(other for other in range(right.ndim) if other != axis)
        return np.asarray(
            np.abs(values).max(over, keepdims=True, initial=0, where=np.isfinite(values))
        )

    size = peaks(wide := right.astype(float))
    with np.errstate(invalid="ignore"):
        noise = np.max([0 * size, *(peaks(wide - other) for other in others)], axis=0)
    return np.asarray(np.maximum(np.clip(_MARGIN * noise, _LEAST * size, _MOST * size), step))


def run_as_written(
    model: onnx.ModelProto, inputs: Tensors, threads: int, also: Iterable[str] = ()
) -> Tensors:
    """The outputs, and the tensors named in `also`.

    With low precision nothing is fused, since ONNX Runtime's integer kernels saturate on some CPUs.
    """
    wider = onnx.ModelProto()
    wider.CopyFrom(model)
    present = {*inputs, *(value.name for value in model.graph.output)}
    wider.graph.output.extend(onnx.ValueInfoProto(name=n) for n in also if n not in present)
    dynamic.use_unsigned_weights(wider.graph)
    session = open_session(wider.SerializeToString(), threads, fuse=not has_low_precision(model))
    with closing(SessionRunner(session)) as runner:
        return runner.run(inputs)


def _disturbed(model: onnx.ModelProto, seed: int) -> onnx.ModelProto:
    disturbed, random = onnx.ModelProto(), Random(seed)
    disturbed.CopyFrom(model)
    graph, constants = disturbed.graph, {tensor.name for tensor in model.graph.initializer}
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    del graph.node[:]
    for node in dynamic.with_plain_rounding(model.graph, opset):
        if node.op_type != "QuantizeLinear" or node.input[0] in constants:
            graph.node.append(node)
            continue
        x, (factor, cast, nudged) = node.input[0], (f"{node.output[0]}~nudge{i}" for i in range(3))
        value = np.array(1 + random.choice((-_NUDGE, _NUDGE)), np.float32)
        graph.initializer.append(numpy_helper.from_array(value, factor))
        if opset >= _CAST_LIKE:
            graph.node.append(helper.make_node("CastLike", [factor, x], [factor := cast]))
        graph.node.extend((helper.make_node("Mul", [x, factor], [nudged]), node))
        graph.node[-1].input[0] = nudged
    return disturbed
