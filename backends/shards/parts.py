"""A sharded model on disk, and the runner over its parts.

shards.json   what all ranks have in common
<rank>/       the plan of that rank, as the OpenCL engine writes any
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias, cast

import msgspec
import numpy as np

from duolane.backends.base import Loading, Runner
from duolane.backends.graph.packing.layout import PackedLayout
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.opencl.decoder.generator import PlanGenerator
from duolane.backends.opencl.decoder.table import LOGITS, Limits
from duolane.backends.opencl.plan import Plan
from duolane.backends.opencl.runtime.packed import PackedRunner
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.models.spec import Tensor, Tensors

Part: TypeAlias = PlanRunner

_MANIFEST = "shards.json"


@dataclass(frozen=True, slots=True)
class Manifest:
    packed: PackedLayout | None = None
    limits: Limits | None = None  # of a decoder
    logits: tuple[int, ...] = ()  # how many columns of a decoder's logits each rank gives

    def write(self, folder: Path) -> None:
        (folder / _MANIFEST).write_bytes(msgspec.json.encode(self))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=cls)


def part_folder(folder: Path, rank: int) -> Path:
    return folder / str(rank)


@dataclass(frozen=True, slots=True)
class PartLoader:
    engine: OpenCLBackend

    def load(self, folder: Path) -> Generator[None, None, Part]:
        runner = yield from self.engine.load(folder)
        assert isinstance(runner, PlanRunner)
        return runner


class Ranks(ABC):
    """All the parts, which together take a `PlanRunner`'s place."""

    def __init__(self, plan: Plan, manifest: Manifest) -> None:
        # It has no single kernel that could be run in place.
        self.plan = replace(plan, packed=manifest.packed, persistent=None)
        self.manifest = manifest

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors: ...

    @abstractmethod
    def close(self) -> None: ...

    def run_each(self, pieces: Iterable[Tensors]) -> list[Tensors]:
        return [*map(self.run, pieces)]

    def as_model(self) -> Runner:
        """A runner that takes the model's own inputs, or a generator's steps."""
        whole = cast(PlanRunner, self)
        if self.manifest.limits:
            return PlanGenerator(whole, self.manifest.limits)
        return PackedRunner(whole) if self.manifest.packed else self


class Lockstep(Ranks):
    """Runs all parts in this process, by turns. The builder checks a model so, without MPI."""

    def __init__(self, parts: Sequence[PlanRunner], manifest: Manifest) -> None:
        super().__init__(parts[0].plan, manifest)
        self._parts = parts

    def run(self, inputs: Tensors) -> Tensors:
        outputs: list[Tensors] = []

        def run(part: PlanRunner) -> Generator[Tensor, None, None]:
            outputs.append((yield from part.run_part(inputs)))

        for partial_sums in zip(*map(run, self._parts), strict=True):
            with np.errstate(all="ignore"):  # rows that only fill a tile hold anything
                total = np.sum(partial_sums, axis=0)
            for each in partial_sums:
                each[...] = total
        if self.manifest.logits:
            pieces = zip(outputs, self.manifest.logits, strict=True)
            return {LOGITS: np.hstack([each[LOGITS][:, :words] for each, words in pieces])}
        return outputs[0]

    def close(self) -> None:
        for part in self._parts:
            part.close()


class LockstepBackend:
    def __init__(self, engines: Sequence[OpenCLBackend]) -> None:
        self._engines = engines

    def load(self, source: Path) -> Loading:
        parts = []
        with ExitStack() as unfinished:
            for rank, engine in enumerate(self._engines):
                parts.append((yield from PartLoader(engine).load(part_folder(source, rank))))
                unfinished.callback(parts[-1].close)
            unfinished.pop_all()
        return Lockstep(parts, Manifest.read(source)).as_model()
