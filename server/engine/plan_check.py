"""The check that a plan passes, in its worker, before it serves."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from duolane.models.errors import UnsupportedModel
from duolane.models.processing.compare import difference
from duolane.models.processing.tensor_files import load_tensors
from duolane.models.spec import Tensors


async def check_plan(folder: Path, run: Callable[[Tensors], Awaitable[Tensors]]) -> None:
    """Raises UnsupportedModel unless `run` answers as the `Compile` job in `folder` expects."""
    inputs = await asyncio.to_thread(load_tensors, folder / "inputs.npz")
    expected = await asyncio.to_thread(load_tensors, folder / "outputs.npz")
    slack = msgspec.json.decode(await asyncio.to_thread((folder / "slack.json").read_bytes))
    if problem := difference(expected, await run(inputs), slack):
        raise UnsupportedModel(f"The OpenCL plan disagrees with ONNX Runtime: {problem}.")
