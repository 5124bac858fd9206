"""One program, resident on the card."""

from collections.abc import Iterator

import numpy as np

from duolane.backends.overlay import isa
from duolane.backends.overlay.isa import View
from duolane.backends.overlay.program import Program
from duolane.backends.overlay.runtime.engine import Buffers, Engine, aligned
from duolane.models.spec import Tensor, Tensors

_CHUNK_BYTES = 2 << 20  # a few milliseconds of copying


class Resident:
    def __init__(self, engine: Engine, program: Program) -> None:
        self._engine = engine
        self._stream = program.stream
        self._images, self._frame_bytes = program.images, program.frame_bytes
        self._inputs, self._outputs = program.inputs, program.outputs
        self._mirror = aligned(program.images * program.frame_bytes)
        sizes = (isa.encode(program.stream).nbytes, len(program.weights), self._mirror.nbytes)
        self._buffers = Buffers(*map(engine.allocate, sizes))

    def fill(self, weights: bytes) -> Iterator[None]:
        """Send the instructions and the weights, in short steps."""
        staging = aligned(_CHUNK_BYTES)
        for buffer, content in (
            (self._buffers.stream, isa.encode(self._stream).tobytes()),
            (self._buffers.weights, weights),
        ):
            for start in range(0, len(content), _CHUNK_BYTES):
                chunk = np.frombuffer(content, np.uint8)[start : start + _CHUNK_BYTES]
                staging[: len(chunk)] = chunk
                self._engine.write(buffer, staging[: len(chunk)], start)
                yield

    def run(self, inputs: Tensors) -> Tensors:
        """Inputs and outputs are uint8 [images, height, width, channels]."""
        for name, view in self._inputs.items():
            self._values(view)[...] = inputs[name]
            for span in self._spans(view):
                self._engine.write(self._buffers.card, self._mirror[span], span.start)
        self._engine.execute(self._stream, self._buffers)
        for view in self._outputs.values():
            for span in self._spans(view):
                self._engine.read(self._buffers.card, self._mirror[span], span.start)
        return {name: self._values(view).copy() for name, view in self._outputs.items()}

    def close(self) -> None:
        for buffer in (self._buffers.stream, self._buffers.weights, self._buffers.card):
            buffer.release()

    def _values(self, view: View) -> Tensor:
        strides = (self._frame_bytes, view.line, view.pixel, 1)
        return np.ndarray(
            (self._images, *view.shape), np.uint8, self._mirror, view.address, strides
        )

    def _spans(self, view: View) -> Iterator[slice]:
        for frame in range(0, self._mirror.nbytes, self._frame_bytes):
            yield slice(frame + view.address, frame + view.end)
