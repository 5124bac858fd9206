"""Runs a model on an OpenCL device, and on ONNX Runtime the nodes that the device cannot run.

A model that runs wholly on the device builds into the engine's own folder. Any other builds into:

parts.json   the parts, in running order
<n>/         part n, if it runs on the device: the engine's folder
<n>.onnx     part n, if it runs on the host

A folder may also have one of these, which let plans for fixed shapes serve others:

lengths.json   a plan for each of a few lengths, each in the folder of that name
pictures.json  the sizes of picture that the plan serves by running on tiles

A serving process only loads, so onnx, the compiler and ONNX Runtime are imported where needed.
"""

import hashlib
import zlib
from collections.abc import Collection, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar, cast

import msgspec

from duolane.backends.base import Backend, BuildReport, BuildRequest, Device, Loading, Runner
from duolane.backends.graph.tiling.sizes import PictureSizes
from duolane.backends.graph.tiling.stitching import AnySizeRunner
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.sequences import Packing, PaddedRunner
from duolane.models.errors import BadInput, BadModel, UnsupportedModel
from duolane.models.spec import Shapes, Tensors

if TYPE_CHECKING:
    from duolane.backends.graph.ir import Graph
    from duolane.backends.graph.partition import Partition

_MANIFEST, _LENGTHS, _PICTURES = "parts.json", "lengths.json", "pictures.json"


class TracingRunner(Runner, Protocol):
    """A runner that can also return intermediate tensors, so that each layer can be checked."""

    @property
    def layers(self) -> Sequence[str]:
        """The tensors that `trace` can return. Some have names that the compiler made up."""

    def trace(self, inputs: Tensors, names: Collection[str]) -> Tensors:
        """The outputs, and the layers among `names`. Quantized ones are unsigned bytes."""


class DeviceEngine(Backend, Protocol):
    """The engine that builds and runs a model's device parts: OpenCL or the overlay."""

    @property
    def fingerprint(self) -> str: ...

    def divide(self, graph: "Graph", pinned: Collection[int]) -> "Partition":
        """`pinned` are the positions, in the model, of nodes that must stay on the host."""

    def build_part(self, graph: "Graph", request: BuildRequest, folder: Path) -> tuple[int, int]:
        """Fill `folder` for `load`. Returns the part's kernels and its bytes of intermediates."""

    def tracer(self, graph: "Graph", source: Path) -> TracingRunner:
        """A runner, for use in the builder process, of the part that was built into `source`."""


EngineT = TypeVar("EngineT", bound=DeviceEngine)


@dataclass(frozen=True, slots=True)
class Stage:
    """One part of a partitioned model, as the manifest lists it."""

    on_device: bool
    inputs: tuple[str, ...]
    checksum: int = 0  # of a host part's file; the engine checks its own folders


@dataclass(frozen=True, slots=True)
class Manifest:
    fingerprint: str
    shapes: Shapes
    outputs: tuple[str, ...]
    stages: tuple[Stage, ...]


class HybridRunner:
    """Runs a partitioned model's parts in order, and passes tensors between them."""

    def __init__(self, manifest: Manifest, runners: Sequence[Runner]) -> None:
        self.manifest = manifest
        self.runners = runners  # one for each of the manifest's stages

    def run(self, inputs: Tensors) -> Tensors:
        # Checked here because no part need read an input whose shape was folded into constants.
        for name, shape in self.manifest.shapes.items():
            if name not in inputs or inputs[name].shape != shape:
                raise BadInput(f"This plan needs the input {name!r} in the shape {shape}.")
        values = dict(inputs)
        for stage, runner in zip(self.manifest.stages, self.runners, strict=True):
            values.update(runner.run({name: values[name] for name in stage.inputs}))
        return {
            name: inputs[name].copy() if name in inputs else values[name]
            for name in self.manifest.outputs
        }

    def close(self) -> None:
        for runner in self.runners:
            runner.close()


class HybridTracer(HybridRunner):
    @property
    def layers(self) -> list[str]:
        stages = zip(self.manifest.stages, self.runners, strict=True)
        return [
            n for stage, part in stages if stage.on_device for n in cast(TracingRunner, part).layers
        ]

    def trace(self, inputs: Tensors, names: Collection[str]) -> Tensors:
        """Tensors that pass from one part to another can be named too."""
        values = dict(inputs)
        for stage, part in zip(self.manifest.stages, self.runners, strict=True):
            given = {name: values[name] for name in stage.inputs}
            values |= (
                cast(TracingRunner, part).trace(given, names)
                if stage.on_device
                else part.run(given)
            )
        return {name: values[name] for name in (*self.manifest.outputs, *values.keys() & names)}


