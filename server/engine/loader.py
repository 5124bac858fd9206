"""From a stored file to a deployment that is warm in both lanes, and back."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeAlias

from duolane.backends.catalog import ONNX_RUNTIME, OPENCL, OVERLAY
from duolane.models.bundle import TOKENIZER
from duolane.models.errors import BadConfig, UnsupportedModel
from duolane.models.processing.tensor_files import DamagedFile, load_tensors
from duolane.models.processing.text import Tokenizer
from duolane.models.registry import Contents, Registry
from duolane.models.spec import VARIABLE, Tensors
from duolane.server.config import Settings
from duolane.server.engine.build_cache import BuildCache
from duolane.server.engine.builder import Builder, Urgency, read_result
from duolane.server.engine.deployment import Deployment
from duolane.server.engine.dispatcher import Dispatcher
from duolane.server.engine.instance import Instance
from duolane.server.engine.job_messages import Examine, Findings, Link, Linked
from duolane.server.engine.planner import Planner
from duolane.server.engine.profiling import Profiler
from duolane.server.engine.residency import Residency
from duolane.server.engine.workers.stations import Station, Stations

# Only these parts of a config change what examining finds.
_EXAMINED = {"batching", "shapes", "image", "text", "host_nodes", "reshape", "outputs"}

LANES = 2  # each has its own copy of the weights

Report: TypeAlias = Callable[[str], None]  # is told each step as it begins

log = logging.getLogger(__name__)


class Loader:
    def __init__(
        self,
        registry: Registry,
        stations: Stations,
        dispatcher: Dispatcher,
        builder: Builder,
        cache: BuildCache,
        planner: Planner,
        residency: Residency,
        settings: Settings,
    ) -> None:
        self._registry = registry
        self._stations = stations
        self._dispatcher = dispatcher
        self._builder = builder
        self._cache = cache
        self._planner = planner
        self._residency = residency
        self._settings = settings

    async def load(
        self, label: str, contents: Contents, report: Report = lambda step: None
    ) -> Deployment:
        config = contents.config
        if config.backends.throughput == "opencl":
            raise BadConfig(
                "OpenCL runs one row at a time, so it cannot serve the throughput lane. "
                "Set backends.throughput to auto or onnxruntime."
            )
        report("checking the model")
        with ExitStack() as holds:
            file = await self._model_file(contents, holds)
            vocabulary = self._tokenizer(contents)
            job = Examine(
                str(file),
                config.model_dump_json(include=_EXAMINED, exclude_defaults=True),
                str(self._registry.path(contents.samples)) if contents.samples else None,
                str(vocabulary) if vocabulary else None,
                run_timeout_s=self._settings.run_timeout_s,
            )
            folder = self._hold(job, holds)
            findings, samples = await self._examine(job, folder)
            file = folder / findings.adapted if findings.adapted else file
            tokenizer = await asyncio.to_thread(Tokenizer, vocabulary) if vocabulary else None
            deployment = Deployment(
                label, file, config, findings, self._cache, self._settings, tokenizer
            )
            deployment.hold(folder)
            if contents.companions:
                deployment.hold(file.parent)
        for path, sample in samples.items():
            deployment.samples[tuple(sample[t.name].shape for t in findings.spec.inputs)] = path
        try:
            await self._residency.make_room(LANES * file.stat().st_size)
            await self._fill(deployment, list(samples.values()), report)
            await self._residency.admit(deployment)
        except BaseException:
            await self.unload(deployment)
            raise
        return deployment

    async def unload(self, deployment: Deployment) -> None:
        self._residency.forget(deployment)
        await deployment.close()
        self._residency.forget(deployment)  # a request may have woken it while it drained
        while deployment.variants:
            await self.unload(deployment.variants.popitem()[1])
        self._dispatcher.forget(deployment.id)

    def _tokenizer(self, contents: Contents) -> Path | None:
        blob = contents.companions.get(TOKENIZER)
        return self._registry.path(blob) if blob else None

    async def _model_file(self, contents: Contents, holds: ExitStack) -> Path:
        """What the engines open. Its name is a hash of all the files, and so keys every build."""
        file = self._registry.path(contents.file)
        if not contents.companions:
            return file
        companions = {key: str(self._registry.path(b)) for key, b in contents.companions.items()}
        job = Link(str(file), companions, contents.digest)
        folder = self._hold(job, holds)
        if (linked := read_result(folder, Linked)) and not _is_whole(folder, linked):
            log.warning("Linking a model again: its cached files are damaged.")
            self._cache.discard(folder)
        await self._builder.run(job, folder, Linked)
        return folder / job.digest

    def _hold(self, job: Link | Examine, holds: ExitStack) -> Path:
        folder = self._cache.folder(job)
        self._cache.hold(folder)
        holds.callback(self._cache.release, folder)
        return folder

    async def _examine(self, job: Examine, folder: Path) -> tuple[Findings, dict[Path, Tensors]]:
        async def attempt() -> tuple[Findings, dict[Path, Tensors]]:
            findings = await self._builder.run(job, folder, Findings)
            paths = [folder / f"sample-{i}.npz" for i in range(len(findings.sample_run_ns))]
            return findings, {path: await asyncio.to_thread(load_tensors, path) for path in paths}

        try:
            return await attempt()
        except DamagedFile:
            log.warning("Examining a model again: its cached samples are damaged.")
            self._cache.discard(folder)
            return await attempt()

    async def _fill(
        self, deployment: Deployment, samples: Sequence[Tensors], report: Report
    ) -> None:
        report("warming the throughput lane")
        for station in self._stations.throughput:
            await self._add_session(deployment, deployment.throughput, station, samples)

        report("preparing the latency lane")
        reason = await self._prepare_plans(deployment)
        if reason and deployment.config.backends.latency in (OPENCL, OVERLAY):
            raise UnsupportedModel(f"{reason} Set backends.latency to auto or onnxruntime.")
        if reason or _has_variable_shapes(deployment) or deployment.spec.optional_inputs:
            for station in self._stations.latency:
                await self._add_session(deployment, deployment.stand_ins, station, samples)

    async def _prepare_plans(self, deployment: Deployment) -> str | None:
        """With the first compiler that takes the model. Returns why a shape has no plan."""
        for stations in self._compilers(deployment):
            deployment.compilers = stations
            deployment.declined.clear()
            for signature in deployment.samples:
                await self._planner.prepare(deployment, signature, Urgency.UPLOAD)
            if deployment.plans:
                break
        if not deployment.compilers:
            deployment.no_plans = self._why_no_plans(deployment)
        return deployment.no_plans or next(iter(deployment.declined.values()), None)

    def _compilers(self, deployment: Deployment) -> list[Sequence[Station]]:
        stations, wanted = self._stations, deployment.config.backends.latency
        kernels = [station for station in stations.latency if station.opencl]
        boards = [each for each in stations.overlays if each.opencl in stations.overlay.preferred]
        choices: dict[str, list[Sequence[Station]]] = {
            "auto": [boards, kernels] if deployment.precision == "int8" else [kernels],
            OPENCL: [kernels],
            OVERLAY: [stations.overlays],
        }
        return [each for each in choices.get(wanted, ()) if each and deployment.samples]

    def _why_no_plans(self, deployment: Deployment) -> str:
        wanted = deployment.config.backends.latency
        survey = self._stations.overlay if wanted == OVERLAY else self._stations.opencl
        if wanted == ONNX_RUNTIME:
            return "The config sets backends.latency to onnxruntime."
        if not survey.chosen:
            return " ".join(survey.notes)
        return (
            "No input could be made up to check a plan with, so upload `samples`. "
            f"{deployment.findings.sample_failure}"
        )

    async def _add_session(
        self,
        deployment: Deployment,
        lane: list[Instance],
        station: Station,
        samples: Sequence[Tensors],
    ) -> None:
        if station.onnx_runtime is None:
            return
        runner = await station.process.load(station.onnx_runtime, deployment.file)
        lane.append(instance := Instance(station, station.onnx_runtime, runner))
        findings = deployment.findings
        twin = next((i for i in deployment.throughput if i.device == instance.device), instance)
        for sample, guess_ns in zip(samples, findings.sample_run_ns, strict=True):
            profiler = Profiler(self._dispatcher, deployment.id, instance, sample, guess_ns)
            if twin is not instance and instance.device.kind == "cpu":
                # Its twin's costs hold, and timing batches here would block tight requests.
                instance.sizes, instance.profiles = twin.sizes, twin.profiles
                await profiler.run()
            elif twin is instance and findings.batching.enabled and not instance.profiles:
                await profiler.profile(await profiler.find_sizes(deployment.config.max_batch))
            else:
                await profiler.profile(instance.timed_sizes())


def _is_whole(folder: Path, linked: Linked) -> bool:
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    return linked.sizes.items() <= sizes.items()


def _has_variable_shapes(deployment: Deployment) -> bool:
    first_axis = 1 if deployment.findings.batching.enabled else 0
    return any(
        tensor.shape is None or VARIABLE in tensor.shape[first_axis:]
        for tensor in deployment.spec.inputs
    )
