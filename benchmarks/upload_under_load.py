"""The mixed workload on ResNet-18 while ResNet-50 is uploaded for the first time."""

import shutil
import tempfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from time import perf_counter

from benchmarks.figures import Figures, flags, on_time
from benchmarks.reference import Reference
from benchmarks.servers import Server, duolane, duolane_serving, upload
from benchmarks.workloads import model_file
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import assign, poisson, tight_and_relaxed
from duolane.server.loadgen.client import open_loop
from duolane.server.loadgen.report import RequestResult, summarize

SERVED, UPLOADED = "resnet18", "resnet50"


def main() -> None:
    parser = flags("upload_under_load", __doc__, rounds=3, seconds=5)
    parser.add_argument("--load", type=float, default=0.5, help="the rate times T")
    parser.add_argument("--wait", choices=["tuned"], help="keep the load up through tuning too")
    options = parser.parse_args()

    reference = Reference(SERVED)
    model_file(UPLOADED)
    with duolane_serving(SERVED, options.data_dir):
        pass  # leaves a tuned folder, which each round copies so that the upload is always cold
    figures = Figures(options.json, "Phase")
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            data_dir = shutil.copytree(options.data_dir / SERVED, Path(scratch, "data"))
            with duolane(data_dir, cold=True) as server:
                upload(server, SERVED, wait="tuned")
                reference.check(server.address, reference.requests(server.address, {}))
                server.wait_until_idle()
                work = partial(upload, server, UPLOADED, wait=options.wait)
                before_and_during("the upload", work, server, reference, options, figures)
    print(figures.markdown())


def before_and_during(
    name: str,
    work: Callable[[], float],
    server: Server,
    reference: Reference,
    options: Namespace,
    figures: Figures,
) -> None:
    """`work` returns the seconds that it took."""
    unit_ms = reference.unit_ms()
    mix = tight_and_relaxed(unit_ms)
    requests = {c: reference.requests(server.address, wire.sla(c)) for c in mix}
    seeds = count()

    def run() -> list[RequestResult]:
        seed = next(seeds)
        times = poisson(1000 * options.load / unit_ms, options.seconds, seed)
        return open_loop(server.address, assign(times, mix, seed), requests)

    def add(phase: str, outcomes: list[RequestResult], seconds: float) -> None:
        shares = on_time(summarize(outcomes, mix, seconds))
        figures.add((phase,), shares | {"requests": len(outcomes), "seconds": seconds})

    add("before", run(), options.seconds)

    # The work's length is unknown, so runs follow each other until it ends.
    sent: list[tuple[float, RequestResult]] = []
    with ThreadPoolExecutor(max_workers=1) as thread:
        start_s = perf_counter()
        working = thread.submit(work)
        while not working.done():
            offset_s = perf_counter() - start_s
            sent += [(offset_s + outcome.arrival.at_s, outcome) for outcome in run()]
    work_s = working.result()
    add(f"during {name}", [outcome for at_s, outcome in sent if at_s < work_s], work_s)


if __name__ == "__main__":
    main()
