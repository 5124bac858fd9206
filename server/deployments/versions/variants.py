"""Making a version's variants in the background, and deciding whether `auto` may use them."""

import asyncio
import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from duolane.backends.catalog import Inventory
from duolane.models.bundle import TOKENIZER
from duolane.models.errors import BadInput, Conflict, DuolaneError, NotFound
from duolane.models.processing.tensor_files import load_tensors
from duolane.models.quantize.report import Order, Precision, Report, Speed, wants_another_round
from duolane.models.registry.store.staging import StagedFile
from duolane.models.spec import Tensors
from duolane.server.build.builder import Builder, Urgency
from duolane.server.build.messages import (
    PROGRESS_FILE,
    SAMPLE_FILE,
    VARIANT_FILE,
    Progress,
    Quantize,
    Quantized,
)
from duolane.server.config import Settings
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.profiling import probe
from duolane.server.deployments.versions.control import ModelControl
from duolane.server.deployments.versions.states import QUEUED, STORING, VersionEntry
from duolane.server.deployments.versions.warming import Warmer
from duolane.server.execution.dispatcher import Dispatcher

JOB_SHARE = 0.8  # of the progress. The rest is for compiling, warming and timing

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Attempt:
    """A variant that is being made, or could not be."""

    progress: Progress = field(default_factory=lambda: Progress(QUEUED, 0))
    is_loading: bool = False
    failure: DuolaneError | None = None
    task: asyncio.Task[None] = field(init=False)


class Variants:
    def __init__(
        self,
        control: ModelControl,
        warmer: Warmer,
        builder: Builder,
        dispatcher: Dispatcher,
        inventory: Inventory,
        settings: Settings,
    ) -> None:
        self._control = control
        self._warmer = warmer
        self._builder = builder
        self._dispatcher = dispatcher
        self._settings = settings
        self._inventory = inventory
        self._attempts: WeakKeyDictionary[Deployment, dict[str, Attempt]] = WeakKeyDictionary()

    def attempts(self, entry: VersionEntry) -> dict[str, Attempt]:
        """The running and failed quantization jobs, by precision."""
        return self._attempts.setdefault(entry.deployment, {}) if entry.deployment else {}

    def check(self, entry: VersionEntry, precision: Precision) -> Deployment:
        """Raise if the variant cannot be made now, before any samples are read."""
        if entry.deployment is None:
            raise entry.not_ready()
        if entry.deployment.own_model is None:
            raise BadInput(f"{entry.label} is a pipeline. Quantize its steps' models.")
        self._inventory.check_precision(precision)
        if (attempt := self.attempts(entry).get(precision)) and not attempt.task.done():
            raise Conflict(
                f"The {precision} variant of this version is being made. Wait for it, or cancel it "
                "with DELETE on the same path, followed by /job."
            )
        return entry.deployment

    def start(self, entry: VersionEntry, order: Order, files: ExitStack) -> None:
        """Start quantizing in the background. Closes `files` when the job ends."""
        base = self.check(entry, order.precision)
        attempts, attempt, files = self.attempts(entry), Attempt(), files.pop_all()

        async def run() -> None:
            try:
                await self._make(entry, base, order, attempt)
            except DuolaneError as error:
                log.warning("%s got no %s variant: %s", base.label, order.precision, error)
                # A copy, since a traceback would keep the version in memory.
                attempt.failure = type(error)(str(error), **error.details)
            except Exception:
                log.exception("Quantizing %s failed unexpectedly.", base.label)
                attempt.failure = DuolaneError("Quantizing failed. The server's log says why.")
            await asyncio.to_thread(files.close)

        def end(task: asyncio.Task[None]) -> None:
            if task.cancelled():
                asyncio.get_running_loop().run_in_executor(None, files.close)
            if not attempt.failure and attempts.get(order.precision) is attempt:
                del attempts[order.precision]

        attempts[order.precision] = attempt
        attempt.task = base.background.start(run())
        attempt.task.add_done_callback(end)

    async def finish(self, entry: VersionEntry, precision: Precision) -> None:
        """Wait for the job just started, forget it, and raise its failure."""
        attempts = self.attempts(entry)
        attempt = attempts[precision]
        await asyncio.wait([attempt.task])  # if the caller stops waiting, the work goes on
        if attempts.get(precision) is attempt:
            del attempts[precision]
        if attempt.task.cancelled():
            raise Conflict("Quantizing was cancelled, or the version was unloaded meanwhile.")
        if attempt.failure:
            raise attempt.failure

    async def cancel(self, entry: VersionEntry, precision: Precision) -> None:
        """Cancel the running job, or forget the failed one. Any variant stays."""
        attempts = self.attempts(entry)
        if (attempt := attempts.get(precision)) is None:
            raise NotFound(f"No {precision} variant of {entry.label} is being made.")
        if attempt.progress.step != STORING and not attempt.task.cancelling():
            attempt.task.cancel()
        await asyncio.wait([attempt.task])
        if attempts.get(precision) is attempt:
            del attempts[precision]
        if attempt.progress.step == STORING and not attempt.failure:
            raise Conflict(f"It is too late to cancel: the {precision} variant has been made.")

    async def remove(self, entry: VersionEntry, precision: Precision) -> None:
        """Cancel the running job if there is one, or else delete the variant."""
        if (attempt := self.attempts(entry).get(precision)) and not attempt.task.done():
            await self.cancel(entry, precision)
            return
        self.attempts(entry).pop(precision, None)
        if precision in entry.variants:
            await self._control.detach(entry, precision)
        elif not attempt:
            raise no_variant(entry, precision)

    async def _make(
        self, entry: VersionEntry, base: Deployment, order: Order, attempt: Attempt
    ) -> None:
        def watch(work: Path) -> None:
            with suppress(OSError):
                found = msgspec.json.decode((work / PROGRESS_FILE).read_bytes(), type=Progress)
                attempt.progress = Progress(found.step, round(found.share * JOB_SHARE, 3))

        job, made = await self._job(entry, base, order), order.folder / "made"
        result = await self._builder.run(job, made, Quantized, Urgency.VARIANT, watch)
        report = Report.model_validate_json(result.report)

        async def assess(base: Deployment, warm: Deployment) -> dict[str, Any]:
            attempt.progress = Progress("timing it beside the original", 0.95)
            sample = next(iter(base.model.facts.samples.values()), made / SAMPLE_FILE)
            with base.model.pins.take(), warm.model.pins.take():
                report.speed = await measure_speedup(self._dispatcher, base, warm, sample)
            attempt.progress = Progress(STORING, 0.99)
            return report.model_dump(mode="json")

        attempt.is_loading, attempt.progress = True, Progress("warming both lanes", JOB_SHARE)
        with StagedFile(order.folder) as staged, (made / VARIANT_FILE).open("rb") as file:
            await asyncio.to_thread(staged.copy_from, file)
            await self._control.attach(entry, order.precision, staged, assess)

    async def _job(self, entry: VersionEntry, base: Deployment, order: Order) -> Quantize:
        tokenizer = entry.version.contents.companions.get(TOKENIZER)
        return Quantize(
            model=str(base.model.facts.file),
            config=base.config.model_dump_json(exclude_defaults=True),
            tokenizer=str(await self._warmer.file(tokenizer)) if tokenizer else None,
            samples=tuple((name, str(path)) for name, path in order.samples),
            precision=order.precision,
            floor=order.floor.model_dump_json(),
            max_pixels=self._settings.max_megapixels * 10**6,
            max_bytes=self._settings.max_upload_mib << 20,
        )