class Hybrid(Generic[EngineT]):
    """A `Compiler` that gives `engine` the nodes that it can run, and ONNX Runtime the others."""

    def __init__(self, engine: EngineT, threads: int) -> None:
        self.engine = engine
        self._threads = threads

    @cached_property
    def fingerprint(self) -> str:
        identity = self.engine.fingerprint.encode() + Path(__file__).read_bytes()
        return hashlib.sha256(identity).hexdigest()[:16]

    def build(self, request: BuildRequest, folder: Path) -> BuildReport:
        from duolane.backends.graph.exporter import export_part, pinned_nodes
        from duolane.backends.graph.importer import import_model
        from duolane.backends.graph.partition import summarize
        from duolane.backends.ort.output_types import output_types
        from duolane.models.onnx_file import read_whole_model

        model = read_whole_model(request.model)
        graph = import_model(model, request.shapes, output_types)
        divided = self.engine.divide(graph, pinned_nodes(model, request.host_nodes))
        share = _share(request, sum(part.on_device for part in divided.parts))
        stages, sizes = [], []
        for number, part in enumerate(divided.parts):
            stage = Stage(part.on_device, part.graph.inputs)
            if part.on_device:
                place = folder / str(number) if divided.reasons else folder
                place.mkdir(exist_ok=True)
                earlier = request.earlier and request.earlier / place.relative_to(folder)
                own = replace(share, earlier=earlier)
                sizes.append(self.engine.build_part(part.graph, own, place))
            else:
                content = export_part(part.graph, model).SerializeToString()
                self._open(content).close()  # so that a part which cannot load fails the build
                (folder / f"{number}.onnx").write_bytes(content)
                stage = replace(stage, checksum=zlib.crc32(content))
            stages.append(stage)
        if divided.reasons:
            shapes = {name: graph.shape(name) for name in graph.inputs}
            manifest = Manifest(self.fingerprint, shapes, graph.outputs, tuple(stages))
            (folder / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
        return BuildReport(
            nodes_on_device=len(model.graph.node) - len(divided.reasons),
            nodes_on_host=len(divided.reasons),
            host_reasons=summarize(divided.reasons),
            kernels=sum(kernels for kernels, _ in sizes),
            activation_bytes=sum(size_bytes for _, size_bytes in sizes),
        )

    def load(self, source: Path) -> Loading:
        if (source / _LENGTHS).exists():
            return self._load_lengths(source)
        return self._load_tile(source) if (source / _PICTURES).exists() else self._load_one(source)

    def _load_lengths(self, folder: Path) -> Loading:
        lengths, packing = msgspec.json.decode(
            _read(folder / _LENGTHS), type=tuple[list[int], Packing]
        )
        runners = {}
        with ExitStack() as unfinished:
            for length in lengths:
                runners[length] = yield from self._load_one(folder / str(length))
                unfinished.callback(runners[length].close)
            unfinished.pop_all()
        return PaddedRunner(runners, packing)

    def _load_tile(self, folder: Path) -> Loading:
        sizes = msgspec.json.decode(_read(folder / _PICTURES), type=PictureSizes)
        return AnySizeRunner((yield from self._load_one(folder)), sizes)

    def _load_one(self, source: Path) -> Loading:
        if not (source / _MANIFEST).exists():
            return self.engine.load(source)
        return self._load_parts(source)

    def tracer(self, divided: "Partition", source: Path) -> TracingRunner:
        """A tracing runner for what `build` wrote to `source`, given the same partition."""
        if not divided.reasons:
            return self.engine.tracer(divided.parts[0].graph, source)
        manifest = msgspec.json.decode(_read(source / _MANIFEST), type=Manifest)
        runners: list[Runner] = [
            self.engine.tracer(part.graph, source / str(number))
            if part.on_device
            else self._open(_read(source / f"{number}.onnx"))
            for number, part in enumerate(divided.parts)
        ]
        return HybridTracer(manifest, runners)

    def _load_parts(self, folder: Path) -> Generator[None, None, HybridRunner]:
        try:
            manifest = msgspec.json.decode(_read(folder / _MANIFEST), type=Manifest)
        except msgspec.DecodeError as error:
            raise _damaged(_MANIFEST) from error
        if manifest.fingerprint != self.fingerprint:
            raise UnsupportedModel("The plan was built for another device, driver or compiler.")
        runners = []
        with ExitStack() as unfinished:
            for number, stage in enumerate(manifest.stages):
                if stage.on_device:
                    runners.append((yield from self.engine.load(folder / str(number))))
                else:
                    runners.append(self._open(_read(folder / f"{number}.onnx", stage.checksum)))
                unfinished.callback(runners[-1].close)
                yield
            unfinished.pop_all()
        return HybridRunner(manifest, runners)

    def _open(self, part: bytes) -> Runner:
        from duolane.backends.ort.cpu import SessionRunner
        from duolane.backends.ort.session import open_session

        try:
            return SessionRunner(open_session(part, self._threads))
        except BadModel as error:
            raise UnsupportedModel(f"A part that was left to the host failed. {error}") from error


class HybridBackend(Hybrid[OpenCLBackend]):
    """`Hybrid` with the OpenCL engine, which compiles kernels for each model."""

    def __init__(self, device: Device, *, threads: int, cache_dir: Path) -> None:
        super().__init__(OpenCLBackend(device, threads=threads, cache_dir=cache_dir), threads)


def serve_lengths(folder: Path, lengths: Sequence[int], packing: Packing) -> None:
    """Make `load` give one runner over the plans that were built in these subfolders."""
    (folder / _LENGTHS).write_bytes(msgspec.json.encode((lengths, packing)))


def serve_pictures(folder: Path, sizes: PictureSizes | None) -> None:
    """Make `load` give a runner for these sizes, or with None only for the plan's own."""
    if sizes:
        (folder / _PICTURES).write_bytes(msgspec.json.encode(sizes))
    else:
        (folder / _PICTURES).unlink()


def _share(request: BuildRequest, parts: int) -> BuildRequest:
    """The request with its memory and tuning budgets divided evenly among the device parts."""
    budget = request.memory_budget_bytes
    return replace(
        request,
        memory_budget_bytes=budget and max(1, budget // parts),
        tune_s=request.tune_s / parts,
    )


def _read(path: Path, checksum: int | None = None) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _damaged(path.name) from error
    if checksum not in (None, zlib.crc32(content)):
        raise _damaged(path.name)
    return content


def _damaged(name: str) -> UnsupportedModel:
    return UnsupportedModel(f"The built plan is damaged: {name} is not as it was written.")
