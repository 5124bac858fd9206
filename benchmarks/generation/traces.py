"""The highest rate at which 95% of a trace's requests keep both promises, beside llama-server."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from benchmarks.figures import Figures
from benchmarks.generation.services import NAME, PRECISIONS, duolane_generating, llama_server
from benchmarks.servers import Server
from duolane.server.loadgen.arrivals import RequestClass, plan_requests
from duolane.server.loadgen.client import send_as_planned
from duolane.server.loadgen.generations import LAST_TOKEN, completions
from duolane.server.loadgen.report import TARGET, LoadReport, find_capacity, summarize
from duolane.server.loadgen.trace import read_lengths, read_trace


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("traces").add_argument
    add("--trace", type=Path, help="a CSV of TIMESTAMP, ContextTokens and GeneratedTokens")
    add("--length-scale", type=float, default=0.125, help="multiplies the trace's lengths")
    add("--requests", type=int, default=80, help="in each run")
    add("--skip", type=int, default=1000, help="requests at the trace's start")
    add("--first-token-ms", type=float, default=2000, help="the promise")
    add("--per-token-ms", type=float, default=200, help="the promise")
    add("--llama-batch", type=int, nargs="+", default=[32], help="its --batch-size, each in turn")
    add("--guess", type=float, default=1, help="the rate that each search begins with")


def measure(options: Namespace) -> Figures:
    if not options.trace:
        raise SystemExit("Give --trace, such as a file of Azure's LLM inference traces of 2023.")
    figures = Figures(options.json, "Weights", "Server", "Requests/s")
    for precision in options.precisions:
        theirs = 0.0
        for batch in options.llama_batch:
            with llama_server(precision, batch) as peer:
                run = partial(_run, options, figures, (precision, f"llama-server {batch}"), peer)
                if theirs and run(theirs).worst_share < TARGET:
                    continue  # an earlier size is better
                if held := find_capacity(run, theirs or options.guess).held:
                    theirs = max(theirs, held.rate)
        with duolane_generating(options.data_dir) as server:
            run = partial(_run, options, figures, (precision, "Duolane"), server)
            held = find_capacity(run, 2 * theirs or options.guess).held
        ours = held.rate if held else 0
        figures.note(f"{precision}: Duolane holds {ours:.2f} a second, llama-server {theirs:.2f}.")
    return figures


def _run(
    options: Namespace, figures: Figures, row: tuple[str, str], server: Server, rate: float
) -> LoadReport:
    mix = [RequestClass("all", None, 1, 0, options.first_token_ms, options.per_token_ms)]
    times = read_trace(options.trace)[options.skip :]
    lengths = read_lengths(options.trace, options.length_scale)[options.skip :]
    seconds = options.requests / rate
    arrivals = plan_requests(mix, times, rate, seconds, 0, lengths)
    requests = completions(server.address, NAME, LAST_TOKEN, PRECISIONS[row[0]][1], arrivals)
    server.wait_until_idle()
    report = summarize(send_as_planned(server.address, arrivals, requests), mix, seconds)
    total = report.total
    measured = {"both kept, %": 100 * total.on_time_share, "refused": sum(total.refused.values())}
    if total.first_token_ms and total.longest_gap_ms:
        measured["p95 first token, ms"] = total.first_token_ms.p95
        measured["p95 longest gap, ms"] = total.longest_gap_ms.p95
    figures.add((*row, round(rate, 2)), measured)
    return report
