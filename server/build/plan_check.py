"""The check that a plan passes, in its worker, before it serves."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from duolane.models.errors import UnsupportedModel
from duolane.models.processing.compare import Slack, difference
from duolane.models.processing.tensor_files import load_tensors
from duolane.models.spec import Tensors

TRIALS = "trials.json"


class Trial(msgspec.Struct, frozen=True):
    """The names are those of files in the folder."""

    inputs: str
    checked: str  # the plan's outputs in the builder, where its layers were compared
    reference: str | None = None  # ONNX Runtime's
    slack: Slack = {}  # how far from those it may be


async def check_plan(folder: Path, run: Callable[[Tensors], Awaitable[Tensors]]) -> None:
    """Raises UnsupportedModel unless `run` answers as the `Compile` job in `folder` expects."""
    listed = await asyncio.to_thread((folder / TRIALS).read_bytes)
    for trial in msgspec.json.decode(listed, type=list[Trial]):
        outputs = await run(await asyncio.to_thread(load_tensors, folder / trial.inputs))
        await asyncio.to_thread(_judge, folder, trial, outputs)


def _judge(folder: Path, trial: Trial, outputs: Tensors) -> None:
    expected = load_tensors(folder / trial.reference) if trial.reference else {}
    if problem := difference(expected, outputs, trial.slack):
        raise UnsupportedModel(f"The OpenCL plan disagrees with ONNX Runtime: {problem}.")
    if problem := difference(load_tensors(folder / trial.checked), outputs):
        raise UnsupportedModel(f"The OpenCL plan disagrees with its checked layers: {problem}.")
