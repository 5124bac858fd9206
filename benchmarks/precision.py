"""`precision=auto` against FP32 alone, on the mixed workload of `benchmarks.mixed`."""

import io
from itertools import product

import httpx
import numpy as np

from benchmarks.figures import Figures, flags, in_turn, on_time
from benchmarks.reference import Reference
from benchmarks.servers import Server, duolane_serving
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import assign, poisson, tight_and_relaxed
from duolane.server.loadgen.client import open_loop
from duolane.server.loadgen.report import LoadReport, summarize

MODEL = "resnet18"
PRECISIONS = ("fp32", "auto", "int8")
MOST_ERROR = 0.15  # of the largest output. `benchmarks.accuracy` is the measure of accuracy


def main() -> None:
    parser = flags("precision", __doc__, rounds=5, seconds=4)
    parser.add_argument("--loads", nargs="+", type=float, default=(1, 3), help="rates times T")
    options = parser.parse_args()

    reference = Reference(MODEL)
    figures = Figures(options.json, "Load", "Precision")
    with duolane_serving(MODEL, options.data_dir / "precision") as server:
        _quantize(server, reference)
        _check(server, reference)
        server.wait_until_idle()
        for load, round_ in product(options.loads, range(options.rounds)):
            unit_ms = reference.unit_ms()
            runs = {
                precision: _run(
                    server, reference, precision, unit_ms, load, options.seconds, round_
                )
                for precision in in_turn(PRECISIONS, round_)
            }
            for precision in PRECISIONS:
                report, int8_share = runs[precision]
                measured = {
                    "goodput, per T": report.goodput * unit_ms / 1000,
                    "times FP32's": report.goodput / runs["fp32"][0].goodput,
                    "answers in INT8, %": 100 * int8_share,
                    "T, ms": unit_ms,
                }
                figures.add((load, precision), on_time(report) | measured)
    print(figures.markdown())


def _quantize(server: Server, reference: Reference) -> None:
    """On inputs like those that are sent, unless an earlier run has left a variant."""
    url = f"http://{server.address}/models/{MODEL}/quantize"
    answer = httpx.get(url, trust_env=False)
    if not answer.is_success:
        ((name, sample),) = reference.samples[0].items()
        noise = np.random.default_rng(0).normal(
            sample.mean(), sample.std(), (16, *sample.shape[1:])
        )
        np.savez(samples := io.BytesIO(), **{name: noise.astype(np.float32)})
        floor = {"min_agreement": 0, "max_error": MOST_ERROR}
        answer = httpx.post(
            url, content=samples.getvalue(), params=floor, timeout=600, trust_env=False
        )
    if not answer.raise_for_status().json()["used_by_auto"]:
        raise RuntimeError(f"The variant is not one that auto would use: {answer.text}")


def _check(server: Server, reference: Reference) -> None:
    for mode in ("latency", "throughput"):
        reference.check(server.address, reference.requests(server.address, {"mode": mode}))
        requests = reference.requests(server.address, {"mode": mode, "precision": "int8"})
        reference.check(server.address, requests, tolerance=MOST_ERROR)


def _run(
    server: Server,
    reference: Reference,
    precision: str,
    unit_ms: float,
    load: float,
    seconds: float,
    seed: int,
) -> tuple[LoadReport, float]:
    """And the share of the answers that came from the variant."""
    mix = tight_and_relaxed(unit_ms)
    times = poisson(1000 * load / unit_ms, seconds, seed)
    requests = {
        c: reference.requests(server.address, {**wire.sla(c), "precision": precision}) for c in mix
    }
    outcomes = open_loop(server.address, assign(times, mix, seed), requests)
    server.wait_until_idle()
    served = [outcome.precision for outcome in outcomes if outcome.precision]
    return summarize(outcomes, mix, seconds), served.count("int8") / len(served)


if __name__ == "__main__":
    main()
