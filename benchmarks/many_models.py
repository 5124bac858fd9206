"""What a request to a tiny model costs with many others loaded, against a server with only it.

All are the same file, so that it is compiled once. Each name still has its own runners and costs.
"""

import statistics
from contextlib import ExitStack
from time import perf_counter

import numpy as np

from benchmarks.figures import Figures, flags, in_turn
from benchmarks.servers import Server, duolane, upload
from duolane.server.loadgen import wire
from duolane.server.loadgen.client import closed_loop, require_ok

INPUTS = {"x": np.ones((1, 16), np.float32)}
CONNECTIONS = 32


def main() -> None:
    parser = flags("many_models", __doc__, rounds=7, seconds=0.7)
    parser.add_argument("--models", type=int, default=200, help="on the crowded server")
    options = parser.parse_args()

    figures = Figures(options.json, "Models", "Requests go to")
    with ExitStack() as stack:
        servers = {}
        for count in (1, options.models):
            servers[count] = stack.enter_context(duolane(options.data_dir / f"many-{count}"))
            for number in range(count):
                upload(servers[count], "tiny", name=f"m{number}")
            servers[count].wait_until_idle()
        cases = [(1, 1), (options.models, 1), (options.models, options.models)]
        for round_ in range(options.rounds):
            costs = {
                (loaded, asked): _costs(servers[loaded], asked, options.seconds)
                for loaded, asked in in_turn(cases, round_)
            }
            for case in cases:
                ratios = {f"{k}, times one's": v / costs[1, 1][k] for k, v in costs[case].items()}
                figures.add(case, costs[case] | ratios)
        figures.note(f"PSS with all of them: {servers[options.models].pss_mib():.0f} MiB.")
    print(figures.markdown())


def _costs(server: Server, asked: int, seconds: float) -> dict[str, float]:
    requests = [wire.infer(server.address, f"m{number}", INPUTS, {}) for number in range(asked)]
    alone = closed_loop(server.address, requests, 1, seconds)
    start_s = perf_counter()
    crowd = list(map(require_ok, closed_loop(server.address, requests, CONNECTIONS, seconds)))
    return {
        f"us each at {CONNECTIONS}": 1e6 * (perf_counter() - start_s) / len(crowd),
        "p50 alone, ms": statistics.median(require_ok(answer).latency_ms for answer in alone),
    }


if __name__ == "__main__":
    main()
