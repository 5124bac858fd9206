"""Compiles a plan, and runs it here first, where a crash costs no worker."""

import time
from pathlib import Path

from duolane.backends.base import BuildRequest, Runner, load_now
from duolane.backends.catalog import OVERLAY, Catalog
from duolane.backends.ort.cpu import CpuBackend
from duolane.models.spec import Tensors
from duolane.server.build.jobs.expectations import write_expectations
from duolane.server.build.messages import Compile, Compiled

RUNS = 2  # the first is slow


def compile_plan(job: Compile, folder: Path, catalog: Catalog) -> Compiled:
    model, plan = Path(job.model), folder / "plan"
    plan.mkdir()
    compiler = catalog.compiler(job.device)
    request = BuildRequest(model, job.shapes, job.host_nodes, job.memory_budget_bytes, job.tune_s)
    report = compiler.build(request, plan)

    reference = load_now(CpuBackend(catalog.threads), model)
    inputs = write_expectations(job, reference, folder, catalog)
    if job.device.backend == OVERLAY:  # a board has one owner, and that is its worker
        return Compiled(report, 0)
    runner = load_now(compiler, plan)
    return Compiled(report, min(_time_ns(runner, inputs) for _ in range(RUNS)))


def _time_ns(runner: Runner, inputs: Tensors) -> int:
    started_ns = time.monotonic_ns()
    runner.run(inputs)
    return time.monotonic_ns() - started_ns
