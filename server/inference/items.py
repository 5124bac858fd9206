"""A request's pictures or texts as runs of the model, and those runs' outputs for each of them."""

from collections.abc import Sequence
from time import thread_time_ns

import numpy as np
from msgspec import Struct

from duolane.models.errors import BadInput, TooLarge
from duolane.models.processing.media import Media, Prepared, Reader, Texts
from duolane.models.spec import Tensors
from duolane.server.execution.batching import Batching, Padding, merge, split


class ItemOutputs(Struct, frozen=True):
    items: Sequence[Prepared]
    outputs: Sequence[Tensors]  # for each item, as if it had come alone

    def joined(self) -> Tensors:
        """As the outputs of one batch."""
        if len(self.outputs) == 1:
            return self.outputs[0]
        joined = {}
        for name in self.outputs[0]:
            parts = [np.atleast_1d(outputs[name]) for outputs in self.outputs]
            if len({part.shape for part in parts}) > 1:
                raise BadInput(
                    f"Output {name!r} has another shape for each input. Send one at a time."
                )
            joined[name] = np.concatenate(parts)
        return joined


class ItemRuns(Struct, frozen=True):
    items: Sequence[Prepared]
    inputs: Sequence[Tensors]  # one batch of all items, or one for each
    padding: Padding | None = None

    def split(self, outputs: Sequence[Tensors]) -> ItemOutputs:
        if len(outputs) < len(self.items):
            outputs = split(outputs[0], [item.inputs for item in self.items], self.padding)
        return ItemOutputs(self.items, outputs)


def prepare(reader: Reader, media: Media, batching: Batching) -> tuple[ItemRuns, int]:
    """Items share a run only where that is proven to change nothing. Also gives the time taken."""
    started_ns = thread_time_ns()
    items = _read_all(reader, media)
    inputs = [item.inputs for item in items]
    padding = batching.padding if isinstance(media, Texts) else None
    shapes = {tuple(tensor.shape for tensor in each.values()) for each in inputs}
    if batching.enabled and (padding or len(shapes) == 1):
        inputs = [merge(inputs, padding)]
    return ItemRuns(items, inputs, padding), thread_time_ns() - started_ns


def _read_all(reader: Reader, media: Media) -> list[Prepared]:
    items = []
    for number, item in enumerate(media.items, 1):
        try:
            items.append(reader.read(item))
        except (BadInput, TooLarge) as error:
            if len(media.items) == 1:
                raise
            place = f"{reader.noun.capitalize()} {number} of {len(media.items)}"
            raise type(error)(f"{place}: {error}") from error
    return items
