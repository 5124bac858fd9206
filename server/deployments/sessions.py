"""A model's ONNX Runtime sessions: loading them into the workers, and timing them there."""

import asyncio

from duolane.models.processing.tensor_files import load_tensors
from duolane.server.deployments.instance import Instance, Profile, count_elements, powers_of_two_to
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.profiling import Profiler, TokenProfiler
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import WorkerHandle, WorkerPool
from duolane.server.execution.workers.messages import WarmUp

UNTIMED_DOUBT = 4  # of a session whose only run was in the builder


class SessionLoader:
    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher) -> None:
        self._pool = pool
        self._dispatcher = dispatcher

    async def fill_throughput_lane(self, model: LoadedModel) -> None:
        for handle in self._pool.throughput:
            await self._add(model, model.throughput, handle)

    async def fill_latency_lane(self, model: LoadedModel) -> None:
        """Load the latency lane's fallback sessions, unless they are loaded or on standby."""
        for handle in self._pool.latency:
            if all(instance.handle is not handle for instance in model.fallbacks):
                await self._add(model, model.fallbacks, handle)

    def stand_by(self, model: LoadedModel) -> None:
        """Give a language model sessions that are loaded only if a caller sends it tensors."""
        pool, facts = self._pool, model.facts
        for lane, handles in ((model.throughput, pool.throughput), (model.fallbacks, pool.latency)):
            for handle in handles:
                if device := handle.session_device:
                    runner = handle.process.register(device, facts.file)
                    lane.append(session := Instance(handle, device, runner, is_standby=True))
                    for shapes, ns in zip(
                        facts.samples, facts.findings.sample_run_ns, strict=False
                    ):
                        session.set_profile(
                            count_elements(shapes), Profile({1: ns}, 0, UNTIMED_DOUBT)
                        )

    async def time_again(self, model: LoadedModel) -> None:
        for instance in (*model.throughput, *model.fallbacks):
            if not instance.is_standby:
                await self._time(model, instance)

    async def _add(self, model: LoadedModel, lane: list[Instance], handle: WorkerHandle) -> None:
        if handle.session_device is None:
            return
        twin = next((i for i in model.throughput if i.device == handle.session_device), None)
        if twin and model.can_spare(handle):
            runner = handle.process.register(handle.session_device, model.facts.file)
            handle.process.expect_as(runner, twin.process, twin.runner)
            lane.append(Instance(handle, handle.session_device, runner, is_standby=True))
            lane[-1].take_costs_of(twin)
            model.routes.clear()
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
        is_by_tokens = (
            findings.sequences is not None and findings.sequences.packing.mask is not None
        )
        if is_by_tokens and instance.device.kind == "cpu":  # its batches are timed by tokens, below
            instance.allow_rows(model.max_batch)
            finds_sizes = False
        for path, guess_ns in zip(
            model.facts.samples.values(), findings.sample_run_ns, strict=False
        ):
            sample = await asyncio.to_thread(load_tensors, path)
            profiler = Profiler(self._dispatcher, model.id, instance, sample, guess_ns)
            if borrows:
                await profiler.run()
                continue
            sizes = [1] if is_by_tokens else powers_of_two_to(instance.max_rows)
            if finds_sizes:  # with the first sample
                sizes, finds_sizes = await profiler.find_sizes(model.max_batch), False
            if instance.device.kind == "gpu":
                samples = tuple(map(str, model.facts.samples.values()))
                await instance.process.set_warm_up(instance.runner, WarmUp(samples, instance.sizes))
            if await profiler.profile(sizes):
                model.doubt_costs()
        if borrows:
            instance.take_costs_of(twin)
        elif findings.sequences:
            await time_tokens(self._dispatcher, model, instance)


async def token_profiler(
    dispatcher: Dispatcher, model: LoadedModel, instance: Instance
) -> Profiler:
    home, sequences = model.facts.home, model.facts.findings.sequences
    assert home and sequences
    sample = await asyncio.to_thread(load_tensors, model.facts.samples[home])
    guess_ns = instance.costs(home).usual_ns(1)
    return TokenProfiler(dispatcher, model.id, instance, sample, guess_ns, sequences)


async def time_tokens(dispatcher: Dispatcher, model: LoadedModel, instance: Instance) -> None:
    profiler = await token_profiler(dispatcher, model, instance)
    if await profiler.profile(await profiler.find_sizes(None)):
        model.doubt_costs()
