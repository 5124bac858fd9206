"""The latency lane's plans: compiled, checked against ONNX Runtime, tuned, and evicted."""

import asyncio
import logging
from functools import partial
from time import monotonic_ns

from duolane.models.errors import DuolaneError, UnsupportedModel, WorkerFailed
from duolane.models.processing.tensor_files import load_tensors
from duolane.server.config import Settings
from duolane.server.engine.build_cache import BuildCache
from duolane.server.engine.builder import Builder, Urgency, read_result
from duolane.server.engine.deployment import Deployment, Plan
from duolane.server.engine.dispatcher import Dispatcher
from duolane.server.engine.instance import Instance, Signature
from duolane.server.engine.job_messages import Compile, Compiled
from duolane.server.engine.plan_check import check_plan
from duolane.server.engine.profiling import Profiler
from duolane.server.engine.workers.stations import Station

CLEARLY_SLOWER = 1.25

# Tuning cannot save a plan that is slower than this, and has nothing to gain on a shorter one.
HOPELESS = 2.0
WORTH_TUNING_NS = 500_000

# A plan in use more recently than this is not given up for another, or they would take turns.
IDLE_PLAN_NS = 60_000_000_000

# For a plan that the builder has not run. An emulated FPGA can take this long.
UNTIMED_NS = 10_000_000_000

log = logging.getLogger(__name__)


class Planner:
    def __init__(
        self,
        dispatcher: Dispatcher,
        builder: Builder,
        cache: BuildCache,
        settings: Settings,
    ) -> None:
        self._dispatcher = dispatcher
        self._builder = builder
        self._cache = cache
        self._settings = settings

    async def prepare(self, deployment: Deployment, signature: Signature, urgency: Urgency) -> None:
        """Give the shape a plan on each of its devices, or a reason why it has none."""
        try:
            plan = await self._plan(deployment, signature, urgency, tune=False)
        except DuolaneError as error:
            log.warning("%s has no plan for the latency lane: %s", deployment.label, error)
            deployment.set_plan(signature, str(error))
        else:
            deployment.set_plan(signature, plan)

    def want(self, deployment: Deployment, signature: Signature) -> None:
        """Compile a shape in the background, if there is room for its plan."""
        wanted = deployment.compiling
        if signature in wanted:
            return
        if len(deployment.plans) + len(wanted) >= self._settings.max_plans:
            idle = deployment.idlest_plan(unused_since_ns=monotonic_ns() - IDLE_PLAN_NS)
            if idle is None:
                return
            deployment.set_plan(idle, None)
        wanted.add(signature)
        task = deployment.in_background(self.prepare(deployment, signature, Urgency.SHAPE))
        task.add_done_callback(lambda _: wanted.discard(signature))

    async def tune(self, deployment: Deployment, urgency: Urgency) -> None:
        """Replace the plans for the shapes prepared at load with tuned ones."""
        for signature in deployment.samples if self._settings.tune_s else ():
            if self._is_worth_tuning(deployment, signature):
                try:
                    plan = await self._plan(deployment, signature, urgency, tune=True)
                except DuolaneError as error:
                    log.warning("Tuning changes nothing for %s: %s", deployment.label, error)
                else:
                    deployment.set_plan(signature, plan)
                    log.info("%s is tuned.", deployment.label)

    def _is_worth_tuning(self, deployment: Deployment, signature: Signature) -> bool:
        for station in deployment.compilers:
            jobs = (self._job(deployment, signature, station, tune) for tune in (True, False))
            tuned, plain = (read_result(self._cache.folder(job), Compiled) for job in jobs)
            if plain and not tuned and plain.run_ns > WORTH_TUNING_NS:
                return plain.rival_ns is None or plain.run_ns < HOPELESS * plain.rival_ns
        return False

    async def _plan(
        self, deployment: Deployment, signature: Signature, urgency: Urgency, tune: bool
    ) -> Plan:
        plan: list[Instance] = []
        try:
            for station in deployment.compilers:
                job = self._job(deployment, signature, station, tune=True)
                tuned = read_result(self._cache.folder(job), Compiled)
                if tuned and _is_slow(tuned):
                    deployment.hold(self._cache.folder(job), signature)  # so it is not tried again
                if not tune and (tuned is None or _is_slow(tuned)):
                    job = self._job(deployment, signature, station, tune=False)
                plan.append(await self._instance(deployment, signature, station, job, urgency))
        except BaseException:
            for instance in plan:
                instance.unload()
            raise
        return Plan(plan)

    def _job(
        self, deployment: Deployment, signature: Signature, station: Station, tune: bool
    ) -> Compile:
        assert station.opencl
        sample, budget_mib = deployment.samples.get(signature), self._settings.activation_mib
        return Compile(
            model=str(deployment.file),
            device=station.opencl,
            compiler=station.compiler,
            shapes={t.name: s for t, s in zip(deployment.spec.inputs, signature, strict=True)},
            sample=str(sample) if sample else None,
            rival=station.onnx_runtime,
            host_nodes=deployment.config.host_nodes,
            memory_budget_bytes=budget_mib << 20 if budget_mib else None,
            tune_s=(self._settings.tune_s or 1) if tune else 0,
        )

    async def _instance(
        self,
        deployment: Deployment,
        signature: Signature,
        station: Station,
        job: Compile,
        urgency: Urgency,
    ) -> Instance:
        folder = self._cache.folder(job)
        was_cached = read_result(folder, Compiled) is not None
        deployment.hold(folder, signature)
        compiled = await self._builder.run(job, folder, Compiled, urgency)
        if deployment.config.backends.latency == "auto":
            _check_speed(compiled)
        try:
            return await self._bind(deployment, station, job, compiled)
        except WorkerFailed:
            raise  # no fault of the folder's, which another version may be using
        except DuolaneError as error:
            self._cache.discard(folder)
            if not was_cached:
                raise
            log.warning("Compiling %s again: its cached plan failed: %s", deployment.label, error)
            job = self._job(deployment, signature, station, tune=False)
            return await self._instance(deployment, signature, station, job, urgency)

    async def _bind(
        self, deployment: Deployment, station: Station, job: Compile, compiled: Compiled
    ) -> Instance:
        folder = self._cache.folder(job)
        inputs = await asyncio.to_thread(load_tensors, folder / "inputs.npz")
        runner = await station.process.load(job.device, folder / "plan")
        instance = Instance(station, job.device, runner, compiled.report, is_tuned=job.tune_s > 0)
        if compiled.rival_ns:
            instance.relative_cost = compiled.run_ns / compiled.rival_ns
        guess_ns = compiled.run_ns or UNTIMED_NS
        try:
            profiler = partial(Profiler, self._dispatcher, deployment.id, instance)
            await check_plan(folder, lambda trial: profiler(trial, guess_ns).run())
            await profiler(inputs, guess_ns).profile([1])
        except BaseException:
            instance.unload()
            raise
        return instance


def _is_slow(compiled: Compiled) -> bool:
    return compiled.rival_ns is not None and compiled.run_ns > CLEARLY_SLOWER * compiled.rival_ns


def _check_speed(compiled: Compiled) -> None:
    if compiled.rival_ns and _is_slow(compiled):
        raise UnsupportedModel(
            f"OpenCL is slower than ONNX Runtime on this device: {compiled.run_ns / 1e6:.3g} ms "
            f"against {compiled.rival_ns / 1e6:.3g} ms."
        )
