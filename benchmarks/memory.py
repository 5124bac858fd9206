"""Whether memory levels off: over uploads and deletions, and over a long run of mixed traffic."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import linear_regression
from time import monotonic

import httpx
import numpy as np
import orjson

from benchmarks.figures import Figures, flags
from benchmarks.servers import Server, duolane, send_model
from benchmarks.workloads import mlp
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import RequestClass, assign, poisson
from duolane.server.loadgen.client import ask, open_loop, require_ok

WIDTH = 512
SLICE_S = 10
SOAKED_MODELS = 4
SOAK_BUDGET_MIB = 60  # holds three of them, so that they keep leaving and coming back
MIX = (
    RequestClass("impossible", 0.01, 5),
    RequestClass("tight", 5, 20),
    RequestClass("relaxed", 500, 50),
    RequestClass("none", None, 25),
)


def main() -> None:
    parser = flags("memory", __doc__, rounds=50, seconds=600)
    parser.add_argument("--rate", type=float, default=100, help="requests/s in the soak")
    parser.add_argument(
        "--models",
        choices=("compiled", "tiny", "known"),
        default="compiled",
        help="what each cycle uploads: a new network for OpenCL; a new tiny one for ONNX Runtime; "
        "or a tiny one whose file another model has, which needs no builder and is the quickest",
    )
    parser.add_argument("--one-name", action="store_true", help="every cycle uses the same name")
    options = parser.parse_args()

    figures = Figures(options.json, "Test", "Part")
    with tempfile.TemporaryDirectory() as folder:
        if options.rounds:
            with duolane(Path(folder, "cycles")) as server:
                samples = _cycles(server, options.rounds, options.models, options.one_name)
                _report(figures, "cycles", samples)
                _report_growth(figures, samples)
        if options.seconds:
            budget = ("--memory-budget-mib", SOAK_BUDGET_MIB, "--tune-s", 0)
            with duolane(Path(folder, "soak"), *budget) as server:
                _report(figures, "soak", _soak(server, options.seconds, options.rate, figures))
    print(figures.markdown())


def _network(number: int) -> bytes:
    """Each has weights and kernels of its own."""
    return mlp((WIDTH, 2048 + 16 * number, WIDTH)).SerializeToString()


def _request(
    server: Server, name: str, rows: int, parameters: wire.Parameters
) -> wire.EncodedRequest:
    return wire.infer(server.address, name, {"x": np.ones((rows, WIDTH), np.float32)}, parameters)


def _tiny(number: int) -> bytes:
    model = mlp((WIDTH, 1))
    model.doc_string = str(number)  # which makes it another file
    return model.SerializeToString()


def _cycles(server: Server, count: int, models: str, one_name: bool) -> list[dict[str, float]]:
    config = {"backends": {"latency": "opencl" if models == "compiled" else "onnxruntime"}}
    make = {"compiled": _network, "tiny": _tiny, "known": lambda _: _tiny(0)}[models]
    if models == "known":
        send_model(server, "known", make(0), config)
    samples, url = [], f"http://{server.address}/models"
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
        for number in range(count):
            name = "m" if one_name else f"m{number}"
            files = {"model": make(number), "config": orjson.dumps(config)}
            client.put(name, files=files).raise_for_status()
            for mode in ("latency", "throughput"):
                require_ok(ask(server.address, _request(server, name, 1, {"mode": mode})))
            client.delete(name).raise_for_status()
            samples.append(_usage(server))
    return samples


def _soak(server: Server, seconds: float, rate: float, figures: Figures) -> list[dict[str, float]]:
    names = [f"m{number}" for number in range(SOAKED_MODELS)]
    for number, name in enumerate(names):
        send_model(server, name, _network(number), {"backends": {"latency": "opencl"}})
    samples, statuses, until_s = [], [], monotonic() + seconds
    while monotonic() < until_s:
        seed = len(samples)
        in_use = [name for number, name in enumerate(names) if number != seed % SOAKED_MODELS]
        requests = {
            c: [_request(server, name, rows, wire.sla(c)) for name in in_use for rows in (1, 1, 7)]
            for c in MIX
        }
        arrivals = assign(poisson(rate, SLICE_S, seed), MIX, seed)
        statuses += [outcome.status for outcome in open_loop(server.address, arrivals, requests)]
        samples.append(_usage(server))
    counts = ", ".join(f"{statuses.count(each)} x {each}" for each in sorted(set(statuses)))
    figures.note(f"The soak's answers: {counts}.")
    return samples


def _usage(server: Server) -> dict[str, float]:
    """Not the PSS, which moves when another program starts to share a library."""
    processes = [server.process, *server.process.children()]
    private = [(info := each.memory_info()).rss - info.shared for each in processes]
    return {
        "private, MiB": sum(private) / 2**20,
        "the server's own, MiB": private[0] / 2**20,
        "the workers', MiB": sum(private[1:]) / 2**20,
        "resident, MiB": sum(each.memory_info().rss for each in processes) / 2**20,
        "descriptors": sum(each.num_fds() for each in processes),
        "threads": sum(each.num_threads() for each in processes),
    }


def _report(figures: Figures, test: str, samples: Sequence[dict[str, float]]) -> None:
    # Some of a long run's samples are enough for its medians, and each one is printed and saved.
    for i in range(0, len(samples), max(1, len(samples) // 100)):
        figures.add((test, f"fifth {1 + 5 * i // len(samples)}"), samples[i])


def _report_growth(figures: Figures, samples: Sequence[dict[str, float]]) -> None:
    """Without the first fifth, in which the dashboard's history and the allocators' pools fill."""
    if len(later := samples[len(samples) // 5 :]) > 1:
        own, workers = (
            1024 * linear_regression(range(len(later)), [each[key] for each in later]).slope
            for key in ("the server's own, MiB", "the workers', MiB")
        )
        figures.note(
            f"After the first fifth, the server grew by {own:.1f} KiB a cycle, and its workers by "
            f"{workers:.1f}."
        )


if __name__ == "__main__":
    main()
