"""Devices, models and traffic for the virtual clock. Times are in milliseconds."""

import random
from itertools import count

from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.kv_cache import KvCache
from duolane.server.scheduling.messages import Request, Route, Worker
from duolane.server.scheduling.sequences import StepProfile, StepRoute, TokenSequence, unit_costs
from duolane.server.scheduling.simulator import Generated

MS = 1_000_000

SHARED_CPU = (Worker(0, "latency", "cpu"), Worker(1, "throughput", "cpu", pausable=True))
SHARED_GPU = (Worker(0, "latency", "gpu"), Worker(1, "throughput", "gpu"))
SEPARATE = (Worker(0, "latency", "fpga"), Worker(1, "throughput", "gpu"))

FLAT = {1: 20, 8: 160}  # batching buys nothing
STEEP = {1: 10, 32: 41}  # a row adds a tenth of a run

_ids = count()


class Model:
    def __init__(self, workers, latency=13, throughput=FLAT):
        self.id = next(_ids)
        self.routes = []
        for worker in workers:
            curve = {1: latency} if worker.mode == "latency" else throughput
            costs = Estimator({rows: int(ms * MS) for rows, ms in curve.items()})
            self.routes.append(Route(worker, self.id, costs, max(curve)))

    def at(self, ms, deadline=None, **options):
        """An arrival, as `simulate` takes it."""
        now_ns = int(ms * MS)
        if deadline is not None:
            allowed_ns = int(deadline * MS)
            deadline_ns = now_ns + allowed_ns - options.get("handling_ns", 0)
            options |= {"deadline_ns": deadline_ns, "allowed_ns": allowed_ns}
        return now_ns, Request(next(_ids), self.id, self.routes, **options)

    def poisson(self, gap, until, deadline=None, seed=0, **options):
        draw, ms, arrivals = random.Random(seed), 0, []
        while (ms := ms + draw.expovariate(1 / gap)) < until:
            arrivals.append(self.at(ms, deadline, **options))
        return arrivals


class LanguageModel:
    """A step takes 10 ms alone and 24 ms for eight, and a prompt 1 ms for each token."""

    def __init__(self, worker, blocks=1024):
        self.id = next(_ids)
        profile = StepProfile({1: 10 * MS, 8: 24 * MS}, read_ns=1000, token_ns=MS, pair_ns=100)
        ways = (Route(worker, self.id, unit_costs()) for _ in range(2))
        self.route = StepRoute(*ways, profile, KvCache(blocks, 16), 64, 448)

    def at(self, ms, prompt=40, tokens=20, first=0, gap=0, **options):
        """`prompt` is its tokens, or how many there are of ones that no other has."""
        id, now_ns = next(_ids), int(ms * MS)
        prompt = [id] * prompt if isinstance(prompt, int) else list(prompt)
        options.setdefault("caller", str(id))
        sequence = TokenSequence(
            id, self.id, prompt, tokens, now_ns, first * MS, gap * MS, **options
        )
        return now_ns, Generated(sequence, [self.route])


def merged(*streams):
    return sorted((arrival for stream in streams for arrival in stream), key=lambda a: a[0])


def of(outcomes, arrivals):
    """The outcomes of these arrivals, in their order."""
    by_id = {outcome.request.id: outcome for outcome in outcomes}
    return [by_id[request.id] for _, request in arrivals]


def on_time(outcomes, arrivals):
    return sum(outcome.on_time for outcome in of(outcomes, arrivals)) / len(arrivals)
