"""ResNet-18 in the throughput lane with requests of many rows, against bare ONNX Runtime."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort
import orjson

from benchmarks.figures import Figures, flags, in_turn
from benchmarks.reference import assert_close, on_first_core, pinned_session
from benchmarks.servers import Server, duolane_serving
from benchmarks.workloads import model_file
from duolane.models.spec import Tensor, Tensors
from duolane.server.loadgen import wire
from duolane.server.loadgen.client import TimedResponse, ask, closed_loop, require_ok

MODEL = "resnet18"
ROWS = (1, 2, 3, 5, 8, 13, 21, 32)


def main() -> None:
    parser = flags("batches", __doc__, rounds=5, seconds=0.2)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS, help="in a request")
    options = parser.parse_args()

    session = pinned_session(model_file(MODEL))
    name, random = session.get_inputs()[0].name, np.random.default_rng(0)
    figures = Figures(options.json, "Rows", "Backend")
    with duolane_serving(MODEL, options.data_dir) as server:
        for rows in options.rows:
            inputs = {name: random.standard_normal((rows, 3, 224, 224), np.float32)}
            request = wire.infer(server.address, MODEL, inputs, {"mode": "throughput"})
            expected = session.run(None, inputs)[0]
            _checked(ask(server.address, request), expected)
            turns = {
                "ours": partial(_served, server, request, expected, options.seconds),
                "bare": partial(_bare_ms, session, inputs, options.seconds),
            }
            for round_ in range(options.rounds):
                results = {}
                for turn in in_turn(turns, round_):
                    server.wait_until_idle()
                    results[turn] = turns[turn]()
                backends = " and ".join(sorted({each["backend"] for each in results["ours"]}))
                run_ms = statistics.median(each["run_ms"] for each in results["ours"])
                measured = {
                    "Duolane's run_ms": run_ms,
                    "ONNX Runtime, ms": results["bare"],
                    "speed / ONNX Runtime's": results["bare"] / run_ms,
                }
                figures.add((rows, backends), measured)
    print(figures.markdown())


def _served(
    server: Server, request: wire.EncodedRequest, expected: Tensor, seconds: float
) -> Sequence[dict[str, Any]]:
    return [_checked(each, expected) for each in closed_loop(server.address, [request], 1, seconds)]


def _checked(answer: TimedResponse, expected: Tensor) -> dict[str, Any]:
    """Returns how the request was served."""
    length = int(require_ok(answer).headers[b"inference-header-content-length"])
    assert_close(np.frombuffer(answer.body[length:], np.float32), expected)
    return orjson.loads(answer.body[:length])["parameters"]


def _bare_ms(session: ort.InferenceSession, inputs: Tensors, seconds: float) -> float:
    times_s: list[float] = []
    until_s = time.perf_counter() + seconds
    with on_first_core():
        while (start_s := time.perf_counter()) < until_s or not times_s:
            session.run(None, inputs)
            times_s.append(time.perf_counter() - start_s)
    return 1000 * statistics.median(times_s)


if __name__ == "__main__":
    main()
