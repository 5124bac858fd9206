"""Does `duolane simulate` predict the real server's goodput on the mixed workload?

It is given what a user would give it: the model's description, and the time that serving adds to
a request. Nothing is fitted to the runs that it predicts.
"""

import statistics

import httpx
import orjson

from benchmarks.figures import Figures, flags
from benchmarks.mixed import CONTENDERS, OURS, Run
from benchmarks.reference import Reference
from benchmarks.servers import Server, duolane_serving
from duolane.server.loadgen.arrivals import tight_and_relaxed
from duolane.server.loadgen.client import closed_loop, require_ok
from duolane.server.loadgen.simulation import Simulation, parse_profile


def main() -> None:
    parser = flags("simulation", __doc__, rounds=5, seconds=4)
    parser.add_argument("--loads", nargs="+", type=float, default=(1.5, 2.5), help="rates times T")
    options = parser.parse_args()

    reference = Reference("resnet18")
    figures = Figures(options.json, "Load")
    with duolane_serving(reference.model, options.data_dir) as server:
        url = f"http://{server.address}/models/{reference.model}"
        lanes = parse_profile(httpx.get(url, trust_env=False).content)
        overhead_ms = _overhead_ms(server, reference)
        for seed in range(options.rounds):
            for load in options.loads:
                unit_ms = reference.unit_ms()
                run = Run(reference, unit_ms, load, options.seconds, seed)
                real = run.on(server, CONTENDERS[OURS]).goodput
                mix = tight_and_relaxed(unit_ms)
                simulation = Simulation(
                    lanes, mix, None, run.seconds, seed, overhead_ms=overhead_ms
                )
                predicted = simulation.report(1000 * load / unit_ms).goodput
                row = {"real, answers/s": real, "simulated, answers/s": predicted}
                figures.add((load,), row | {"error, %": 100 * (predicted / real - 1)})
    figures.note(f"Serving added {overhead_ms:.2f} ms to a request.")
    print(figures.markdown())


def _overhead_ms(server: Server, reference: Reference) -> float:
    added_ms = []
    for answer in closed_loop(server.address, reference.requests(server.address, {}), 1, 1):
        length = int(require_ok(answer).headers[b"inference-header-content-length"])
        added_ms.append(
            answer.latency_ms - orjson.loads(answer.body[:length])["parameters"]["run_ms"]
        )
    return statistics.median(added_ms)


if __name__ == "__main__":
    main()
