"""The mixed workload on ResNet-18: who keeps its deadlines, and up to what load.

T is bare ONNX Runtime's time at batch 1, measured before each round. A quarter of the requests
are tight, with a deadline of 3T, and the rest relaxed, with 40T. Load is the rate times T.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.figures import Figures, flags, in_turn, on_time
from benchmarks.peers import launch
from benchmarks.reference import Reference
from benchmarks.servers import Server, duolane_serving
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import RequestClass, assign, poisson, tight_and_relaxed
from duolane.server.loadgen.client import open_loop
from duolane.server.loadgen.report import TARGET, LoadReport, summarize

OURS = "duolane"
LOADS = (0.15, 0.25, 0.35, 0.5, 0.75, 0.8, 0.9, 1.0, 1.5)
HEADLINE_LOADS = (0.5, 0.75, 1.5)  # a peer runs these even after it has failed a lower one

Rounds = Mapping[float, Sequence[LoadReport]]  # by load


@dataclass(frozen=True, slots=True)
class Contender:
    start: Callable[[Reference, Path], AbstractContextManager[Server]]
    # How it is told about a class's deadline, given T. Most have no way.
    sla: Callable[[RequestClass, float], wire.Parameters] = lambda request_class, unit_ms: {}


def _priority_and_timeout(request_class: RequestClass, unit_ms: float) -> wire.Parameters:
    deadline_ms = request_class.deadline_ms or 0
    # Triton's timeout bounds only the wait in its queue, so it must leave room for the run.
    timeout_us = round(1000 * min(deadline_ms - unit_ms, 0.9 * deadline_ms))
    return {"priority": 1 if request_class.name == "tight" else 2, "timeout": timeout_us}


CONTENDERS = {
    OURS: Contender(
        lambda reference, data_root: duolane_serving(reference.model, data_root),
        lambda request_class, _: wire.sla(request_class),
    ),
    "triton": Contender(lambda reference, _: launch.triton(reference, max_batch=8)),
    "triton-priorities": Contender(
        lambda reference, _: launch.triton(reference, max_batch=1, batcher=launch.TWO_PRIORITIES),
        _priority_and_timeout,
    ),
    # Batches gain nothing on a ResNet, and a queue this short sheds what would miss 40T.
    "mosec": Contender(lambda reference, _: launch.mosec(reference, json=False, queue=20)),
    "fastapi": Contender(lambda reference, _: launch.fastapi(reference, json=False)),
}


def main() -> None:
    parser = flags("mixed", __doc__, rounds=5, seconds=5)
    usual = [name for name in CONTENDERS if name != "fastapi"]
    parser.add_argument("--servers", nargs="+", choices=CONTENDERS, default=usual, help="to run")
    parser.add_argument("--loads", nargs="+", type=float, default=LOADS, help="rates times T")
    parser.add_argument("--plot", type=Path, default=Path("docs/on-time.svg"), help="its file")
    options = parser.parse_args()

    reference = Reference("resnet18")
    figures = Figures(options.json, "Load", "Server")
    history: dict[str, dict[float, list[LoadReport]]] = {
        n: defaultdict(list) for n in options.servers
    }
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(CONTENDERS[name].start(reference, options.data_dir))
            for name in options.servers
        }
        for name, server in servers.items():
            # Our two classes may take two lanes, and both must be right.
            for lane in ({"mode": "latency"}, {"mode": "throughput"}) if name == OURS else ({},):
                reference.check(server.address, reference.requests(server.address, lane))
        for load in sorted(options.loads):
            names = [name for name in servers if _worth_running(name, load, history[name])]
            for round_ in range(options.rounds if names else 0):
                unit_ms = reference.unit_ms()
                run = Run(reference, unit_ms, load, options.seconds, seed=round_)
                for name in in_turn(names, round_):
                    report = run.on(servers[name], CONTENDERS[name])
                    history[name][load].append(report)
                    figures.add((load, name), _figures(report, unit_ms))

    _note_capacities(history, figures)
    _plot(history, figures, options.plot)
    print(figures.markdown())


@dataclass(frozen=True, slots=True)
class Run:
    """The same requests at the same times, for each server of a round."""

    reference: Reference
    unit_ms: float
    load: float
    seconds: float
    seed: int

    def on(self, server: Server, contender: Contender) -> LoadReport:
        mix = tight_and_relaxed(self.unit_ms)
        times = poisson(1000 * self.load / self.unit_ms, self.seconds, self.seed)
        requests = {
            c: self.reference.requests(server.address, contender.sla(c, self.unit_ms)) for c in mix
        }
        outcomes = open_loop(server.address, assign(times, mix, self.seed), requests)
        server.wait_until_idle()
        return summarize(outcomes, mix, self.seconds)


def _worth_running(name: str, load: float, rounds: Rounds) -> bool:
    return name == OURS or load in HEADLINE_LOADS or _bracket(rounds)[1] is None


def _figures(report: LoadReport, unit_ms: float) -> dict[str, float]:
    total = report.total
    figures = on_time(report) | {
        "goodput, per T": report.goodput * unit_ms / 1000,
        "late 200s, %": 100 * total.late / total.sent,
        "T, ms": unit_ms,
    }
    if report.send_lag_ms:
        figures["send lag p99, ms"] = report.send_lag_ms.p99
    if total.refusal_ms:
        figures["median refusal, ms"] = total.refusal_ms.p50
    return figures


def _pooled_share(reports: Sequence[LoadReport], name: str) -> float:
    """One round has too few tight requests to tell 95% from 100%, so rounds are pooled."""
    tallies = [report.classes[name] for report in reports if name in report.classes]
    return sum(tally.on_time for tally in tallies) / sum(tally.sent for tally in tallies)


def _bracket(rounds: Rounds) -> tuple[float, float | None]:
    """The first load at which a class missed the target, after the highest load before it."""
    held = 0.0
    for load, reports in sorted(rounds.items()):
        if any(_pooled_share(reports, name) < TARGET for name in reports[0].classes):
            return held, load
        held = load
    return held, None


def _note_capacities(history: Mapping[str, Rounds], figures: Figures) -> None:
    brackets = {name: _bracket(rounds) for name, rounds in history.items()}
    for name, (held, failed) in brackets.items():
        bounds = [f"at least {held}"] * bool(held) + [f"under {failed}"] * bool(failed)
        shares = ", ".join(
            f"{_pooled_share(reports, 'tight'):.1%} / {_pooled_share(reports, 'relaxed'):.1%} "
            f"at {load}"
            for load, reports in history[name].items()
        )
        figures.note(
            f"SLA capacity of {name}: {' and '.join(bounds)}. "
            f"Tight / relaxed on time over all rounds: {shares}."
        )
    peers_failed = [failed for name, (_, failed) in brackets.items() if name != OURS]
    if OURS in brackets and peers_failed and all(peers_failed):
        ratio = brackets[OURS][0] / max(filter(None, peers_failed))
        figures.note(f"Duolane held {ratio:.1f} times the load at which the best peer failed.")


def _plot(history: Mapping[str, Rounds], figures: Figures, path: Path) -> None:
    from duolane.server.loadgen.plot import (
        panels,
    )  # here, since others use `Run` without matplotlib

    path.parent.mkdir(parents=True, exist_ok=True)
    with panels(path, 3, "ResNet-18: 25% tight and 75% relaxed requests") as row:
        tight, relaxed, goodput = row
        for name, rounds in history.items():
            loads = list(rounds)
            width = 3 if name == OURS else 1.2
            for axes, kind in ((tight, "tight"), (relaxed, "relaxed")):
                percents = [100 * _pooled_share(rounds[load], kind) for load in loads]
                axes.plot(loads, percents, "o-", label=name, linewidth=width)
            medians = [figures.median((load, name), "goodput, per T") for load in loads]
            goodput.plot(loads, medians, "o-", linewidth=width)
        for axes, title in (
            (tight, "Tight (3T) on time, %"),
            (relaxed, "Relaxed (40T) on time, %"),
        ):
            axes.axhline(100 * TARGET, color="grey", linestyle=":")
            axes.set(title=title, xlabel="Load", ylim=(0, 103))
        goodput.set(title="Goodput, answers on time per T", xlabel="Load", ylim=(0, None))


if __name__ == "__main__":
    main()
