"""A model's ONNX Runtime sessions: loading them into the workers, and timing them there."""

import asyncio

from duolane.models.processing.tensor_files import load_tensors
from duolane.models.spec import VARIABLE
from duolane.server.deployments.instance import Instance, powers_of_two_to
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.profiling import Profiler
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import WorkerHandle, WorkerPool


class SessionLoader:
    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher) -> None:
        self._pool = pool
        self._dispatcher = dispatcher

    async def fill_throughput_lane(self, model: LoadedModel) -> None:
        for handle in self._pool.throughput:
            await self._add(model, model.throughput, handle)

    async def fill_latency_lane(self, model: LoadedModel) -> None:
        """Load the latency lane's fallback sessions, unless they are loaded."""
        for handle in self._pool.latency:
            if all(instance.handle is not handle for instance in model.fallbacks):
                await self._add(model, model.fallbacks, handle)

    async def time_again(self, model: LoadedModel) -> None:
        for instance in (*model.throughput, *model.fallbacks):
            await self._time(model, instance)

    async def _add(self, model: LoadedModel, lane: list[Instance], handle: WorkerHandle) -> None:
        if handle.session_device is None:
            return
        runner = await handle.process.load(handle.session_device, model.facts.file)
        instance = Instance(handle, handle.session_device, runner)
        try:
            await self._time(model, instance)
        except BaseException:
            instance.unload()
            raise
        lane.append(instance)
        model.routes.clear()

    async def _time(self, model: LoadedModel, instance: Instance) -> None:
        findings = model.facts.findings
        twin = next((i for i in model.throughput if i.device == instance.device), instance)
        # Reuse the throughput lane's timings: timing batches here would block tight requests.
        borrows = twin is not instance and instance.device.kind == "cpu"
        finds_sizes = twin is instance and findings.batching.enabled
        for path, guess_ns in zip(
            model.facts.samples.values(), findings.sample_run_ns, strict=False
        ):
            sample = await asyncio.to_thread(load_tensors, path)
            profiler = Profiler(self._dispatcher, model.id, instance, sample, guess_ns)
            if borrows:
                await profiler.run()
                continue
            sizes = powers_of_two_to(instance.max_rows)
            if finds_sizes:  # with the first sample
                sizes, finds_sizes = await profiler.find_sizes(model.max_batch), False
            if await profiler.profile(sizes):
                model.doubt_costs()
        if borrows:
            instance.take_costs_of(twin)


def has_variable_shapes(model: LoadedModel) -> bool:
    first_axis = 1 if model.facts.findings.batching.enabled else 0
    return any(
        tensor.shape is None or VARIABLE in tensor.shape[first_axis:]
        for tensor in model.facts.spec.inputs
    )
