"""MLPerf LoadGen's Server scenario drives Duolane: a check by a harness that we did not write.

This is not an MLPerf result. The run is short, its input is random, and nobody has reviewed it.
"""

import asyncio
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import mlperf_loadgen as loadgen
import uvloop

from benchmarks.figures import Figures, flags
from benchmarks.reference import Reference
from benchmarks.servers import duolane_serving
from duolane.server.loadgen.client import ConnectionPool, TimedResponse
from duolane.server.loadgen.report import OK
from duolane.server.loadgen.wire import Address, EncodedRequest

MODEL = "resnet18"


def main() -> None:
    # LoadGen needs 459 queries to vouch for a 99th percentile, and more for each one over it.
    parser = flags("mlperf_server", __doc__, rounds=1, seconds=30)
    parser.add_argument("--load", type=float, default=0.5, help="the rate times T")
    parser.add_argument("--bound", type=float, default=10, help="on the 99th percentile, in T")
    options = parser.parse_args()

    reference = Reference(MODEL)
    figures = Figures(options.json, "Load", "Bound")
    with duolane_serving(MODEL, options.data_dir) as server:
        reference.check(server.address, reference.requests(server.address, {}))
        for round_ in range(options.rounds):
            unit_ms = reference.unit_ms()
            bound_ms = options.bound * unit_ms
            settings = _settings(1000 * options.load / unit_ms, bound_ms, options.seconds, round_)
            # LoadGen has no notion of a refusal: it would count one as a fast answer.
            sla = {"deadline_ms": bound_ms, "on_miss": "run"}
            (request,) = reference.requests(server.address, sla)
            summary = uvloop.run(_drive(server.address, request, settings))
            figures.add(
                (options.load, f"{options.bound:g}T"),
                {
                    "queries/s": float(summary["Completed samples per second"]),
                    "p50, ms": int(summary["50.00 percentile latency (ns)"]) / 1e6,
                    "p99, ms": int(summary["99.00 percentile latency (ns)"]) / 1e6,
                    "bound, ms": bound_ms,
                },
            )
            checks = ("Result is", "Performance constraints satisfied", "Early stopping satisfied")
            figures.note("LoadGen says: " + "; ".join(f"{c}: {summary[c]}" for c in checks) + ".")
    figures.note("This is not an MLPerf result.")
    print(figures.markdown())


def _settings(rate: float, bound_ms: float, seconds: float, seed: int) -> loadgen.TestSettings:
    settings = loadgen.TestSettings()
    settings.scenario = loadgen.TestScenario.Server
    settings.mode = loadgen.TestMode.PerformanceOnly
    settings.server_target_qps = rate
    settings.server_target_latency_ns = round(bound_ms * 1e6)
    settings.server_target_latency_percentile = 0.99
    settings.min_duration_ms = round(seconds * 1000)
    settings.min_query_count = 1
    settings.schedule_rng_seed = seed
    return settings


async def _drive(
    address: Address, request: EncodedRequest, settings: loadgen.TestSettings
) -> dict[str, str]:
    """LoadGen keeps the clock on its own thread, and the event loop only carries its queries."""
    loop = asyncio.get_running_loop()
    failures: list[int] = []

    def complete(query_id: int, answer: TimedResponse) -> None:
        if answer.status != OK:
            failures.append(answer.status)
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query_id, 0, 0)])

    with ThreadPoolExecutor(max_workers=1) as thread:
        async with ConnectionPool(address, size=16) as pool:

            def issue(queries: Sequence[loadgen.QuerySample]) -> None:
                for query in queries:
                    loop.call_soon_threadsafe(pool.send, request, partial(complete, query.id))

            system = loadgen.ConstructSUT(issue, lambda: None)
            summary = await loop.run_in_executor(thread, _test, system, settings)
            loadgen.DestroySUT(system)
    if failures:
        raise RuntimeError(f"{len(failures)} queries failed, with statuses {set(failures)}.")
    return summary


def _test(system: int, settings: loadgen.TestSettings) -> dict[str, str]:
    """The lines of LoadGen's summary, by what stands before their colon."""
    library = loadgen.ConstructQSL(1, 1, lambda indices: None, lambda indices: None)
    with tempfile.TemporaryDirectory() as folder:
        logs = loadgen.LogSettings()
        logs.log_output.outdir = folder
        logs.enable_trace = False
        loadgen.StartTestWithLogSettings(system, library, settings, logs)
        lines = Path(folder, "mlperf_log_summary.txt").read_text().splitlines()
    loadgen.DestroyQSL(library)
    return {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}


if __name__ == "__main__":
    main()
