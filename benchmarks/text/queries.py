"""Short queries with a tight deadline, beside bulk at full load: who keeps the deadline.

T is bare ONNX Runtime's median time for a query, measured before each round.
"""

import asyncio
import math
import statistics
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from time import perf_counter

from benchmarks.figures import Figures, in_turn
from benchmarks.reference import assert_close
from benchmarks.text.bare import Bare
from benchmarks.text.corpus import mixed_texts, short_queries
from benchmarks.text.services import (
    BULK_CONNECTIONS,
    OURS,
    Service,
    bulk_requests,
    bulk_s,
    elapsed_s,
    send,
    send_each,
    serving,
    wait_until_quiet,
)
from duolane.server.loadgen.arrivals import PlannedRequest, RequestClass
from duolane.server.loadgen.client import ConnectionPool, TimedResponse, run_loop
from duolane.server.loadgen.report import OK, RequestResult, percentiles

ROWS = "Server"
TEXTS = {"minilm": 256, "e5-small": 128, "bert-base": 128}  # of bulk

_QUERIES = 50  # different ones
_LOAD = 0.1  # the rate times T
_DEADLINE_UNITS = 5
_LEAST_DEADLINE_MS = 25
_CONNECTIONS = 32  # opened ahead; more follow if all are busy
_PATIENCE_S = 30  # for a query, once bulk has ended


def measure(model: str, count: int, options: Namespace, figures: Figures) -> None:
    bare, texts, queries = Bare(model), mixed_texts(count), short_queries(_QUERIES)
    expected_texts, expected_queries = bare.embed(texts), bare.embed(queries)
    inputs = list(map(bare.inputs, queries))
    with serving(model, texts, options, figures) as (ours, peers):
        services = {OURS: ours, **peers}
        for service in services.values():
            answers = send(service, bulk_requests(service, texts), BULK_CONNECTIONS)
            assert_close(service.embeddings(answers), expected_texts)
            for mode in ("latency", "throughput"):  # a query may take either lane
                answers = send(service, [service.request([each], mode=mode) for each in queries])
                assert_close(service.embeddings(answers), expected_queries)
        history: dict[str, list[RequestResult]] = {name: [] for name in services}
        for round_ in range(options.rounds):
            wait_until_quiet(*services.values())
            run = Run(texts, queries, statistics.median(bare.times_ms(inputs)), seed=round_)
            for name in in_turn(services, round_):
                for turn in in_turn(("alone", "beside queries"), round_):
                    wait_until_quiet(*services.values())
                    if turn == "alone":
                        alone_s = bulk_s(services[name], texts)
                    else:
                        beside_s, results = run_loop(run.on(services[name]))
                history[name] += results
                row = _figures(results) | {
                    "bulk, % of its rate alone": 100 * alone_s / beside_s,
                    "bulk, texts/s": count / beside_s,
                    "queries/s": run.rate,
                    "deadline, ms": run.deadline_ms,
                }
                figures.add((model, name), row)

    # One round has too few queries for a p99.
    for name, results in history.items():
        pooled = "; ".join(f"{key} {value:.1f}" for key, value in _figures(results).items())
        figures.note(f"{model}, {name}, all {len(results)} queries: {pooled}.")


@dataclass(frozen=True, slots=True)
class Run:
    """The same bulk, and the same queries at the same times, for each server of a round."""

    texts: Sequence[str]
    queries: Sequence[str]
    unit_ms: float
    seed: int

    @property
    def rate(self) -> float:
        return 1000 * _LOAD / self.unit_ms

    @property
    def deadline_ms(self) -> float:
        return max(_DEADLINE_UNITS * self.unit_ms, _LEAST_DEADLINE_MS)

    async def on(self, service: Service) -> tuple[float, list[RequestResult]]:
        """Returns the seconds that bulk took, and what became of each query."""
        requests = bulk_requests(service, self.texts)
        bulk = asyncio.create_task(send_each(service, requests, BULK_CONNECTIONS))
        results = await self._query_during(bulk, service)
        return elapsed_s(await bulk), results

    async def _query_during(self, bulk: asyncio.Task, service: Service) -> list[RequestResult]:
        """Queries last as long as bulk does, so that neither ever has the server to itself."""
        requests = [service.request([each], deadline_ms=self.deadline_ms) for each in self.queries]
        tight, random = RequestClass("query", self.deadline_ms), Random(self.seed)
        results: list[RequestResult] = []

        def record(at_s: float, answer: TimedResponse) -> None:
            latency_ms = 1000 * (answer.done_s - start_s - at_s)
            results.append(RequestResult(PlannedRequest(at_s, tight), answer.status, latency_ms))

        async with ConnectionPool(service.server.address, _CONNECTIONS) as pool:
            start_s, at_s, sent = perf_counter(), 0.0, 0
            while True:
                at_s += random.expovariate(self.rate)
                while (early_s := start_s + at_s - perf_counter()) > 0:
                    # The loop's timers count whole milliseconds, and it would spin for a fraction.
                    await asyncio.sleep(math.ceil(early_s * 1000) / 1000)
                if bulk.done():
                    break
                pool.send(random.choice(requests), partial(record, at_s))
                sent += 1
            give_up_s = perf_counter() + _PATIENCE_S
            while len(results) < sent and perf_counter() < give_up_s:
                await asyncio.sleep(0.01)
        return results  # leaving the pool has recorded the rest as unanswered


def _figures(results: Sequence[RequestResult]) -> dict[str, float]:
    if not results:
        raise SystemExit("Bulk ended before the first query was due. Raise --texts.")
    figures = {
        "on time, %": 100 * statistics.mean(result.on_time for result in results),
        "refused, %": 100 * statistics.mean(result.refused for result in results),
    }
    if answered := percentiles(result.latency_ms for result in results if result.status == OK):
        figures |= {"p50 of the 200s, ms": answered.p50, "p99 of the 200s, ms": answered.p99}
    return figures
