"""Compiles a plan, and checks and runs it in the builder, where a crash costs no worker.

A model's first plan is made to serve as many shapes as it can. In order of preference, it has
run-time sizes, or it is a few plans for padded lengths, or it is one for the sample's shape.

A CPU's lanes share that plan. A GPU's throughput lane gets its own, with blocks for large launches.
"""

import shutil
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from duolane.backends.base import BuildReport, BuildRequest, Reach, Runner, load_now
from duolane.backends.catalog import OVERLAY, Catalog
from duolane.backends.graph.packing.layout import SEQUENCES
from duolane.backends.graph.tiling.pictures import picture_sizes
from duolane.backends.graph.tiling.sizes import PictureSizes, trial_shapes
from duolane.backends.hybrid import HybridBackend, serve_lengths, serve_pictures
from duolane.backends.inspection.reference import has_low_precision
from duolane.backends.opencl.builder import PlanBuilder
from duolane.backends.opencl.runtime.packed import PackedRunner
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.backends.sequences import SequenceRunner, at_length
from duolane.models.errors import BadInput, UnsupportedModel
from duolane.models.onnx_file import describe_model, read_whole_model
from duolane.models.processing.compare import difference
from duolane.models.spec import Tensors
from duolane.server.build.jobs.expectations import check_outputs, sample_for, write_expectations
from duolane.server.build.jobs.lengths import LONGEST_PROBE
from duolane.server.build.jobs.sampling import made_up
from duolane.server.build.messages import Compile, Compiled, Sequences
from duolane.server.execution.batching import merge

RUNS = 2  # the first is slow
CHECKED_LENGTHS = (1, 2, 37, 70)  # and the longest
CHECKED_ROWS = 9
PADDED_LENGTHS = (32, 64, 128, 256)  # and the longest


def compile_plan(job: Compile, folder: Path, catalog: Catalog) -> Compiled:
    build = _Build(job, folder, catalog)
    if job.wants_rows and not job.is_first:
        return build.packed(job.sequences, for_batches=True) if job.sequences else build.batched()
    if not job.is_first or job.device.backend == OVERLAY:
        return build.fixed(Reach())
    sequences, reason = job.sequences, None
    if sequences or job.wants_rows:
        try:
            return build.packed(sequences)
        except (UnsupportedModel, BadInput) as error:
            reason = str(error) if sequences else None
    if sequences and sequences.packing.mask:
        with suppress(UnsupportedModel, BadInput):  # a plan for one shape will meet the same cause
            return build.padded(sequences, reason)
    return build.fixed(Reach(reason=reason))


