"""Load tests on the virtual clock: the real scheduler, with run times in place of devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Annotated

import msgspec

from duolane.backends.base import HOST
from duolane.models.errors import BadInput
from duolane.models.json_text import parse_json_file
from duolane.server.loadgen.arrivals import Mix, PlannedRequest, plan_requests
from duolane.server.loadgen.report import OK, LoadReport, RequestResult, summarize
from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.messages import Mode, Request, Route, Worker
from duolane.server.scheduling.simulator import Ending, simulate

MOST_DEVICES = 64

_STATUS: Mapping[Ending, int] = {
    "answered": OK,
    "too_tight": 422,
    "overloaded": 429,
    "evicted": 429,
    "expired": 504,
}

Ms = Annotated[float, msgspec.Meta(ge=1e-4, le=1e7)]
Rows = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]


class _Latency(msgspec.Struct):
    ms: Ms
    hardware: str = HOST


class _Throughput(msgspec.Struct):
    ms_by_batch: Annotated[dict[Rows, Ms], msgspec.Meta(min_length=1)]
    hardware: str = HOST


class LaneCosts(msgspec.Struct):
    """Each lane's run times. Lanes on the same `hardware` take turns.

    Only on HOST can a batch be paused.
    """

    latency: _Latency
    throughput: _Throughput

    @property
    def unit_ms(self) -> float:
        costs = self.throughput.ms_by_batch
        return costs[min(costs)]


class _Profile(msgspec.Struct):
    lanes: LaneCosts


def parse_profile(text: bytes) -> LaneCosts:
    """Read the `lanes` of a JSON object, such as a model's description."""
    document = parse_json_file(text, "The profile")
    try:
        return msgspec.convert(document, _Profile, strict=False, str_keys=True).lanes
    except msgspec.ValidationError as error:
        raise BadInput(
            f"The profile does not give the lanes' costs: {error}. Save a model's description, "
            "as in `curl localhost:8000/models/NAME > profile.json`."
        ) from error


@dataclass(frozen=True, slots=True)
class Simulation:
    lanes: LaneCosts
    mix: Mix
    trace: Sequence[float] | None = None  # None for Poisson arrivals
    seconds: float = 60
    seed: int = 0
    mode: Mode | None = None
    jitter: float = 0.1  # the spread of run times, as a part of their median
    overhead_ms: float = 0  # the host's time for a request, besides its run

    def report(self, rate: float, devices: int = 1) -> LoadReport:
        arrivals = plan_requests(self.mix, self.trace, rate, self.seconds, self.seed)
        return summarize(self.play(arrivals, devices), self.mix, self.seconds)

    def fewest_devices(self, rate: float, target: float) -> tuple[int, LoadReport] | None:
        """The fewest devices that keep a `target` share of each class on time, and that run."""
        failed, devices, held = 0, 1, None
        while held is None or held[0] > failed + 1:
            report = self.report(rate, devices)
            if report.worst_share >= target:
                held = devices, report
            elif devices == MOST_DEVICES:
                return None
            else:
                failed = devices
            devices = (failed + held[0]) // 2 if held else 2 * devices
        return held

    def play(self, arrivals: Sequence[PlannedRequest], devices: int) -> list[RequestResult]:
        routes = self._routes(devices)
        overhead_ns = int(self.overhead_ms * 1e6)
        # Handling requests takes this part of the cores from a lane that runs on them.
        taken = min(0.9, overhead_ns * len(arrivals) / (self.seconds * 1e9) / devices)
        random = Random(self.seed)
        true_costs = {route: self._costs(route.worker.mode) for route in routes}

        def run_time(route: Route, rows: int, now_ns: int) -> int:
            slowdown = 1 / (1 - taken) if route.worker.device.startswith(f"{HOST}#") else 1
            run_ns = true_costs[route].profiled_ns(rows) * slowdown
            return 1 + int(run_ns * random.lognormvariate(0, self.jitter))

        def request(id: int, arrival: PlannedRequest) -> tuple[int, Request]:
            arrived_ns = int(arrival.at_s * 1e9)
            allowed_ns = int((arrival.request_class.deadline_ms or 0) * 1e6)
            return arrived_ns + overhead_ns, Request(
                id,
                0,
                routes,
                deadline_ns=arrived_ns + allowed_ns if allowed_ns else None,
                allowed_ns=allowed_ns,
                handling_ns=overhead_ns,
                mode=self.mode,
                priority=arrival.request_class.priority,
            )

        workers = [route.worker for route in routes]
        return [
            RequestResult(
                arrivals[outcome.request.id],
                _STATUS[outcome.ending],
                (outcome.ended_ns - outcome.arrived_ns + overhead_ns) / 1e6,
                outcome.worker.mode if outcome.worker else None,
            )
            for outcome in simulate(workers, map(request, range(len(arrivals)), arrivals), run_time)
        ]

    def _routes(self, devices: int) -> list[Route]:
        latency, throughput = self.lanes.latency, self.lanes.throughput
        routes = []
        for i in range(devices):
            first = Worker(2 * i, "latency", f"{latency.hardware}#{i}")
            pausable = throughput.hardware == HOST
            second = Worker(2 * i + 1, "throughput", f"{throughput.hardware}#{i}", pausable)
            routes.append(Route(first, 0, self._costs("latency")))
            routes.append(Route(second, 0, self._costs("throughput"), max(throughput.ms_by_batch)))
        return routes

    def _costs(self, mode: Mode) -> Estimator:
        lanes = self.lanes
        costs_ms = {1: lanes.latency.ms} if mode == "latency" else lanes.throughput.ms_by_batch
        return Estimator({rows: int(ms * 1e6) for rows, ms in costs_ms.items()})
