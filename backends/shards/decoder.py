"""Builds each rank's plan of a language model, and proves them together."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from duolane.backends.base import load_now
from duolane.backends.generators import PROOF_BLOCKS, prove
from duolane.backends.graph.decoder.reader import read_decoder
from duolane.backends.graph.sharding.decoder import split_decoder
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.opencl.decoder.backend import count_blocks, count_splits, target_for
from duolane.backends.opencl.decoder.compiler import compile_decoder
from duolane.backends.opencl.decoder.generator import PlanGenerator
from duolane.backends.opencl.decoder.layout import Layout
from duolane.backends.opencl.decoder.table import Limits
from duolane.backends.opencl.group_limits import within_group_limits
from duolane.backends.opencl.plan import Plan
from duolane.backends.shards.encoder import write_part
from duolane.backends.shards.parts import LockstepBackend, Manifest, part_folder
from duolane.backends.steps import BLOCK_TOKENS, GeneratorReport, GeneratorRequest


def build_decoder(
    engines: Sequence[OpenCLBackend], request: GeneratorRequest, folder: Path, threads: int
) -> tuple[list[Plan], list[GeneratorReport]]:
    """A plan and a report for each rank. `request.most_cache_bytes` is the limit for each."""
    plans, reports = _compile(engines, request, folder)
    with closing(load_now(LockstepBackend(engines), folder)) as generator:
        assert isinstance(generator, PlanGenerator)
        prove(generator, request, reports[0], threads)
    return plans, reports


def _compile(
    engines: Sequence[OpenCLBackend], request: GeneratorRequest, folder: Path
) -> tuple[list[Plan], list[GeneratorReport]]:
    decoder = read_decoder(request.model, request.context)
    parts = list(zip(engines, split_decoder(decoder, len(engines)), strict=True))
    layouts = [Layout.of(part, engine.target) for engine, part in parts]
    blocks = min(
        count_blocks(request, layout, engine.target)
        for engine, layout in zip(engines, layouts, strict=True)
    )
    splits = count_splits(layouts[0], engines[0].target)
    limits = Limits(decoder.head.outputs, request.context, max(blocks, PROOF_BLOCKS), splits)
    plans, reports = [], []
    for rank, ((engine, part), layout) in enumerate(zip(parts, layouts, strict=True)):
        compile_ = partial(compile_decoder, part, layout, limits, target_for(engine, layout))
        compiled = within_group_limits(engine.driver, compile_)
        write_part(engine, compiled, part_folder(folder, rank))
        plans.append(compiled.plan)
        sizes = blocks * BLOCK_TOKENS * layout.token_bytes, compiled.plan.weight_bytes
        reports.append(GeneratorReport(limits.vocabulary, blocks, *sizes, layout.weight_type))
    Manifest(limits=limits, logits=tuple(part.head.outputs for _, part in parts)).write(folder)
    return plans, reports
