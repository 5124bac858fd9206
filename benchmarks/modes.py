"""`auto` against each pinned mode: is choosing a lane ever worse than being told one?

The mix is that of `benchmarks.mixed`, and load is the rate times T. Deadlines count from at
least 5 ms, so wide and minilm get at least 15 and 200 ms: 3T would be within the client's jitter.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from benchmarks.figures import Figures, flags, in_turn, on_time
from benchmarks.reference import Reference
from benchmarks.servers import Server, duolane_serving
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import Mix, assign, poisson, replay, tight_and_relaxed
from duolane.server.loadgen.client import open_loop
from duolane.server.loadgen.report import LoadReport, summarize
from duolane.server.loadgen.trace import read_trace

PINNED = ("latency", "throughput")
MODES = ("auto", *PINNED)
SHORTEST_UNIT_MS = 5.0


@dataclass(frozen=True, slots=True)
class Workload:
    model: str
    loads: Sequence[float]
    is_traced: bool = False


WORKLOADS = {
    "resnet18": Workload("resnet18", (0.75, 1.5)),
    "minilm": Workload("minilm", (0.75, 1.5)),
    "wide": Workload("wide", (0.75, 2.0)),  # batching carries it well past a load of 1
    "bursty": Workload("resnet18", (0.75,), is_traced=True),
}


def main() -> None:
    parser = flags("modes", __doc__, rounds=5, seconds=2.5)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="to run"
    )
    parser.add_argument("--loads", nargs="+", type=float, help="instead of each workload's own")
    parser.add_argument("--trace", type=Path, help="the arrival times of the bursty workload")
    options = parser.parse_args()
    if "bursty" in options.workloads and not options.trace:
        sys.exit("The bursty workload needs --trace FILE. Or leave it out of --workloads.")
    trace = read_trace(options.trace) if options.trace else []

    figures = Figures(options.json, "Workload", "Load", "Mode")
    for name in options.workloads:
        workload = WORKLOADS[name]
        reference = Reference(workload.model)
        with duolane_serving(workload.model, options.data_dir) as server:
            for mode in PINNED:
                reference.check(server.address, reference.requests(server.address, {"mode": mode}))
            server.wait_until_idle()
            for load, round_ in product(options.loads or workload.loads, range(options.rounds)):
                unit_ms = reference.unit_ms(seconds=0.25)
                mix = tight_and_relaxed(max(unit_ms, SHORTEST_UNIT_MS))
                rate = 1000 * load / unit_ms
                if workload.is_traced:
                    times = replay(trace, rate, options.seconds, start=round_ / options.rounds)
                else:
                    times = poisson(rate, options.seconds, seed=round_)
                run = Run(server, reference, mix, times, options.seconds, seed=round_)
                reports = {mode: run.in_mode(mode) for mode in in_turn(MODES, round_)}
                for mode in MODES:
                    figures.add((name, load, mode), _figures(mode, reports, unit_ms))
    print(figures.markdown())


@dataclass(frozen=True, slots=True)
class Run:
    """The same requests at the same times, for each mode of a round."""

    server: Server
    reference: Reference
    mix: Mix
    times: Sequence[float]
    seconds: float
    seed: int

    def in_mode(self, mode: str) -> LoadReport:
        address = self.server.address
        requests = {
            c: self.reference.requests(address, {**wire.sla(c), "mode": mode}) for c in self.mix
        }
        outcomes = open_loop(address, assign(self.times, self.mix, self.seed), requests)
        return summarize(outcomes, self.mix, self.seconds)


def _figures(mode: str, reports: dict[str, LoadReport], unit_ms: float) -> dict[str, float]:
    report = reports[mode]
    figures = on_time(report) | {"goodput, per T": report.goodput * unit_ms / 1000}
    best_pinned = max(reports[pinned].goodput for pinned in PINNED)
    if mode == "auto" and best_pinned:
        figures["times the better pinned mode"] = report.goodput / best_pinned
        figures["T, ms"] = unit_ms
        figures["tight deadline, ms"] = report.mix[0].deadline_ms or 0
    return figures


if __name__ == "__main__":
    main()
