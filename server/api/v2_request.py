"""A request in the Open Inference Protocol, whether it came over HTTP or gRPC."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct

from duolane.models.errors import BadInput
from duolane.models.processing.classes import labelled_output
from duolane.models.processing.raw_tensors import from_raw
from duolane.models.processing.tensors import check_names, check_shape, from_json
from duolane.models.spec import VARIABLE, ModelSpec, Tensor, Tensors, TensorSpec
from duolane.server.api.exchange import select_outputs
from duolane.server.api.sla import whole_number
from duolane.server.engine.deployment import Deployment

UNSUPPORTED = ("shared_memory_region", "sequence_id")


class Input(Struct):
    name: str
    shape: list[int]
    datatype: str
    data: Any = None  # JSON values, or a memoryview of raw ones
    parameters: dict[str, Any] | None = None


class Output(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class Request(Struct):
    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


def refuse_unsupported(request: Request) -> None:
    parts: list[Request | Input | Output] = [request, *request.inputs, *(request.outputs or ())]
    for part in parts:
        if part.parameters and (key := next(filter(part.parameters.get, UNSUPPORTED), None)):
            raise BadInput(f"The parameter {key} is not supported. Leave it out.")


def read_inputs(spec: ModelSpec, inputs: Sequence[Input]) -> Tensors:
    specs: Mapping[str, TensorSpec] = {tensor.name: tensor for tensor in spec.inputs}
    names = {given.name for given in inputs}
    check_names(spec, names)
    if len(names) < len(inputs):
        raise BadInput("An input is given twice. Give each once.")
    tensors = {}
    for given in inputs:
        tensor = specs[given.name]
        if given.datatype != tensor.datatype:
            raise BadInput(
                f"Input {tensor.name!r} must be {tensor.datatype}, not {given.datatype!r:.40}."
            )
        if isinstance(given.data, memoryview):
            values = from_raw(tensor, given.data)
        elif given.data is None:
            raise BadInput(f"Input {tensor.name!r} has neither `data` nor `binary_data_size`.")
        else:
            values = from_json(tensor, given.data)
        tensors[tensor.name] = check_shape(tensor, _shaped(given, values))
    return tensors


def output_picker(deployment: Deployment, asked: Sequence[Output]) -> Callable[[Tensors], Tensors]:
    """From a model's outputs to those that were asked for. Refuses bad ones before the run."""
    if not asked:
        return lambda outputs: outputs
    wanted = select_outputs(deployment.spec, [output.name for output in asked])
    counts = {
        output.name: whole_number("classification", output.parameters["classification"])
        for output in asked
        if output.parameters and "classification" in output.parameters
    }
    for tensor in wanted if counts else ():
        if counts.get(tensor.name) and tensor.dtype.kind not in "fiu":
            raise BadInput(f"classification needs scores, but {tensor.name!r} is not numeric.")

    def pick(outputs: Tensors) -> Tensors:
        picked = {tensor.name: outputs[tensor.name] for tensor in wanted}
        for name, count in counts.items():
            if count:
                picked[name] = _top_classes(deployment, name, picked[name], count)
        return picked

    return pick


def has_batch_axis(deployment: Deployment) -> bool:
    """Whether Triton would give this model a `max_batch_size`."""
    shapes = [tensor.shape or () for tensor in (*deployment.spec.inputs, *deployment.spec.outputs)]
    return deployment.config.batching and all(len(s) > 1 and s[0] == VARIABLE for s in shapes)


def _top_classes(deployment: Deployment, name: str, scores: Tensor, count: int) -> Tensor:
    """As `score:index[:label]`, for each row or, without a batch axis, for the whole tensor."""
    batch = scores.shape[:1] if has_batch_axis(deployment) else ()
    rows = scores.reshape(prod(batch), prod(scores.shape[len(batch) :]))
    labels = deployment.config.labels
    if labels and name != labelled_output(deployment.config, deployment.spec).name:
        labels = None
    is_float = scores.dtype.kind == "f"
    best = np.argsort(-rows if is_float else ~rows, kind="stable")[:, :count]  # ~ cannot overflow

    def text(score: float, index: int) -> str:
        label = f":{labels[index]}" if labels and index < len(labels) else ""
        return f"{score:{'f' if is_float else 'd'}}:{index}{label}"

    texts = map(text, np.take_along_axis(rows, best, 1).ravel().tolist(), best.ravel().tolist())
    return np.array(list(texts), dtype=object).reshape(*batch, best.shape[1])


def _shaped(given: Input, values: Tensor) -> Tensor:
    try:
        if min(given.shape, default=0) >= 0:
            return values.reshape(given.shape)
    except (ValueError, OverflowError):
        pass
    raise BadInput(
        f"Input {given.name!r} has {values.size} values, which do not make the shape "
        f"{given.shape!r:.150}."
    )
