"""Making a version's variants in the background, and deciding whether `auto` may use them."""

import asyncio
import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from duolane.models.bundle import TOKENIZER
from duolane.models.errors import BadInput, Conflict, DuolaneError, NotFound
from duolane.models.quantize.report import Order, Precision, Report
from duolane.models.registry.store.staging import StagedFile
from duolane.models.registry.versions import Variant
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
from duolane.server.deployments.deployment import Deployment
from duolane.server.deployments.versions.control import Lifecycle
from duolane.server.deployments.versions.index import QUEUED, ServedVersion
from duolane.server.deployments.versions.speedup import measure_speedup
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import Stations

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
        lifecycle: Lifecycle,
        builder: Builder,
        dispatcher: Dispatcher,
        stations: Stations,
        settings: Settings,
    ) -> None:
        self._lifecycle = lifecycle
        self._builder = builder
        self._dispatcher = dispatcher
        self._settings = settings
        self._devices = (*stations.opencl.chosen, *stations.onnx_runtime.chosen)
        self._attempts: WeakKeyDictionary[Deployment, dict[str, Attempt]] = WeakKeyDictionary()
        lifecycle.on_variant = self._admit

    def attempts(self, served: ServedVersion) -> dict[str, Attempt]:
        """By precision. One that succeeds is forgotten."""
        return self._attempts.setdefault(served.deployment, {}) if served.deployment else {}

    def check(self, served: ServedVersion, precision: Precision) -> Deployment:
        """Raises what can be known without the samples."""
        if served.deployment is None:
            raise served.not_ready()
        self._check_devices(precision)
        if (attempt := self.attempts(served).get(precision)) and not attempt.task.done():
            raise Conflict(
                f"The {precision} variant of this version is being made. Wait for it, or cancel it "
                "with DELETE on the same path."
            )
        return served.deployment

    def start(self, served: ServedVersion, order: Order, files: ExitStack) -> None:
        """Takes over `files`, which removes the order's folder."""
        base = self.check(served, order.precision)
        attempts, attempt, files = self.attempts(served), Attempt(), files.pop_all()

        async def run() -> None:
            try:
                await self._make(served, base, order, attempt)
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

    async def finish(self, served: ServedVersion, precision: Precision) -> None:
        """Wait for the job just started. Its failure is raised, and then leaves no trace."""
        attempts = self.attempts(served)
        attempt = attempts[precision]
        await asyncio.wait([attempt.task])  # if the caller stops waiting, the work goes on
        if attempts.get(precision) is attempt:
            del attempts[precision]
        if attempt.task.cancelled():
            raise Conflict("Quantizing was cancelled, or the version was unloaded meanwhile.")
        if attempt.failure:
            raise attempt.failure

    async def remove(self, served: ServedVersion, precision: Precision) -> None:
        """Cancel the job if one runs, and keep the variant that it was to replace."""
        attempt = self.attempts(served).pop(precision, None)
        if attempt and not attempt.task.done():
            attempt.task.cancel()
            await asyncio.wait([attempt.task])
        elif precision in served.variants:
            await self._lifecycle.detach(served, precision)
        elif not attempt:
            raise no_variant(served, precision)

    async def _make(
        self, served: ServedVersion, base: Deployment, order: Order, attempt: Attempt
    ) -> None:
        def watch(work: Path) -> None:
            with suppress(OSError):
                found = msgspec.json.decode((work / PROGRESS_FILE).read_bytes(), type=Progress)
                attempt.progress = Progress(found.step, round(found.share * JOB_SHARE, 3))

        job, made = await self._job(served, base, order), order.folder / "made"
        result = await self._builder.run(job, made, Quantized, Urgency.VARIANT, watch)
        report = Report.model_validate_json(result.report)

        async def assess(base: Deployment, warm: Deployment) -> dict[str, Any]:
            attempt.progress = Progress("timing it beside the original", 0.95)
            sample = next(iter(base.model.samples.values()), made / SAMPLE_FILE)
            with base.model.pinned(), warm.model.pinned():
                report.speed = await measure_speedup(self._dispatcher, base, warm, sample)
            return report.model_dump(mode="json")

        attempt.is_loading, attempt.progress = True, Progress("warming both lanes", JOB_SHARE)
        with StagedFile(order.folder) as staged, (made / VARIANT_FILE).open("rb") as file:
            await asyncio.to_thread(staged.copy_from, file)
            await self._lifecycle.attach(served, order.precision, staged, assess)

    async def _job(self, served: ServedVersion, base: Deployment, order: Order) -> Quantize:
        tokenizer = served.version.contents.companions.get(TOKENIZER)
        return Quantize(
            model=str(base.model.file),
            config=base.config.model_dump_json(exclude_defaults=True),
            tokenizer=str(await self._lifecycle.file(tokenizer)) if tokenizer else None,
            samples=tuple((name, str(path)) for name, path in order.samples),
            precision=order.precision,
            floor=order.floor.model_dump_json(),
            max_pixels=self._settings.max_megapixels * 10**6,
            max_bytes=self._settings.max_upload_mib << 20,
        )

    def _admit(self, base: Deployment, warm: Deployment, variant: Variant) -> None:
        report = Report.model_validate(variant.report)
        self._check_devices(report.precision)  # another replica may have made it
        warm.suits_auto = report.suits_auto

    def _check_devices(self, precision: Precision) -> None:
        if precision == "fp16" and not any(device.has_fp16 for device in self._devices):
            names = ", ".join(f"{device.name} ({device.backend})" for device in self._devices)
            raise BadInput(
                "FP16 needs a CUDA GPU or an OpenCL device with cl_khr_fp16, and this server uses "
                f"neither: {names}. Ask for int8 instead."
            )


def no_variant(served: ServedVersion, precision: str) -> NotFound:
    name, number = served.version.name, served.version.number
    return NotFound(
        f"Version {number} of {name!r} has no {precision!r:.20} variant. "
        f"POST /models/{name}/quantize makes one."
    )
