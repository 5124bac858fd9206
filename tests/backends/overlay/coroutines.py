"""A ring's real source, built by the C compiler with channels.h, for drivers without channels."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from duolane.backends.overlay import isa
from duolane.backends.overlay.isa import Unit
from duolane.backends.overlay.source import engine_source, kernel_name, name_in_ring


class Stuck(Exception):
    """A kernel waits for ever, or a word is left in a channel."""


def build(design, engines, folder):
    header, library = Path(__file__).with_name("channels.h"), folder / "ring.so"
    flags = ("-O1", "-w", "-shared", "-fPIC", "-fsigned-char", "-include", header, "-xc")
    source = engine_source(design, engines).encode()
    subprocess.run(["cc", *flags, "-", "-o", library], input=source, check=True)
    return ctypes.CDLL(str(library))


class CoroutineRing:
    """Runs as `OverlayRing` does."""

    def __init__(self, library, depth, seed=0):
        self._library, self._depth, self._seed = library, depth, seed

    def run(self, programs, inputs):
        buffers = []
        for engine, program in enumerate(programs):
            card = np.zeros(program.images * program.frame_bytes, np.uint8)
            for name, view in program.inputs.items():
                _values(program, card, view)[...] = inputs[name]
            buffers.append((isa.encode(program.stream), np.frombuffer(program.weights, "b"), card))
            addresses, count = [each.ctypes.data for each in buffers[-1]], len(program.stream)
            for unit in Unit:
                self._launch(kernel_name(unit), engine, *addresses, count)
            self._launch("all_reduce", engine, addresses[0], count)
            self._launch("core", engine, count)
        if self._library.run_all(self._depth, self._seed):
            raise Stuck
        return [
            {name: _values(program, card, view) for name, view in program.outputs.items()}
            for program, (_, _, card) in zip(programs, buffers, strict=True)
        ]

    def _launch(self, name, engine, *arguments):
        kernel = self._library[name_in_ring(name, engine)]
        self._library.launch(kernel, (ctypes.c_ssize_t * 4)(*arguments))


def _values(program, card, view):
    strides = (program.frame_bytes, view.line, view.pixel, 1)
    return np.ndarray((program.images, *view.shape), np.uint8, card, view.address, strides)
