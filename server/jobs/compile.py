"""Compiles a plan, and times it beside ONNX Runtime."""

import time
from collections.abc import Sequence
from pathlib import Path

from duolane.backends.base import HOST, BuildRequest, Runner, load_now
from duolane.backends.catalog import OVERLAY, Catalog
from duolane.backends.ort.cpu import CpuBackend
from duolane.models.spec import Tensors
from duolane.server.engine.job_messages import Compile, Compiled
from duolane.server.jobs.expectations import write_expectations

FEWEST_ROUNDS = 3
MOST_ROUNDS = 200
TIMING_BUDGET_NS = 500_000_000


def compile_plan(job: Compile, folder: Path, catalog: Catalog) -> Compiled:
    model, plan = Path(job.model), folder / "plan"
    plan.mkdir()
    compiler = catalog.compiler(job.device)
    request = BuildRequest(model, job.shapes, job.host_nodes, job.memory_budget_bytes, job.tune_s)
    report = compiler.build(request, plan)

    reference = load_now(CpuBackend(catalog.threads), model)
    inputs = write_expectations(job, reference, folder, catalog)
    if job.device.backend == OVERLAY:  # a board has one owner, and that is its worker
        return Compiled(report, 0, None)

    runners = [load_now(compiler, plan)]
    if job.rival:
        is_reference = job.rival.hardware == HOST
        runners.append(reference if is_reference else load_now(catalog.open(job.rival), model))
    run_ns, *rival_ns = _race(runners, inputs)
    return Compiled(report, run_ns, rival_ns[0] if rival_ns else None)


def _race(runners: Sequence[Runner], inputs: Tensors) -> list[int]:
    """Each one's best time, taking turns. This process is paused and crowded: only bests count."""
    times_ns: list[list[int]] = [[] for _ in runners]
    for rounds in range(1, MOST_ROUNDS + 1):
        for runner, taken_ns in zip(runners, times_ns, strict=True):
            started_ns = time.monotonic_ns()
            runner.run(inputs)
            taken_ns.append(time.monotonic_ns() - started_ns)
        if rounds >= FEWEST_ROUNDS and rounds * sum(map(min, times_ns)) > TIMING_BUDGET_NS:
            break
    return [min(taken_ns) for taken_ns in times_ns]
