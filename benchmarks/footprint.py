"""What serving ResNet-18 costs: time to be ready, memory, and time added to a request."""

import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from time import perf_counter

import orjson

from benchmarks.figures import Figures, flags
from benchmarks.reference import Reference
from benchmarks.servers import Server, duolane, duolane_serving, upload
from duolane.server.loadgen.client import TimedResponse, closed_loop, require_ok

MODEL = "resnet18"
MODES = ("latency", "throughput")
TURN_S = 0.1


def main() -> None:
    parser = flags("footprint", __doc__, rounds=5, seconds=1)
    parser.add_argument("--cold-rounds", type=int, default=1, help="first uploads, which are slow")
    options = parser.parse_args()

    reference = Reference(MODEL)
    figures = Figures(options.json, "Figure")

    def add(name: str, value: float) -> None:
        figures.add((name,), {"value": value})

    for _ in range(options.cold_rounds):
        with tempfile.TemporaryDirectory() as empty, duolane(Path(empty), cold=True) as server:
            add("Ready after the first upload, s", upload(server, MODEL))
            _check_both_lanes(server, reference)
            add("PSS after the first upload, MiB", server.pss_mib())

    with duolane_serving(MODEL, options.data_dir):
        pass  # leaves a tuned folder to restart from
    for _ in range(options.rounds):
        start_s = perf_counter()
        with duolane(options.data_dir / MODEL) as server:
            _check_both_lanes(server, reference)
            add("From a restart to an answer from each lane, s", perf_counter() - start_s)
            server.wait_until_idle()
            for name, value in _overheads(server, reference, options.seconds).items():
                add(name, value)
            add("PSS after a restart and requests, MiB", server.pss_mib())
    print(figures.markdown())


def _check_both_lanes(server: Server, reference: Reference) -> None:
    for mode in MODES:
        reference.check(server.address, reference.requests(server.address, {"mode": mode}))


def _overheads(server: Server, reference: Reference, seconds: float) -> dict[str, float]:
    """By the server's own account of the run, and against a run that it had no part in."""
    figures = {}
    for mode in MODES:
        requests = reference.requests(server.address, {"mode": mode})
        answers = list(map(require_ok, closed_loop(server.address, requests, 1, seconds)))
        figures[f"Request, {mode} lane, ms"] = _p50_ms(answers)
        figures[f"Request less its run_ms, {mode} lane, ms"] = statistics.median(
            answer.latency_ms - _run_ms(answer) for answer in answers
        )
    # In short turns, because the machine's speed moves by more than the difference within a second.
    requests = reference.requests(server.address, {"mode": "throughput"})
    figures["Request less bare ONNX Runtime, throughput lane, ms"] = statistics.median(
        _p50_ms(closed_loop(server.address, requests, 1, TURN_S)) - reference.unit_ms(TURN_S)
        for _ in range(round(2 * seconds / TURN_S))
    )
    return figures


def _p50_ms(answers: Iterable[TimedResponse]) -> float:
    return statistics.median(require_ok(answer).latency_ms for answer in answers)


def _run_ms(answer: TimedResponse) -> float:
    length = int(answer.headers[b"inference-header-content-length"])
    return orjson.loads(answer.body[:length])["parameters"]["run_ms"]


if __name__ == "__main__":
    main()
