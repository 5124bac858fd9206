"""The overlay as an engine for `Hybrid`. Building a model runs no kernel and opens no board."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from duolane.backends.base import BuildRequest, Device, Loading
from duolane.backends.opencl import cache, devices
from duolane.backends.opencl.runtime.driver import Driver, explained
from duolane.backends.overlay.design import OverlaySetup
from duolane.backends.overlay.program import Executable
from duolane.backends.overlay.runtime.engine import OverlayEngine, WrongBinary
from duolane.backends.overlay.runtime.folder import (
    ENGINE,
    PROGRAM,
    read_sealed,
    write_sealed,
)
from duolane.backends.overlay.runtime.ring import OverlayRing
from duolane.backends.overlay.runtime.runner import LoadedProgram, OverlayRunner
from duolane.backends.overlay.source import engine_source, revision
from duolane.models.errors import SetupError, UnsupportedModel

if TYPE_CHECKING:
    from duolane.backends.graph.ir import Graph
    from duolane.backends.graph.partition import Partition
    from duolane.backends.overlay.simulator import Simulator


class OverlayBackend:
    def __init__(self, device: Device, setup: OverlaySetup, cache_dir: Path) -> None:
        self._device, self._setup, self._cache_dir = device, setup, cache_dir
        self._engine: OverlayEngine | None = None

    @cached_property
    def fingerprint(self) -> str:
        setup = self._setup
        identity = (self._device.name, self._device.driver, setup.design, setup.schedule)
        digest = hashlib.sha256(repr((*identity, revision(), not setup.binary)).encode())
        for path in sorted(Path(__file__).parents[1].rglob("*.py")):  # the shared passes too
            digest.update(path.read_bytes())
        return digest.hexdigest()[:16]

    def divide(self, graph: "Graph", pinned: Collection[int]) -> "Partition":
        from duolane.backends.overlay.compiler.partition import divide_graph

        return divide_graph(graph, self._setup.design, pinned)

    def build_part(self, graph: "Graph", request: BuildRequest, folder: Path) -> tuple[int, int]:
        from duolane.backends.overlay.compiler.pipeline import compile_part

        # A single image has none to overlap with, and the stem would only slow it down.
        is_single = graph.shape(graph.inputs[0])[:1] == (1,)
        schedule = "latency" if is_single else self._setup.schedule
        executable = compile_part(graph, self._setup.design, schedule)
        write_sealed(folder / PROGRAM, self.fingerprint, msgspec.msgpack.encode(executable))
        if not self._setup.binary:
            write_sealed(folder / ENGINE, self.fingerprint, self.compile_engine())
        return len(executable.program.stream), executable.program.chip_bytes

    def tracer(self, graph: "Graph", source: Path) -> "Simulator":
        from duolane.backends.overlay.simulator import Simulator

        return Simulator(graph, self._setup.design)

    def compile_engine(self, engines: int = 1) -> bytes:
        """The engine's binary, or a ring's. It is the same for every model, so it is cached."""
        if engines > 1 and "cl_intel_channels" not in self._driver.device.extensions:
            raise SetupError(
                f"A ring needs Intel's channels, which {self._device.name} lacks. "
                "Intel's FPGA emulator has them: `make fpga-emulator` installs it."
            )
        return self._driver.compile(engine_source(self._setup.design, engines))

    def start_ring(self, engines: int) -> tuple[OverlayRing, OverlayEngine | None]:
        """A ring, and one engine to compare it with unless the ring's binary is prebuilt."""
        design, path = self._setup.design, self._setup.binary
        if path:
            with _reading(path):
                return OverlayRing(self._driver, path.read_bytes(), design, engines), None
        ring = OverlayRing(self._driver, self.compile_engine(engines), design, engines)
        return ring, self._start(self.compile_engine())

    def load_binary(self, path: Path) -> None:
        """Start a prebuilt engine. Raises SetupError unless it matches the setup."""
        with _reading(path):
            self._engine = OverlayEngine(self._driver, path.read_bytes(), self._setup.design)

    def load(self, source: Path) -> Loading:
        content = yield from read_sealed(source / PROGRAM, self.fingerprint)
        executable = msgspec.msgpack.decode(content, type=Executable)
        with explained("load the model"), ExitStack() as unfinished:
            if not self._engine and self._setup.binary:
                self.load_binary(self._setup.binary)
            if not self._engine:
                self._engine = self._start(
                    (yield from read_sealed(source / ENGINE, self.fingerprint))
                )
            loaded = LoadedProgram(self._engine, executable.program)
            unfinished.callback(loaded.close)
            yield from loaded.fill(executable.program.weights)
            unfinished.pop_all()
        return OverlayRunner(loaded, executable.inputs, executable.outputs)

    def _start(self, binary: bytes) -> OverlayEngine:
        try:
            return OverlayEngine(self._driver, binary, self._setup.design)
        except WrongBinary as error:
            raise UnsupportedModel(f"The overlay's cached binary {error}.") from error

    @cached_property
    def _driver(self) -> Driver:
        return Driver(devices.find(self._device), self._cache_dir / cache.PROGRAMS)


@contextmanager
def _reading(binary: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"The overlay binary {binary} cannot be read: {error.strerror}."
        ) from error
    except WrongBinary as error:
        raise SetupError(f"The overlay binary {binary} {error}.") from error