class _Build:
    def __init__(self, job: Compile, folder: Path, catalog: Catalog) -> None:
        self._job, self._folder, self._catalog = job, folder, catalog
        self._plan = folder / "plan"
        self._compiler = catalog.compiler(job.device)
        file, earlier = Path(job.model), Path(job.earlier) if job.earlier else None
        self._request = BuildRequest(
            file, job.shapes, job.host_nodes, job.memory_budget_bytes, job.tune_s, earlier
        )
        self._model = read_whole_model(file)
        # It is not needed until there is a plan to check, and compiling takes only one core.
        self._opening = ThreadPoolExecutor(1).submit(open_session, file, catalog.threads)

    @cached_property
    def _reference(self) -> Runner:
        return SessionRunner(self._opening.result())

    @cached_property
    def _sample(self) -> Tensors:
        return sample_for(self._job, self._model, self._reference)

    @property
    def _builder(self) -> PlanBuilder:
        """For plans with run-time sizes."""
        if self._job.host_nodes:
            raise UnsupportedModel("A plan with run-time sizes cannot leave nodes to the host.")
        assert isinstance(self._compiler, HybridBackend)
        return self._compiler.engine.builder

    def fixed(self, reach: Reach) -> Compiled:
        report = self._compiler.build(self._request, self._begin())
        inputs = self._check_layers(self._sample, self._plan)
        if self._job.device.backend == OVERLAY:  # a board has one owner, and that is its worker
            return Compiled(report, 0)
        pictures = self._pictures() if self._job.is_first else None
        with closing(load_now(self._compiler, self._plan)) as runner:
            return Compiled(report, time_ns(runner, inputs), reach, pictures)

    def batched(self) -> Compiled:
        report = self._builder.build_batched(self._model, self._request, self._begin())
        inputs = self._check_layers(self._sample, self._plan, is_packed=True)
        with closing(load_now(self._compiler, self._plan)) as runner:
            assert isinstance(runner, PackedRunner) and runner.plan.packed
            self._check_rows(runner, inputs, runner.plan.packed.capacity[SEQUENCES] + 1)
            return Compiled(report, time_ns(runner, inputs), Reach(any_rows=True))

    def packed(self, sequences: Sequences | None, for_batches: bool = False) -> Compiled:
        names, longest = (sequences.packing.inputs, sequences.longest) if sequences else ((), 0)
        report = self._builder.build_packed(
            self._model, self._request, names, longest, self._begin(), for_batches
        )
        inputs = self._check_layers(self._sample, self._plan, is_packed=True)
        with closing(load_now(self._compiler, self._plan)) as runner:
            if sequences:
                self._check_lengths(runner, sequences, CHECKED_LENGTHS)
                self._check_company(runner, sequences)
            else:
                self._check_rows(runner, inputs, CHECKED_ROWS)
            return Compiled(report, time_ns(runner, inputs), Reach(longest, any_rows=True))

    def padded(self, sequences: Sequences, reason: str | None) -> Compiled:
        packing, longest = sequences.packing, sequences.longest
        shorter = (length for length in self._job.lengths or PADDED_LENGTHS if length < longest)
        lengths, request, reports = sorted({*shorter, longest}), self._request, []
        self._begin()
        for length in lengths:
            sample = at_length(self._sample, packing.inputs, length)
            (place := self._plan / str(length)).mkdir()
            shapes = {name: tensor.shape for name, tensor in sample.items()}
            if (
                length == lengths[0]
                and request.earlier
                and (request.earlier / str(length)).is_dir()
            ):
                request = replace(request, earlier=request.earlier / str(length))
            reports.append(self._compiler.build(replace(request, shapes=shapes), place))
            if length == lengths[0]:
                self._check_layers(sample, place)
                request = replace(request, earlier=place)
        serve_lengths(self._plan, lengths, packing)
        with closing(load_now(self._compiler, self._plan)) as runner:
            self._check_lengths(runner, sequences, [1, *(length - 1 for length in lengths)])
            reach = Reach(longest, tuple(lengths), reason=reason)
            return Compiled(_total(reports), time_ns(runner, self._sample), reach)

    def _begin(self) -> Path:
        shutil.rmtree(self._plan, ignore_errors=True)
        self._plan.mkdir()
        return self._plan

    def _check_layers(self, sample: Tensors, source: Path, is_packed: bool = False) -> Tensors:
        given = self._job, self._model, self._reference, sample, source
        return write_expectations(*given, self._folder, self._catalog, is_packed)

    def _check_outputs(self, runner: Runner, trials: Iterable[Tensors]) -> None:
        for inputs in trials:
            check_outputs(self._model, self._reference, runner, inputs, self._catalog.threads)

    def _check_rows(self, runner: Runner, row: Tensors, count: int) -> None:
        scales = np.linspace(0.5, 1, count)
        rows = [{name: (x * k).astype(x.dtype) for name, x in row.items()} for k in scales]
        self._check_outputs(runner, [merge(rows)])

    def _check_lengths(self, runner: Runner, sequences: Sequences, shorter: Iterable[int]) -> None:
        longest = min(sequences.longest, LONGEST_PROBE)
        lengths = sorted({min(length, longest) for length in (*shorter, longest)})
        if has_low_precision(self._model):  # whose tolerance takes three more sessions each time
            lengths = sorted({lengths[0], *lengths[-2:-1]})
        names = sequences.packing.inputs
        self._check_outputs(runner, (at_length(self._sample, names, n) for n in lengths))

    def _check_company(self, runner: Runner, sequences: Sequences) -> None:
        assert isinstance(runner, SequenceRunner)
        packing, lengths = sequences.packing, (min(n, sequences.longest) for n in (19, 5, 34))
        members = [at_length(self._sample, packing.inputs, length) for length in lengths]
        joined = packing.join(members)
        answers = packing.split(runner.run_sequences(joined, packing.lengths(joined)), members)
        for member, answer in zip(members, answers, strict=True):
            if problem := difference(runner.run(member), answer):
                raise UnsupportedModel(f"Packed sequences affect each other: {problem}.")

    def _pictures(self) -> PictureSizes | None:
        if not (sizes := picture_sizes(self._model, self._job.shapes)):
            return None
        serve_pictures(self._plan, sizes)
        spec = describe_model(self._model)
        try:
            with closing(load_now(self._compiler, self._plan)) as runner:
                samplers = (made_up(spec, self._reference, [each]) for each in trial_shapes(sizes))
                self._check_outputs(runner, (sampler(0) for sampler in samplers))
        except (UnsupportedModel, BadInput):  # other sizes then get plans of their own
            serve_pictures(self._plan, None)
            return None
        return sizes


def _total(reports: list[BuildReport]) -> BuildReport:
    return replace(reports[0], activation_bytes=sum(each.activation_bytes for each in reports))


def time_ns(runner: Runner, inputs: Tensors) -> int:
    times_ns = []
    for _ in range(RUNS):
        started_ns = time.monotonic_ns()
        runner.run(inputs)
        times_ns.append(time.monotonic_ns() - started_ns)
    return min(times_ns)