def no_variant(entry: VersionEntry, precision: str) -> NotFound:
    name, number = entry.version.name, entry.version.number
    return NotFound(
        f"Version {number} of {name!r} has no {precision!r:.20} variant. "
        f"POST /models/{name}/quantize makes one."
    )


async def measure_speedup(
    dispatcher: Dispatcher, original: Deployment, variant: Deployment, sample: Path
) -> dict[str, Speed]:
    """Time a variant beside its original, in each lane that runs both."""
    if original.config.generate:
        routes = (each.model.generators[0].route for each in (original, variant))
        before_ns, after_ns = (route.profile.ns_by_rows[1] if route else 0 for route in routes)
        return {"throughput": Speed.of([(before_ns, after_ns)])}
    inputs = await asyncio.to_thread(load_tensors, sample)
    speeds = {}
    for lane in sorted(_lanes(original, inputs) & _lanes(variant, inputs)):
        rounds: list[tuple[int, int]] = []
        while wants_another_round(rounds):
            before_ns = await _run_ns(dispatcher, original, lane, inputs)
            rounds.append((before_ns, await _run_ns(dispatcher, variant, lane, inputs)))
        speeds[lane] = Speed.of(rounds)
    return speeds


def _lanes(deployment: Deployment, inputs: Tensors) -> set[str]:
    return {target.worker.mode for target in deployment.route(inputs)[0].targets}


async def _run_ns(
    dispatcher: Dispatcher, deployment: Deployment, lane: str, inputs: Tensors
) -> int:
    routes, rows = deployment.route(inputs)
    target = next(target for target in routes.targets if target.worker.mode == lane)
    with routes.lease():  # or tuning could unload it
        return (await probe(dispatcher, deployment.id, target, inputs, rows)).run_ns
