"""The OpenCL engine's generators. A built one is a plan's folder, with its `Limits` beside it."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from duolane.backends.base import Device
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.opencl.decoder.generator import PlanGenerator
from duolane.backends.opencl.decoder.table import Limits
from duolane.backends.opencl.devices import processor_flags
from duolane.backends.opencl.plan import Target
from duolane.backends.opencl.runtime.folder import load_folder, write_folder
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.backends.steps import BLOCK_TOKENS, GeneratorReport, GeneratorRequest
from duolane.models.errors import UnsupportedModel

if TYPE_CHECKING:
    from duolane.backends.opencl.decoder.layout import Layout

_LIMITS = "limits.json"
_MOST_SPLITS = 8


class DecoderBackend:
    def __init__(self, device: Device, *, threads: int, cache_dir: Path) -> None:
        self.engine = OpenCLBackend(device, threads=threads, cache_dir=cache_dir)
        self._threads = threads

    def compile(
        self, request: GeneratorRequest, folder: Path, fewest_blocks: int = 0
    ) -> GeneratorReport:
        """Fill the folder. It must not serve until it is proved, which takes `fewest_blocks`."""
        # Imported here, so that a serving process never pays for the compiler or for onnx.
        from duolane.backends.graph.decoder.reader import read_decoder
        from duolane.backends.opencl.decoder.compiler import compile_decoder
        from duolane.backends.opencl.decoder.layout import Layout
        from duolane.backends.opencl.group_limits import within_group_limits

        driver = self.engine.driver
        decoder = read_decoder(request.model, request.context)
        layout = Layout.of(decoder, self.engine.target)
        target = target_for(self.engine, layout)
        blocks, splits = count_blocks(request, layout, target), count_splits(layout, target)
        limits = Limits(decoder.head.outputs, request.context, max(blocks, fewest_blocks), splits)
        compiled = within_group_limits(
            driver, partial(compile_decoder, decoder, layout, limits, target)
        )
        plan = compiled.plan
        for what, size in (("weights", plan.weight_bytes), ("KV cache", plan.arena_bytes)):
            if size > target.max_buffer_bytes:
                raise UnsupportedModel(
                    f"The decoder needs {size / 2**20:.0f} MiB for its {what} on the OpenCL "
                    f"device, over the limit of {target.max_buffer_bytes / 2**20:.0f} MiB."
                )
        binary = driver.compile(compiled.source)
        fingerprint = self._fingerprint(encoded := msgspec.json.encode(limits))
        write_folder(folder, fingerprint, plan, compiled.source, binary, compiled.weights)
        (folder / _LIMITS).write_bytes(encoded)
        cache_bytes = blocks * BLOCK_TOKENS * layout.token_bytes
        return GeneratorReport(
            limits.vocabulary, blocks, cache_bytes, plan.weight_bytes, layout.weight_type
        )

    def load(self, source: Path) -> Generator[None, None, PlanGenerator]:
        try:
            encoded = (source / _LIMITS).read_bytes()
        except OSError as error:
            raise UnsupportedModel(
                f"The built plan is damaged: {_LIMITS} cannot be read."
            ) from error
        runner = yield from load_folder(source, self.engine.driver, self._fingerprint(encoded))
        assert isinstance(runner, PlanRunner)
        return PlanGenerator(runner, msgspec.json.decode(encoded, type=Limits))

    def _fingerprint(self, limits: bytes) -> str:
        """The limits keep kernels within their buffers, so the seal covers them too."""
        return f"{self.engine.fingerprint} {limits.hex()}"


def target_for(engine: OpenCLBackend, layout: "Layout") -> Target:
    from duolane.backends.opencl.probe import find_dot

    target = engine.target
    if layout.weight_type == "int8" and target.family == "cpu":
        target = replace(target, dot=find_dot(engine.driver, target))
    return replace(target, abilities=(*target.abilities, *processor_flags() & {"f16c"}))


def count_blocks(request: GeneratorRequest, layout: "Layout", target: Target) -> int:
    """The cache shares one buffer with the activations."""
    room = min(request.most_cache_bytes, target.max_buffer_bytes * 3 // 4)
    return replace(request, most_cache_bytes=room).blocks(layout.token_bytes)


def count_splits(layout: "Layout", target: Target) -> int:
    is_shared = target.family == "cpu" and target.threads > 1
    return min(_MOST_SPLITS, -(-4 * target.threads // layout.kv_heads)) if is_shared else 0
