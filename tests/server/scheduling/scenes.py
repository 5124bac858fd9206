"""Devices, models and traffic for the virtual clock. Times are in milliseconds."""

import random
from itertools import count

from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.messages import Request, Route, Worker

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


def merged(*streams):
    return sorted((arrival for stream in streams for arrival in stream), key=lambda a: a[0])


def of(outcomes, arrivals):
    """The outcomes of these arrivals, in their order."""
    by_id = {outcome.request.id: outcome for outcome in outcomes}
    return [by_id[request.id] for _, request in arrivals]


def on_time(outcomes, arrivals):
    return sum(outcome.on_time for outcome in of(outcomes, arrivals)) / len(arrivals)
