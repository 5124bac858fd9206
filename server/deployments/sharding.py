"""Loads a model whose config has `shards` in groups of ranks, and nowhere else.

A group serves both lanes with one copy of each part. There is no session of the whole model, so
shapes that the parts do not take are refused.
"""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from msgspec import structs

from duolane.backends.catalog import KERNELS
from duolane.models.config import ModelConfig
from duolane.models.config.generation import GenerateConfig
from duolane.models.errors import BadConfig
from duolane.models.processing.tensor_files import load_tensors
from duolane.models.spec import VARIABLE
from duolane.server.build.builder import Builder
from duolane.server.build.cache import BuildCache
from duolane.server.build.messages import Shard, Sharded
from duolane.server.build.plan_check import check_plan
from duolane.server.deployments.generators import Generators
from duolane.server.deployments.instance import Instance
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.parts import Parts
from duolane.server.deployments.plans import LoadedPlan
from duolane.server.deployments.profiling import Profiler
from duolane.server.deployments.residency import Residency
from duolane.server.deployments.sessions import time_tokens
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import Group, WorkerPool
from duolane.server.execution.workers.group import find_mpiexec

log = logging.getLogger(__name__)


class ShardLoader:
    def __init__(
        self,
        pool: WorkerPool,
        dispatcher: Dispatcher,
        builder: Builder,
        cache: BuildCache,
        generators: Generators,
        residency: Residency,
    ) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._builder = builder
        self._cache = cache
        self._generators = generators
        self._residency = residency

    def check(self, config: ModelConfig) -> None:
        """Raises BadConfig if this server cannot spread any model as the config asks."""
        if (shards := config.shards) == 1:
            return
        find_mpiexec()
        if config.host_nodes or {*dict(config.backends).values()} - {"auto", KERNELS}:
            raise BadConfig("Shards run wholly on OpenCL. Leave `backends` and `host_nodes` out.")
        if not self._pool.inventory.kernels.chosen:
            why = self._pool.inventory.why_no_plan_device(KERNELS)
            raise BadConfig(f"shards is {shards}, but shards run on OpenCL. {why}")
        if not self._groups(shards):
            count = max((len(group.ranks) for group in self._pool.groups), default=1)
            raise BadConfig(
                f"shards is {shards}, but the server has {count} device{'s' * (count > 1)} for "
                "a group. --cpu-devices makes devices of its cores, and --shard-hosts adds hosts."
            )

    async def fill(self, model: LoadedModel, generate: GenerateConfig | None) -> None:
        """Raises BadConfig if the model cannot be split."""
        facts, plans = model.facts, model.plans
        if generate:
            plans.why_none = "A sharded language model takes prompts, and no tensors."
            for group in self._groups(facts.shards):
                await self._add_generator(model, group, generate)
            return
        if why := facts.why_uncheckable:
            raise BadConfig(f"shards is {facts.shards}, but the parts cannot be checked. {why}")
        assert facts.home is not None
        ids = (each for each in facts.spec.inputs if each.datatype.startswith("INT"))
        if not facts.findings.sequences and any(VARIABLE in (t.shape or ())[1:] for t in ids):
            raise BadConfig(
                f"shards is {facts.shards}, but the model's sequences cannot be packed, so its "
                "parts would take only one length."
            )
        instances: list[Instance] = []
        try:
            for group in self._groups(facts.shards):
                instances.append(await self._bind(model, group))
        except BaseException:
            for instance in instances:
                instance.unload()
            raise
        takes = f"inputs of the shapes {[list(shape) for shape in facts.home]}"
        if longest := plans.reach.longest:
            takes = f"sequences of 1 to {longest} tokens"
        plans.why_none = f"A sharded model takes only {takes}, and no optional inputs."
        sample = facts.samples[facts.home]
        plans.set_batched(LoadedPlan(instances, sample))
        plans.set(facts.home, LoadedPlan([*map(_as_latency_lane, instances)], sample))

    async def time_again(self, model: LoadedModel) -> None:
        batched, single = model.plans.batched, model.plans.compiled[model.facts.home or ()]
        assert batched
        for instance, twin in zip(batched.instances, single.instances, strict=True):
            await self._time(model, instance, instance.costs(model.facts.home or ()).usual_ns(1))
            twin.take_costs_of(instance)

    def _groups(self, shards: int) -> list[Group]:
        return [group for group in self._pool.groups if len(group.ranks) == shards]

    async def _build(self, model: LoadedModel, group: Group, job: Shard) -> Parts:
        """Have the parts built for the group's devices, and make room for them there."""
        devices = tuple(rank.device for rank in group.ranks)
        job = structs.replace(job, devices=devices, compilers=group.compilers)
        model.plans.keep_folder(folder := self._cache.folder(job))
        parts = Parts(folder, await self._builder.run(job, folder, Sharded))
        model.parts = model.parts or parts
        wanted = parts.bytes_by_device(group.tensors)
        for place, size_bytes in wanted.items():
            if size_bytes > self._residency.device_budgets.get(place, size_bytes):
                log.warning("%s is over the memory budget of %s, even split.", model.label, place)
        await self._residency.make_room_on(wanted)
        return parts

    async def _add_generator(
        self, model: LoadedModel, group: Group, config: GenerateConfig
    ) -> None:
        job = Shard(
            str(model.facts.file),
            context=config.context,
            cache_tokens=config.cache_tokens,
            most_cache_bytes=self._generators.most_cache_bytes // len(group.ranks),
        )
        parts = await self._build(model, group, job)
        assert parts.built.generator
        report = replace(
            parts.built.generator,
            weight_bytes=sum(size.weight_bytes for size in parts.built.sizes),
            cache_bytes=sum(size.other_bytes for size in parts.built.sizes),
        )
        self._generators.check_cache(report)
        await self._generators.open(model, config, await parts.load_in(group.generation), report)

    async def _bind(self, model: LoadedModel, group: Group) -> Instance:
        facts, home = model.facts, model.facts.home or ()
        job = Shard(str(facts.file), str(facts.samples[home]), home, facts.findings.sequences)
        parts = await self._build(model, group, job)
        compiled, instance = parts.built.compiled, await parts.load_in(group.tensors)
        assert compiled
        try:
            profiler = partial(Profiler, self._dispatcher, model.id, instance)
            await check_plan(parts.folder, lambda trial: profiler(trial, compiled.run_ns).run())
            model.plans.set_reach(compiled.reach, None)
            await self._time(model, instance, compiled.run_ns)
        except BaseException:
            instance.unload()
            raise
        return instance

    async def _time(self, model: LoadedModel, instance: Instance, guess_ns: int) -> None:
        facts = model.facts
        sample = await asyncio.to_thread(load_tensors, facts.samples[facts.home or ()])
        if await Profiler(self._dispatcher, model.id, instance, sample, guess_ns).profile([1]):
            model.doubt_costs()
        if instance.reach and instance.reach.longest:
            instance.allow_rows(model.max_batch)
            await time_tokens(self._dispatcher, model, instance)


def _as_latency_lane(instance: Instance) -> Instance:
    """The same runner of the same worker, whose runs are then of one request, and never paused."""
    worker = structs.replace(instance.handle.worker, mode="latency", pausable=False)
    handle = replace(instance.handle, worker=worker)
    twin = Instance(handle, instance.device, instance.runner, instance.report, instance.reach)
    twin.take_costs_of(instance)
    return twin
