"""What an open Overview costs a server that is saturated by a tiny model. Needs wrk and chromium.

Taking turns cannot resolve a few percent on a shared machine. So two servers are loaded at the same
time on the same core, where noise hits both alike, and their requests per CPU-second are compared.
Chromium watches one of them, and halfway they trade places.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from statistics import mean, stdev

import psutil
from playwright.sync_api import expect, sync_playwright

from benchmarks.figures import Figures, flags
from benchmarks.reference import CORES, Reference
from benchmarks.servers import Server, duolane_serving
from benchmarks.small_requests import json_body, wrk
from duolane.server.dashboard.history import HEAVY, WATCHED_NS

CONNECTIONS = 32
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def main() -> None:
    options = flags("dashboard", __doc__, rounds=10, seconds=4).parse_args()
    if not (shutil.which("wrk") and shutil.which("chromium") and len(CORES) > 1):
        sys.exit("This benchmark needs two cores, and: apt-get install wrk chromium.")
    body = json_body(Reference("tiny"))
    figures, lost = Figures(options.json, "Model"), []

    def requests_per_cpu_s(server: Server, seconds: float) -> float:
        before_s = _cpu_s(_tree(server.process))
        requests = wrk(server, body, CONNECTIONS, seconds)["requests"]
        if requests < HEAVY * seconds:
            sys.exit(f"Under {HEAVY} requests/s the closed server records too. Free the machine.")
        return requests / (_cpu_s(_tree(server.process)) - before_s)

    with ExitStack() as stack:
        os.sched_setaffinity(0, CORES[:1])  # which the servers inherit
        pair = [stack.enter_context(duolane_serving("tiny", options.data_dir / n)) for n in "ab"]
        os.sched_setaffinity(0, CORES[1:])
        both = stack.enter_context(ThreadPoolExecutor(2))
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=shutil.which("chromium"), args=[*OFFLINE, "--disable-gpu"]
        )
        for watched, closed in (pair, pair[::-1]):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.goto(f"http://{watched.address}/")
            if closed is pair[0]:
                time.sleep(WATCHED_NS / 1e9)
            for server in (closed, watched):
                requests_per_cpu_s(server, 2)  # which also makes the closed one stop recording
            chromium = [each for each in _tree(psutil.Process()) if "chrom" in each.name()]
            for _ in range(options.rounds // 2):
                before_s, started_s = _cpu_s(chromium), time.monotonic()
                rates = list(both.map(requests_per_cpu_s, (closed, watched), [options.seconds] * 2))
                lost.append(100 * (1 - rates[1] / rates[0]))
                cores = (_cpu_s(chromium) - before_s) / (time.monotonic() - started_s)
                row = {
                    "closed, requests per CPU-second": rates[0],
                    "open": rates[1],
                    "lost, %": lost[-1],
                    "Chromium, % of a core": 100 * cores,
                }
                figures.add(("tiny",), row)
            expect(page.get_by_role("button", name="Live")).to_be_visible()
            page.close()
    error = stdev(lost) / len(lost) ** 0.5
    figures.note(f"The mean loss is {mean(lost):.1f}%, with a standard error of {error:.1f}.")
    print(figures.markdown())


def _tree(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _cpu_s(processes: Iterable[psutil.Process]) -> float:
    """By each process's own clock, since psutil counts in ticks of 10 ms."""
    total_s = 0.0
    for process in processes:
        with suppress(OSError):  # it has ended
            total_s += time.clock_gettime(~process.pid << 3 | 2)  # as clock_getcpuclockid gives
    return total_s


if __name__ == "__main__":
    main()
