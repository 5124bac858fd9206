"""Runs a program on the engine. The host converts tensors to feature maps and back."""

from collections.abc import Iterator

import numpy as np

from duolane.backends.overlay import isa
from duolane.backends.overlay.isa import MapView
from duolane.backends.overlay.program import Edge, Program
from duolane.backends.overlay.runtime.engine import Buffers, Card, OverlayEngine, aligned
from duolane.models.errors import BadInput
from duolane.models.spec import Tensor, Tensors

_CHUNK_BYTES = 2 << 20  # a few milliseconds of copying


class ProgramOnCard:
    """A program whose instructions and weights are in the card's memory."""

    def __init__(self, card: Card, program: Program) -> None:
        self._card = card
        self._stream = program.stream
        self._images, self._frame_bytes = program.images, program.frame_bytes
        self._inputs, self._outputs = program.inputs, program.outputs
        self._mirror = aligned(program.images * program.frame_bytes)
        sizes = (isa.encode(program.stream).nbytes, len(program.weights), self._mirror.nbytes)
        self.buffers = Buffers(*map(card.allocate, sizes))

    def fill(self, weights: bytes) -> Iterator[None]:
        """Send the instructions and the weights, in short steps."""
        staging = aligned(_CHUNK_BYTES)
        for buffer, content in (
            (self.buffers.stream, isa.encode(self._stream).tobytes()),
            (self.buffers.weights, weights),
        ):
            for start in range(0, len(content), _CHUNK_BYTES):
                chunk = np.frombuffer(content, np.uint8)[start : start + _CHUNK_BYTES]
                staging[: len(chunk)] = chunk
                self._card.write(buffer, staging[: len(chunk)], start)
                yield

    def write_inputs(self, inputs: Tensors) -> None:
        """Inputs and outputs are uint8 [images, height, width, channels]."""
        for name, view in self._inputs.items():
            self._values(view)[...] = inputs[name]
            for span in self._spans(view):
                self._card.write(self.buffers.card, self._mirror[span], span.start)

    def read_outputs(self) -> Tensors:
        for view in self._outputs.values():
            for span in self._spans(view):
                self._card.read(self.buffers.card, self._mirror[span], span.start)
        return {name: self._values(view).copy() for name, view in self._outputs.items()}

    def close(self) -> None:
        for buffer in (self.buffers.stream, self.buffers.weights, self.buffers.card):
            buffer.release()

    def _values(self, view: MapView) -> Tensor:
        strides = (self._frame_bytes, view.line, view.pixel, 1)
        return np.ndarray(
            (self._images, *view.shape), np.uint8, self._mirror, view.address, strides
        )

    def _spans(self, view: MapView) -> Iterator[slice]:
        for frame in range(0, self._mirror.nbytes, self._frame_bytes):
            yield slice(frame + view.address, frame + view.end)


class LoadedProgram(ProgramOnCard):
    """A program that runs on one engine."""

    def __init__(self, engine: OverlayEngine, program: Program) -> None:
        super().__init__(engine, program)
        self._engine = engine

    def run(self, inputs: Tensors) -> Tensors:
        self.write_inputs(inputs)
        self._engine.execute(self._stream, self.buffers)
        return self.read_outputs()


class OverlayRunner:
    def __init__(
        self, loaded: LoadedProgram, inputs: tuple[Edge, ...], outputs: tuple[Edge, ...]
    ) -> None:
        self._loaded, self._inputs, self._outputs = loaded, inputs, outputs

    def run(self, inputs: Tensors) -> Tensors:
        maps = self._loaded.run({e.feature_map: to_map(e, inputs) for e in self._inputs})
        return {edge.tensor: from_map(edge, maps[edge.feature_map]) for edge in self._outputs}

    def close(self) -> None:
        self._loaded.close()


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
