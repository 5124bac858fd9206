"""Splits a model among ranks, and checks the parts together against ONNX Runtime."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from duolane.backends.base import BuildReport, Reach, Runner, load_now
from duolane.backends.catalog import Catalog
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.backends.sequences import at_length
from duolane.backends.shards.decoder import build_decoder
from duolane.backends.shards.encoder import build_encoder
from duolane.backends.shards.parts import LockstepBackend
from duolane.backends.steps import GeneratorRequest
from duolane.models.errors import BadConfig, UnsupportedModel
from duolane.models.onnx_file import read_whole_model
from duolane.models.processing.tensor_files import load_tensors, save_tensors
from duolane.models.spec import Tensors
from duolane.server.build.jobs.compile import CHECKED_LENGTHS, time_ns
from duolane.server.build.jobs.expectations import check_outputs, usable_variations
from duolane.server.build.jobs.lengths import LONGEST_PROBE
from duolane.server.build.messages import SHARDS_FOLDER, Compiled, PartSize, Shard, Sharded
from duolane.server.build.plan_check import TRIALS, Trial


def shard(job: Shard, folder: Path, catalog: Catalog) -> Sharded:
    engines = {device: catalog.part_loader(device).engine for device in job.devices}
    (folder / SHARDS_FOLDER).mkdir()
    try:
        split = _decoder if job.context else _encoder
        return split(job, [engines[device] for device in job.devices], folder, catalog.threads)
    except UnsupportedModel as error:
        why = f"shards is {len(job.devices)}, but the model cannot be split. {error}"
        raise BadConfig(why) from error


def _decoder(job: Shard, engines: list[OpenCLBackend], folder: Path, threads: int) -> Sharded:
    sizes = job.context, job.cache_tokens, job.most_cache_bytes
    request = GeneratorRequest(Path(job.model), job.devices[0], *sizes)
    plans, reports = build_decoder(engines, request, folder / SHARDS_FOLDER, threads)
    parts = tuple(PartSize(each.weight_bytes, each.cache_bytes) for each in reports)
    return Sharded(parts, len(plans[0].all_reduces), generator=reports[0])


def _encoder(job: Shard, engines: list[OpenCLBackend], folder: Path, threads: int) -> Sharded:
    assert job.sample
    model, sample = read_whole_model(Path(job.model)), load_tensors(Path(job.sample))
    shapes = {name: tensor.shape for name, tensor in sample.items()}
    sequences = job.sequences
    names, longest = (sequences.packing.inputs, sequences.longest) if sequences else ((), 0)
    plans = build_encoder(engines, model, shapes, names, longest, folder / SHARDS_FOLDER)
    reference = SessionRunner(open_session(Path(job.model), threads))
    with closing(load_now(LockstepBackend(engines), folder / SHARDS_FOLDER)) as runner:
        for inputs in _trials(job, reference, sample):
            check_outputs(model, reference, runner, inputs, threads)
        trial = Trial("inputs.npz", "checked.npz")
        save_tensors(folder / trial.inputs, sample)
        save_tensors(folder / trial.checked, runner.run(sample))
        (folder / TRIALS).write_bytes(msgspec.json.encode([trial]))
        run_ns = time_ns(runner, sample)
    kernels, arena_bytes = len(plans[0].launches), sum(plan.arena_bytes for plan in plans)
    report = BuildReport(len(model.graph.node), 0, (), kernels, arena_bytes)
    compiled = Compiled(report, run_ns, Reach(longest, any_rows=bool(sequences)))
    parts = tuple(PartSize(plan.weight_bytes, plan.arena_bytes) for plan in plans)
    return Sharded(parts, len(plans[0].all_reduces), compiled)


def _trials(job: Shard, reference: Runner, sample: Tensors) -> Iterator[Tensors]:
    yield sample
    yield from (inputs for inputs, _ in usable_variations(reference, sample))
    if sequences := job.sequences:
        longest = min(sequences.longest, LONGEST_PROBE)
        for length in sorted({min(each, longest) for each in (*CHECKED_LENGTHS, longest)}):
            yield at_length(sample, sequences.packing.inputs, length)
