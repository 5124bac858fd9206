"""Tokens a second: of a prompt, of one stream and of eight.

Duolane is timed by a client over HTTP, and llama.cpp bare, by llama-batched-bench, with and
without flash attention, whichever is faster.
"""

import asyncio
import json
import statistics
import subprocess
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from benchmarks.figures import Figures, in_turn
from benchmarks.generation.services import (
    NAME,
    PRECISIONS,
    duolane_generating,
    engine,
    llama_command,
)
from benchmarks.reference import CORES
from benchmarks.servers import Server
from duolane.server.loadgen.arrivals import Lengths, PlannedRequest, RequestClass
from duolane.server.loadgen.client import ConnectionPool, TimedResponse, require_ok
from duolane.server.loadgen.generations import LAST_TOKEN, completions
from duolane.server.loadgen.wire import EncodedRequest

PROMPT, ANSWER, STREAMS = 128, 64, 8
RATES = ("prompt", "one stream", "8 streams")


def measure(options: Namespace) -> Figures:
    figures = Figures(options.json, "Weights", "Tokens/s")
    with duolane_generating(options.data_dir) as server:
        for round_ in range(options.rounds):
            for precision in options.precisions:
                timed = {}
                for name in in_turn(("Duolane", "llama.cpp"), round_):
                    server.wait_until_idle()
                    timed[name] = (
                        _ours(server, precision) if name == "Duolane" else _peer(precision)
                    )
                for what, ours, peer in zip(
                    RATES, timed["Duolane"], timed["llama.cpp"], strict=True
                ):
                    row = {"Duolane": ours, "llama.cpp": peer, "Duolane / llama.cpp": ours / peer}
                    if what == "one stream":
                        read = ours * engine(server, precision)["weights_mib"] * 2**20
                        row["weights read, % of bandwidth"] = 100 * read / _bandwidth()
                    figures.add((precision, what), row)
    return figures


def _ours(server: Server, precision: str) -> list[float]:
    def requests(count: int, prompt: int, answer: int) -> list[EncodedRequest]:
        arrivals = [PlannedRequest(0, RequestClass("", None), Lengths(prompt, answer))] * count
        return completions(server.address, NAME, LAST_TOKEN, PRECISIONS[precision][1], arrivals)

    async def together(sent: list[EncodedRequest]) -> list[TimedResponse]:
        async with ConnectionPool(server.address, len(sent)) as pool:
            return list(map(require_ok, await asyncio.gather(*map(pool.ask, sent))))

    def decoding(streams: int) -> float:
        # Sent twice, so that the prompts are in the cache and all the streams begin together.
        sent = requests(streams, PROMPT + 1, ANSWER)
        asyncio.run(together(sent))
        answers = asyncio.run(together(sent))
        seconds = max(each.done_s for each in answers) - min(each.sent_s for each in answers)
        return streams * ANSWER / seconds

    prompts = [asyncio.run(together([each]))[0] for each in requests(3, PROMPT, 1)]
    return [
        1000 * PROMPT / statistics.median([p.latency_ms for p in prompts]),
        *map(decoding, (1, STREAMS)),
    ]


def _peer(precision: str) -> list[float]:
    runs = []
    for flash in ("on", "off"):
        sizes = "-npp", PROMPT, "-ntg", ANSWER, "-npl", f"1,{STREAMS}", "--ctx-size", 2048
        command = llama_command("llama-batched-bench", precision, *sizes, "--flash-attn", flash)
        ran = subprocess.run(
            [*command, "--output-format", "jsonl"], capture_output=True, check=True
        )
        one, many = (json.loads(line) for line in ran.stdout.splitlines() if line.startswith(b"{"))
        runs.append((max(one["speed_pp"], many["speed_pp"]), one["speed_tg"], many["speed_tg"]))
    return list(map(max, *runs))


def _bandwidth() -> float:
    """Bytes a second that all cores read from memory, at the best of five tries."""
    parts = [np.ones(1 << 25, np.int64) for _ in CORES]
    times_s = []
    with ThreadPoolExecutor(len(parts)) as threads:
        for _ in range(5):
            start_s = perf_counter()
            list(threads.map(np.max, parts))
            times_s.append(perf_counter() - start_s)
    return sum(part.nbytes for part in parts) / min(times_s)
