"""ResNet-18's tight requests, at load 0.25, on the same cores as eight streams.

T and the load are as in benchmarks.mixed: a quarter of the requests are tight.
"""

from argparse import Namespace
from operator import attrgetter

from benchmarks.figures import Figures, in_turn, on_time
from benchmarks.generation.rates import PROMPT, STREAMS
from benchmarks.generation.services import NAME, PRECISIONS, duolane_generating
from benchmarks.reference import Reference
from benchmarks.servers import Server, upload
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import (
    Lengths,
    PlannedRequest,
    RequestClass,
    assign,
    poisson,
    tight_and_relaxed,
)
from duolane.server.loadgen.client import draw_requests, send_as_planned
from duolane.server.loadgen.generations import LAST_TOKEN, completions
from duolane.server.loadgen.report import summarize

LOAD = 0.25
MOST_TOKENS = 1000  # more than a stream gets before its deadline ends it
HEAD_START_S = 0.2


def measure(options: Namespace) -> Figures:
    figures, reference = Figures(options.json, "Weights", "Streams"), Reference("resnet18")
    with duolane_generating(options.data_dir) as server:
        upload(server, reference.model, wait="tuned")
        reference.check(server.address, reference.requests(server.address, {}))
        for round_ in range(options.rounds):
            for precision in options.precisions:
                for streams in in_turn((0, STREAMS), round_):
                    server.wait_until_idle()
                    run = _run(server, reference, precision, streams, options, round_)
                    figures.add((precision, streams), run)
    return figures


def _run(
    server: Server,
    reference: Reference,
    precision: str,
    streams: int,
    options: Namespace,
    seed: int,
) -> dict[str, float]:
    address, unit_ms, seconds = server.address, reference.unit_ms(), options.seconds
    mix = tight_and_relaxed(unit_ms)
    times = [HEAD_START_S + at for at in poisson(1000 * LOAD / unit_ms, seconds, seed)]
    pictures = assign(times, mix, seed)
    requests = draw_requests({c: reference.requests(address, wire.sla(c)) for c in mix}, pictures)
    talking = RequestClass("streams", 1000 * (seconds + 1), per_token_ms=options.per_token_ms)
    talks = [PlannedRequest(0, talking, Lengths(PROMPT, MOST_TOKENS))] * streams
    spoken = completions(address, NAME, LAST_TOKEN, PRECISIONS[precision][1], talks)
    results = send_as_planned(address, [*talks, *pictures], [*spoken, *requests])
    measured = on_time(summarize([r for r in results if not r.arrival.lengths], mix, seconds))
    if streamed := [r for r in results if r.arrival.lengths and r.first_token_ms]:
        measured["streams admitted"] = len(streamed)
        measured["longest gap, ms"] = max(map(attrgetter("longest_gap_ms"), streamed))
    return measured
