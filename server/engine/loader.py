"""From a stored file to a deployment that is warm in both lanes, and back."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from duolane.models.errors import BadConfig, UnsupportedModel
from duolane.models.processing.tensor_files import DamagedFile, load_tensors
from duolane.models.registry import Contents, Registry
from duolane.models.spec import VARIABLE, Tensors
from duolane.server.config import Settings
from duolane.server.engine.build_cache import BuildCache
from duolane.server.engine.builder import Builder, Urgency
from duolane.server.engine.deployment import Deployment
from duolane.server.engine.dispatcher import Dispatcher
from duolane.server.engine.instance import Instance
from duolane.server.engine.job_messages import Examine, Findings
from duolane.server.engine.planner import Planner
from duolane.server.engine.profiling import Profiler
from duolane.server.engine.stations import Station, Stations

# Only these parts of a config change what examining finds.
_EXAMINED = {"batching", "shapes", "image", "host_nodes"}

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
        settings: Settings,
    ) -> None:
        self._registry = registry
        self._stations = stations
        self._dispatcher = dispatcher
        self._builder = builder
        self._cache = cache
        self._planner = planner
        self._settings = settings

    async def load(self, label: str, contents: Contents) -> Deployment:
        config = contents.config
        if config.backends.throughput == "opencl":
            raise BadConfig(
                "OpenCL runs one row at a time, so it cannot serve the throughput lane. "
                "Set backends.throughput to auto or onnxruntime."
            )
        file = self._registry.path(contents.file)
        job = Examine(
            str(file),
            config.model_dump_json(include=_EXAMINED, exclude_defaults=True),
            str(self._registry.path(contents.samples)) if contents.samples else None,
        )
        folder = self._cache.folder(job)
        self._cache.hold(folder)
        try:
            findings, samples = await self._examine(job, folder)
            deployment = Deployment(label, file, config, findings, self._cache, self._settings)
            deployment.hold(folder)
        finally:
            self._cache.release(folder)
        for path, sample in samples.items():
            deployment.samples[tuple(sample[t.name].shape for t in findings.spec.inputs)] = path
        try:
            await self._fill(deployment, list(samples.values()))
        except BaseException:
            await self.unload(deployment)
            raise
        return deployment

    async def unload(self, deployment: Deployment) -> None:
        await deployment.close()
        self._dispatcher.forget(deployment.id)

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

    async def _fill(self, deployment: Deployment, samples: Sequence[Tensors]) -> None:
        for station in self._stations.throughput:
            await self._add_session(deployment, deployment.throughput, station, samples)

        wanted = deployment.config.backends.latency
        deployment.no_plans = self._why_no_plans(deployment)
        if deployment.no_plans is None:
            for signature in deployment.samples:
                await self._planner.prepare(deployment, signature, Urgency.UPLOAD)
        reason = deployment.no_plans or next(iter(deployment.declined.values()), None)
        if reason and wanted == "opencl":
            raise UnsupportedModel(f"{reason} Set backends.latency to auto or onnxruntime.")
        if reason or _has_variable_shapes(deployment):
            for station in self._stations.latency:
                await self._add_session(deployment, deployment.stand_ins, station, samples)

    def _why_no_plans(self, deployment: Deployment) -> str | None:
        if deployment.config.backends.latency == "onnxruntime":
            return "The config sets backends.latency to onnxruntime."
        if not self._stations.opencl.chosen:
            return " ".join(self._stations.opencl.notes)
        if not deployment.samples:
            return (
                "No input could be made up to check a plan with, so upload `samples`. "
                f"{deployment.findings.sample_failure}"
            )
        return None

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
        for sample, guess_ns in zip(samples, findings.sample_run_ns, strict=True):
            profiler = Profiler(self._dispatcher, deployment.id, instance, sample, guess_ns)
            sizes = instance.timed_sizes()
            if findings.batching.enabled and not instance.profiles:
                sizes = await profiler.find_sizes(deployment.config.max_batch)
            await profiler.profile(sizes)


def _has_variable_shapes(deployment: Deployment) -> bool:
    first_axis = 1 if deployment.findings.batching.enabled else 0
    return any(
        tensor.shape is None or VARIABLE in tensor.shape[first_axis:]
        for tensor in deployment.spec.inputs
    )
