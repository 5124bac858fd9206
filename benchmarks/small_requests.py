"""A tiny model over JSON, where only the server's own cost shows. Needs wrk."""

import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import numpy as np
import orjson

from benchmarks.figures import Figures, flags, in_turn
from benchmarks.peers import launch
from benchmarks.reference import Reference, assert_close
from benchmarks.servers import Server, duolane_serving
from duolane.server.loadgen import wire
from duolane.server.loadgen.client import ask, require_ok

OURS = "duolane"
PATH = f"{wire.model_path('tiny')}/infer"
P50, RATE = "p50 at 1 connection, ms", "requests/s at 32"

STARTERS: dict[str, Callable[[Reference, Path], AbstractContextManager[Server]]] = {
    OURS: lambda reference, data_root: duolane_serving(reference.model, data_root),
    "duolane-keys": lambda reference, data_root: duolane_serving(
        reference.model, data_root / "keys", key=secrets.token_urlsafe()
    ),
    "fastapi": lambda reference, _: launch.fastapi(reference, json=True),
    "triton": lambda reference, _: launch.triton(reference, max_batch=32),
    "mosec": lambda reference, _: launch.mosec(reference, json=True),
    "mosec-batching": lambda reference, _: launch.mosec(reference, json=True, max_batch=16),
}


def main() -> None:
    parser = flags("small_requests", __doc__, rounds=5, seconds=1)
    parser.add_argument(
        "--servers", nargs="+", choices=STARTERS, default=list(STARTERS), help="to run"
    )
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk: apt-get install wrk.")

    reference = Reference("tiny")
    body = json_body(reference)
    figures = Figures(options.json, "Server")
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(STARTERS[name](reference, options.data_dir))
            for name in options.servers
        }
        for server in servers.values():
            answer = require_ok(ask(server.address, wire.post(server.address, PATH, body)))
            (output,) = orjson.loads(answer.body)["outputs"]
            assert_close(np.array(output["data"]), reference.expected[0])
        for round_ in range(options.rounds):
            measured = {
                name: _measure(servers[name], body, options.seconds)
                for name in in_turn(servers, round_)
            }
            for name, theirs in measured.items():
                ours = measured.get(OURS) if name != OURS else None
                figures.add((name,), theirs | (_ratios(ours, theirs) if ours else {}))
    print(figures.markdown())


def json_body(reference: Reference) -> bytes:
    ((name, tensor),) = reference.samples[0].items()
    described = {"name": name, "shape": tensor.shape, "datatype": "FP32", "data": tensor.ravel()}
    return orjson.dumps({"inputs": [described]}, option=orjson.OPT_SERIALIZE_NUMPY)


def _ratios(ours: dict[str, float], theirs: dict[str, float]) -> dict[str, float]:
    return {
        "p50, Duolane / this server": ours[P50] / theirs[P50],
        "rate, Duolane / this server": ours[RATE] / theirs[RATE],
    }


def _measure(server: Server, body: bytes, seconds: float) -> dict[str, float]:
    alone, crowded = (wrk(server, body, connections, seconds) for connections in (1, 32))
    return {P50: alone["p50_us"] / 1000, RATE: 1e6 * crowded["requests"] / crowded["duration_us"]}


def wrk(
    server: Server, body: bytes, connections: int, seconds: float, path: str = PATH
) -> dict[str, float]:
    script = Path(__file__).with_suffix(".lua")
    command = ["wrk", "-t1", f"-c{connections}", f"-d{max(1, round(seconds))}s", f"-s{script}"]
    command += [f"-HAuthorization: Bearer {key}"] if (key := server.address.key) else []
    command += [f"http://{server.address}{path}", "--", body.decode()]
    printed = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    summary = orjson.loads(printed.splitlines()[-1])
    if summary["errors"]:
        raise RuntimeError(f"Some requests failed, so the rate means nothing:\n{printed}")
    return summary


if __name__ == "__main__":
    main()
