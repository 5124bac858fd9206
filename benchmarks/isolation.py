"""The mixed workload on ResNet-18 while another caller sends deadly or huge requests."""

import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import onnx.parser

from benchmarks.figures import Figures, flags, in_turn, on_time
from benchmarks.reference import Reference
from benchmarks.servers import Server, duolane, duolane_serving, send_model, upload
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import assign, poisson, tight_and_relaxed
from duolane.server.loadgen.client import open_loop
from duolane.server.loadgen.report import summarize

SERVED = "resnet18"
OTHER_ADDRESS = "127.0.0.2"  # on loopback too, and another caller to the server
PAUSE_S = 0.05  # between the other caller's requests, whatever their answers

DIVIDE = "(int64[N] a, int64[N] b) => (int64[N] y) { y = Div(a, b) }"
LOOP = """(int64 turns, float[2] start) => (float[2] y) {
    y = Loop(turns, , start) <body = turn (int64 i, bool go, float[2] x) =>
        (bool more, float[2] next) { more = Identity(go) next = Tanh(x) }>
}"""
OUTER_PRODUCT = """(float[N, 1] x) => (float[N, 1] y) {
    size = Constant<value = int64[2] {2048, 2048}>()
    w = ConstantOfShape<value = float[1] {0.001}>(size)
    width = Constant<value = int64[2] {1, 2048}>()
    a = Expand(x, width)
    b = MatMul(a, w)
    y = ReduceMax<axes = [1]>(b)
}"""

# Each is a model and its n-th input. No two inputs are the same, so none can be refused unseen.
Inputs = Callable[[int], dict[str, Any]]
OTHERS: dict[str, tuple[str, Inputs] | None] = {
    "nothing": None,
    "crashing inputs": (DIVIDE, lambda n: {"a": [-(2**63), n], "b": [-1, 1]}),
    "endless inputs": (LOOP, lambda n: {"turns": 10**12 + n, "start": [1, 2]}),
    "30,000 rows at a time": (OUTER_PRODUCT, lambda n: {"x": [[n]] * 30_000}),
}


def main() -> None:
    parser = flags("isolation", __doc__, rounds=3, seconds=30)
    parser.add_argument("--load", type=float, default=0.5, help="the rate times T")
    options = parser.parse_args()

    reference = Reference(SERVED)
    with duolane_serving(SERVED, options.data_dir):
        pass  # leaves a tuned folder to copy, so that each run meets a server that suspects nobody
    figures = Figures(options.json, "The other caller sends")
    for round_ in range(options.rounds):
        for name, other in in_turn(OTHERS.items(), round_):
            with tempfile.TemporaryDirectory() as scratch:
                data_dir = shutil.copytree(options.data_dir / SERVED, Path(scratch, "data"))
                with duolane(data_dir) as server:
                    upload(server, SERVED, wait="tuned")
                    if other:
                        text = f'<ir_version: 8, opset_import: ["": 17]> g {other[0]}'
                        model = onnx.parser.parse_model(text).SerializeToString()
                        send_model(server, "other", model, {"backends": {"latency": "onnxruntime"}})
                    server.wait_until_idle()
                    unit_ms = reference.unit_ms()
                    mix = tight_and_relaxed(unit_ms)
                    requests = {c: reference.requests(server.address, wire.sla(c)) for c in mix}
                    times = poisson(1000 * options.load / unit_ms, options.seconds, round_)
                    with _other_caller(server, other and other[1]) as statuses:
                        outcomes = open_loop(server.address, assign(times, mix, round_), requests)
            shares = on_time(summarize(outcomes, mix, options.seconds))
            shares["all on time, %"] = 100 * sum(o.on_time for o in outcomes) / len(outcomes)
            figures.add((name,), shares | {"the other's answers": statuses.total()})
    print(figures.markdown())


@contextmanager
def _other_caller(server: Server, inputs: Inputs | None) -> Iterator[Counter[int]]:
    """Two connections, each of which gives up on a request after 5 s and sends the next."""
    statuses: Counter[int] = Counter()
    numbers, is_over = count(), threading.Event()

    def keep_sending(inputs: Inputs) -> None:
        transport = httpx.HTTPTransport(local_address=OTHER_ADDRESS)
        with httpx.Client(transport=transport, timeout=5, trust_env=False) as client:
            while not is_over.wait(PAUSE_S):
                with suppress(httpx.TimeoutException):
                    url = f"{server.address.url}/models/other/predict"
                    answer = client.post(url, json={"inputs": inputs(next(numbers))})
                    statuses[answer.status_code] += 1

    with ThreadPoolExecutor(2) as threads:
        senders = [threads.submit(keep_sending, inputs) for _ in range(2)] if inputs else []
        try:
            yield statuses
        finally:
            is_over.set()
    for sender in senders:
        sender.result()


if __name__ == "__main__":
    main()
