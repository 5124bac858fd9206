"""Load tests on the virtual clock: the real scheduler, with run times in place of devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from random import Random
from typing import Annotated

import msgspec

from duolane.backends.base import HOST
from duolane.backends.steps import BLOCK_TOKENS, MOST_CHUNK_TOKENS, MOST_SEQUENCES
from duolane.models.errors import BadInput
from duolane.models.json_text import parse_json_file
from duolane.server.loadgen.arrivals import Lengths, Mix, PlannedRequest, plan_requests
from duolane.server.loadgen.generations import GenerationCosts, LanguageProfile, Ms, Rows
from duolane.server.loadgen.report import OK, LoadReport, RequestResult, summarize
from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.kv_cache import KvCache
from duolane.server.scheduling.messages import Mode, Request, Route, Worker
from duolane.server.scheduling.sequences import (
    UNIT_NS,
    StepProfile,
    StepRoute,
    TokenSequence,
    unit_costs,
)
from duolane.server.scheduling.simulator import Ending, Generated, simulate

MOST_DEVICES = 64

_STATUS: Mapping[Ending, int] = {
    "answered": OK,
    "too_tight": 422,
    "overloaded": 429,
    "evicted": 429,
    "expired": 504,
}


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


def parse_profile(text: bytes) -> LaneCosts | GenerationCosts:
    """Read the `generation`, or else the `lanes`, of a JSON object such as a description."""
    document = parse_json_file(text, "The profile")
    try:
        convert = partial(msgspec.convert, document, strict=False, str_keys=True)
        costs: LaneCosts | GenerationCosts = (
            convert(LanguageProfile).generation or convert(_Profile).lanes
        )
        return costs
    except msgspec.ValidationError as error:
        raise BadInput(
            f"The profile does not give the lanes' costs: {error}. Save a model's description, "
            "as in `curl localhost:8000/models/NAME > profile.json`."
        ) from error


@dataclass(frozen=True, slots=True)
class Simulation:
    costs: LaneCosts | GenerationCosts
    mix: Mix
    trace: Sequence[float] | None = None  # None for Poisson arrivals
    seconds: float = 60
    seed: int = 0
    mode: Mode | None = None
    jitter: float = 0.1  # the spread of run times, as a part of their median
    overhead_ms: float = 0  # the host's time for a request, besides its run
    lengths: Sequence[Lengths] = ()  # of generations

    def report(self, rate: float, devices: int = 1) -> LoadReport:
        arrivals = plan_requests(self.mix, self.trace, rate, self.seconds, self.seed, self.lengths)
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
        if isinstance(self.costs, GenerationCosts):
            return self._generate(self.costs, arrivals, devices)
        lanes = self.costs
        routes = _routes(lanes, devices)
        overhead_ns = int(self.overhead_ms * 1e6)
        # Handling requests takes this part of the cores from a lane that runs on them.
        taken = min(0.9, overhead_ns * len(arrivals) / (self.seconds * 1e9) / devices)
        random = Random(self.seed)
        true_costs = {route: _costs(lanes, route.worker.mode) for route in routes}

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

    def _generate(
        self, costs: GenerationCosts, arrivals: Sequence[PlannedRequest], devices: int
    ) -> list[RequestResult]:
        routes = [_step_route(costs, device) for device in range(devices)]
        random, overhead_ns = Random(self.seed), int(self.overhead_ms * 1e6)

        def run_time(route: Route, size: int, now_ns: int) -> int:
            return 1 + int(size * UNIT_NS * random.lognormvariate(0, self.jitter))

        asked = [Generated(_sequence(*pair), routes) for pair in enumerate(arrivals)]
        workers = [route.decoding.worker for route in routes]
        simulate(workers, ((g.sequence.arrived_ns + overhead_ns, g) for g in asked), run_time)
        return list(map(_generated, arrivals, asked))


def _sequence(id: int, arrival: PlannedRequest) -> TokenSequence:
    assert arrival.lengths
    asked, (prompt, answer) = arrival.request_class, arrival.lengths
    promises_ns = (int(1e6 * (ms or 0)) for ms in (asked.first_token_ms, asked.per_token_ms))
    arrived_ns = int(arrival.at_s * 1e9)
    return TokenSequence(
        id, 0, [id] * prompt, answer, arrived_ns, next(promises_ns), next(promises_ns)
    )


def _generated(arrival: PlannedRequest, generated: Generated) -> RequestResult:
    if refusal := generated.refusal:
        return RequestResult(
            arrival, _STATUS["too_tight" if refusal.fastest_ns else "overloaded"], 0
        )
    times_ms = [(ns - generated.sequence.arrived_ns) / 1e6 for ns in generated.tokens_ns]
    gap_ms = max((later - earlier for earlier, later in pairwise(times_ms)), default=0)
    return RequestResult(
        arrival, OK, times_ms[-1], first_token_ms=times_ms[0], longest_gap_ms=gap_ms
    )


def _step_route(costs: GenerationCosts, device: int) -> StepRoute:
    worker = Worker(device, "throughput", f"{costs.hardware}#{device}", costs.hardware == HOST)
    profile = StepProfile(
        {streams: int(1e6 * ms) for streams, ms in costs.ms_by_streams.items()},
        1e6 * costs.ms_per_cached_token,
        1e6 * costs.ms_per_prompt_token,
        1e6 * costs.ms_per_prompt_pair,
    )
    cache = KvCache(-(-costs.cache_tokens // BLOCK_TOKENS), BLOCK_TOKENS)
    decoding, prefilling = (Route(worker, 0, unit_costs()) for _ in range(2))
    return StepRoute(decoding, prefilling, profile, cache, MOST_SEQUENCES, MOST_CHUNK_TOKENS)


def _routes(lanes: LaneCosts, devices: int) -> list[Route]:
    latency, throughput = lanes.latency, lanes.throughput
    routes = []
    for i in range(devices):
        first = Worker(2 * i, "latency", f"{latency.hardware}#{i}")
        pausable = throughput.hardware == HOST
        second = Worker(2 * i + 1, "throughput", f"{throughput.hardware}#{i}", pausable)
        routes.append(Route(first, 0, _costs(lanes, "latency")))
        routes.append(Route(second, 0, _costs(lanes, "throughput"), max(throughput.ms_by_batch)))
    return routes


def _costs(lanes: LaneCosts, mode: Mode) -> Estimator:
    costs_ms = {1: lanes.latency.ms} if mode == "latency" else lanes.throughput.ms_by_batch
    return Estimator({rows: int(ms * 1e6) for rows, ms in costs_ms.items()})
