"""The outputs that an Open Inference Protocol request asks for, over HTTP or gRPC."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from math import prod

import numpy as np

from duolane.models.errors import BadInput
from duolane.models.processing.tasks.classes import labelled_output
from duolane.models.processing.tensors import check_count
from duolane.models.spec import VARIABLE, Tensor, Tensors
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.protocols.encoding import select_outputs
from duolane.server.protocols.oip.body import Output
from duolane.server.protocols.sla import whole_number
from duolane.server.transport.buffers import in_slices

SORTED_AT_ONCE = 16 << 10
TEXTS_AT_ONCE = 256


Classify = Callable[[Tensors], Awaitable[Tensors]]


def choose_outputs(
    deployment: Deployment, asked: Sequence[Output]
) -> tuple[list[str], Classify | None]:
    """The output names to return, and a function for `classification` if any asks for it."""
    wanted = select_outputs(deployment.spec, [output.name for output in asked])
    counts = {
        output.name: whole_number("classification", output.parameters["classification"])
        for output in asked
        if output.parameters and "classification" in output.parameters
    }
    for tensor in wanted if counts else ():
        if counts.get(tensor.name) and tensor.dtype.kind not in "fiu":
            raise BadInput(f"classification needs scores, but {tensor.name!r} is not numeric.")

    async def classify(outputs: Tensors) -> Tensors:
        classified = dict(outputs)
        for name, count in counts.items():
            if count:
                classified[name] = await _top_classes(deployment, name, outputs[name], count)
        return classified

    return [tensor.name for tensor in wanted], classify if counts else None


def has_batch_axis(deployment: Deployment) -> bool:
    """Whether Triton would give this model a `max_batch_size`."""
    shapes = [tensor.shape or () for tensor in (*deployment.spec.inputs, *deployment.spec.outputs)]
    return deployment.config.batching and all(len(s) > 1 and s[0] == VARIABLE for s in shapes)


async def _top_classes(deployment: Deployment, name: str, scores: Tensor, count: int) -> Tensor:
    """As `score:index[:label]`, for each row or, without a batch axis, for the whole tensor."""
    batch = scores.shape[:1] if has_batch_axis(deployment) else ()
    rows = scores.reshape(prod(batch), prod(scores.shape[len(batch) :]))
    labels = deployment.config.labels
    if labels and name != labelled_output(deployment.config, deployment.spec).name:
        labels = None
    labels = deployment.config.other_labels.get(name, labels)
    is_float, count = scores.dtype.kind == "f", min(count, rows.shape[1])
    check_count(len(rows) * count, "The classification has", "strings")

    def text(score: float, index: int) -> str:
        label = f":{labels[index]}" if labels and index < len(labels) else ""
        return f"{score:{'f' if is_float else 'd'}}:{index}{label}"

    rank = partial(_highest, rows, count)
    best, indices = await asyncio.to_thread(rank) if rows.size > SORTED_AT_ONCE else rank()
    texts = np.empty(len(best), dtype=object)
    async for start in in_slices(range(0, len(texts), TEXTS_AT_ONCE)):
        part = slice(start, start + TEXTS_AT_ONCE)
        texts[part] = list(map(text, best[part].tolist(), indices[part].tolist()))
    return texts.reshape(*batch, count)


def _highest(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's best scores and their indices, both flat. NumPy sorts without the GIL."""
    reverse = np.negative if rows.dtype.kind == "f" else np.invert  # which cannot overflow
    indices = np.argsort(reverse(rows), kind="stable")[:, :count]
    return np.take_along_axis(rows, indices, 1).ravel(), indices.ravel()
