"""A program as a Runner: the host turns tensors into feature maps, and back."""

import numpy as np

from duolane.backends.overlay.program import Edge
from duolane.backends.overlay.runtime.resident import Resident
from duolane.models.errors import BadInput
from duolane.models.spec import Tensor, Tensors


class OverlayRunner:
    def __init__(
        self, resident: Resident, inputs: tuple[Edge, ...], outputs: tuple[Edge, ...]
    ) -> None:
        self._resident, self._inputs, self._outputs = resident, inputs, outputs

    def run(self, inputs: Tensors) -> Tensors:
        maps = self._resident.run({e.feature_map: to_map(e, inputs) for e in self._inputs})
        return {edge.tensor: from_map(edge, maps[edge.feature_map]) for edge in self._outputs}

    def close(self) -> None:
        self._resident.close()


def to_map(edge: Edge, inputs: Tensors) -> Tensor:
    tensor = inputs.get(edge.tensor)
    if tensor is None or (tensor.shape, tensor.dtype.name) != (edge.shape, edge.dtype):
        raise BadInput(f"This plan needs the input {edge.tensor!r} as {edge.dtype}{[*edge.shape]}.")
    if edge.dtype == "float32":
        with np.errstate(over="ignore"):
            steps = np.rint(tensor / np.float32(edge.scale)) + edge.zero
        tensor = np.fmin(np.fmax(steps, 0), 255).astype(np.uint8)  # NaN becomes 0
    elif edge.dtype == "int8":
        tensor = tensor.view(np.uint8) ^ 128
    return tensor.reshape(*edge.shape[:2], -1, edge.shape[-1]).transpose(0, 2, 3, 1)


def from_map(edge: Edge, values: Tensor) -> Tensor:
    tensor = np.ascontiguousarray(values.transpose(0, 3, 1, 2)).reshape(edge.shape)
    if edge.dtype == "float32":
        return (tensor.astype(np.float32) - edge.zero) * np.float32(edge.scale)
    return (tensor ^ 128).view(np.int8) if edge.dtype == "int8" else tensor.copy()
