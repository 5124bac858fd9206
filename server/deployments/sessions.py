"""A model's ONNX Runtime sessions: loading them into the workers, and timing them there."""

import asyncio

from duolane.models.processing.tensor_files import load_tensors
from duolane.models.spec import VARIABLE
from duolane.server.deployments.instance import Instance, powers_of_two_to
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.profiling import Profiler
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import Station, Stations


class Sessions:
    def __init__(self, stations: Stations, dispatcher: Dispatcher) -> None:
        self._stations = stations
        self._dispatcher = dispatcher

    async def fill_throughput_lane(self, model: LoadedModel) -> None:
        for station in self._stations.throughput:
            await self._add(model, model.throughput, station)

    async def fill_latency_lane(self, model: LoadedModel) -> None:
        """With the sessions that stand in for a plan, unless it has them."""
        for station in self._stations.latency:
            if all(instance.station is not station for instance in model.stand_ins):
                await self._add(model, model.stand_ins, station)

    async def time_again(self, model: LoadedModel) -> None:
        for instance in (*model.throughput, *model.stand_ins):
            await self._time(model, instance)

    async def _add(self, model: LoadedModel, lane: list[Instance], station: Station) -> None:
        if station.onnx_runtime is None:
            return
        runner = await station.process.load(station.onnx_runtime, model.file)
        instance = Instance(station, station.onnx_runtime, runner)
        try:
            await self._time(model, instance)
        except BaseException:
            instance.unload()
            raise
        lane.append(instance)
        model.forget_routes()

    async def _time(self, model: LoadedModel, instance: Instance) -> None:
        findings = model.findings
        twin = next((i for i in model.throughput if i.device == instance.device), instance)
        # The twin's costs hold, and timing batches in the latency lane would block tight requests.
        borrows = twin is not instance and instance.device.kind == "cpu"
        finds_sizes = twin is instance and findings.batching.enabled
        for path, guess_ns in zip(model.samples.values(), findings.sample_run_ns, strict=False):
            sample = await asyncio.to_thread(load_tensors, path)
            profiler = Profiler(self._dispatcher, model.id, instance, sample, guess_ns)
            if borrows:
                await profiler.run()
                continue
            sizes = powers_of_two_to(instance.max_rows)
            if finds_sizes:  # with the first sample
                sizes, finds_sizes = await profiler.find_sizes(model.max_batch), False
            if await profiler.profile(sizes):
                model.is_in_doubt = True
        if borrows:
            instance.take_costs_of(twin)


def has_variable_shapes(model: LoadedModel) -> bool:
    first_axis = 1 if model.findings.batching.enabled else 0
    return any(
        tensor.shape is None or VARIABLE in tensor.shape[first_axis:]
        for tensor in model.spec.inputs
    )
