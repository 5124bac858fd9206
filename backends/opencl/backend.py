"""The OpenCL engine behind the server's `Compiler` interface."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from duolane.backends.base import BuildReport, BuildRequest, Device, Loading, load_now
from duolane.backends.opencl import cache, devices
from duolane.backends.opencl.devices import processor_flags
from duolane.backends.opencl.dots import DOTS
from duolane.backends.opencl.plan import FP16, HALF_FLAGS
from duolane.backends.opencl.runtime.driver import Driver
from duolane.backends.opencl.runtime.folder import load_folder
from duolane.backends.opencl.runtime.packed import PackedRunner
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.backends.opencl.runtime.tiles import TiledRunner

if TYPE_CHECKING:
    from duolane.backends.graph.ir import Graph
    from duolane.backends.graph.partition import Partition
    from duolane.backends.opencl.builder import PlanBuilder


class OpenCLBackend:
    def __init__(self, device: Device, *, threads: int, cache_dir: Path) -> None:
        handle = devices.find(device)
        listed = {*handle.extensions.split(), *processor_flags()}
        abilities = tuple(
            sorted(listed & {FP16, *HALF_FLAGS, *(n for dot in DOTS.values() for n in dot.needs)})
        )
        is_gpu = device.kind == "gpu"
        target = devices.gpu_target(handle) if is_gpu else devices.target_of(handle, threads)
        self.target = replace(target, abilities=abilities)
        self.driver = Driver(handle, cache_dir / cache.PROGRAMS, is_gpu)
        self._cache_dir = cache_dir

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.driver.identity} {self.target}".encode())
        # The compiler's source is hashed, since a version number could be left unchanged.
        for path in source_files():
            digest.update(path.read_bytes())
        return digest.hexdigest()[:16]

    @property
    def builder(self) -> "PlanBuilder":
        # Imported here, so that a serving process never pays for the compiler or for onnx.
        from duolane.backends.opencl.builder import PlanBuilder

        cache.trim(self._cache_dir)
        return PlanBuilder(self.driver, self.target, self.fingerprint, self._cache_dir)

    def build(self, request: BuildRequest, folder: Path) -> BuildReport:
        return self.builder.build(request, folder)

    def divide(self, graph: "Graph", pinned: Collection[int]) -> "Partition":
        from duolane.backends.opencl.compiler.families import partition

        return partition(graph, self.target, pinned)

    def build_part(self, graph: "Graph", request: BuildRequest, folder: Path) -> tuple[int, int]:
        plan = self.builder.build_graph(graph, request, folder).plan
        return len(plan.launches), plan.activation_bytes

    def tracer(self, graph: "Graph", source: Path) -> PlanRunner | TiledRunner | PackedRunner:
        runner = load_now(self, source)
        assert isinstance(runner, PlanRunner | TiledRunner | PackedRunner)
        return runner

    def load(self, source: Path) -> Loading:
        return load_folder(source, self.driver, self.fingerprint)


def source_files() -> list[Path]:
    """Every file that decides what a built plan contains."""
    backends = Path(__file__).parents[1]
    paths = (path for folder in ("graph", "opencl") for path in (backends / folder).rglob("*"))
    return sorted(path for path in paths if path.suffix in (".py", ".cl"))
