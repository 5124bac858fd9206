"""A few seconds of mixed traffic, sized to the model, that shows the lanes at work.

It is made here because a browser opens only six connections, too few to form a queue.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping
from importlib import resources
from itertools import cycle
from random import getrandbits
from time import monotonic, monotonic_ns

from msgspec import Struct

from duolane.models.errors import Conflict
from duolane.models.processing.media import Images, Media, Texts
from duolane.models.processing.tensor_files import load_tensors
from duolane.models.spec import Tensor, Tensors
from duolane.server.dashboard.offer import Costs, offer_of
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.pipelines.pipeline import BoundPipeline
from duolane.server.inference.body_process import Read
from duolane.server.inference.call import Call, Place
from duolane.server.inference.door import Door
from duolane.server.loadgen.arrivals import poisson
from duolane.server.scheduling.messages import Mode, Sla
from duolane.server.telemetry.record import Record, Served
from duolane.server.transport.budget import Budget, Hold
from duolane.server.transport.status import OK, Reply

PHOTO = resources.files("duolane.models.zoo") / "cat.jpg"
TEXT = "A cat sleeps."

SECONDS = 8
MOST_OF_A_KIND = 200

# Shares of the device's time. Relaxed requests come in groups, so that batches form.
TIGHT_LOAD = 0.15
RELAXED_LOAD = 0.45
GROUP = 6

RELAXED_RUNS = 40
TIGHT_RUNS_AT_LEAST = 3
JITTER_MS = 5
LONGEST_DEADLINE_MS = 10_000  # so that a slow model refuses the burst rather than prolong it


class BurstResult(Struct, frozen=True):
    sent: int
    on_time: dict[str, int]  # by lane
    late: int
    errors: dict[str, int]  # by code


def plan(costs: Costs) -> list[tuple[float, Sla]]:
    """When each request is sent, in seconds from the start, and what it asks for."""
    relaxed_ms = costs.run_ms["throughput"]
    alone_ms = costs.run_ms.get("latency", relaxed_ms)

    def times(load: float, cost_ms: float, most: int) -> list[float]:
        affordable = int(load * SECONDS * 1000 / max(cost_ms, 0.001))
        return poisson(min(max(affordable, 1), most) / SECONDS, SECONDS, seed=getrandbits(32))

    def within(deadline_ms: float, mode: Mode | None = None) -> Sla:
        return Sla(deadline_ms=min(max(deadline_ms, 0.001), LONGEST_DEADLINE_MS), mode=mode)

    tight = within(tight_ms := 0.95 * (costs.tight_below_ms or 0))
    if (feasible_ms := TIGHT_RUNS_AT_LEAST * alone_ms + JITTER_MS) > tight_ms:
        # For a model this quick, every deadline that can be kept counts as loose.
        tight = within(feasible_ms, "latency" if "latency" in costs.run_ms else None)
    # Every other group is pinned: where the latency lane is cheaper, the rest spill into it.
    loose_ms = RELAXED_RUNS * (relaxed_ms + JITTER_MS)
    relaxed = cycle([within(loose_ms, "throughput"), within(loose_ms)])
    impossible = within(costs.fastest_ms / 4)
    groups = times(RELAXED_LOAD, GROUP * relaxed_ms, MOST_OF_A_KIND // GROUP)
    arrivals = [
        *((at_s, tight) for at_s in times(TIGHT_LOAD, alone_ms, MOST_OF_A_KIND)),
        *((at_s, sla) for at_s, sla in zip(groups, relaxed, strict=False) for _ in range(GROUP)),
        (SECONDS / 2, impossible),
    ]
    return sorted(arrivals, key=lambda arrival: arrival[0])


class Bursts:
    """Runs one burst at a time. Its requests are real, and rank below any with a priority."""

    def __init__(self, door: Door, budget: Budget) -> None:
        self._door = door
        self._budget = budget
        self._turn = asyncio.Lock()

    async def send(
        self, name: str, version: str, deployment: Deployment, headers: Mapping[bytes, bytes]
    ) -> BurstResult:
        """Its requests carry the caller's `headers`, and so count against its key."""
        if self._turn.locked():
            raise Conflict(f"A burst is under way. It lasts {SECONDS} s.")
        if not (costs := offer_of(deployment).costs):
            raise Conflict("No input could be made up for this model. Upload it with `samples`.")
        on_time: Counter[str] = Counter()
        errors: Counter[str] = Counter()

        async def request(number: int, sla: Sla) -> None:
            record, codec = Record(f"burst-{number}", name, monotonic_ns()), _Ready(inputs, sla)
            await self._door.ask(record, version, headers, codec, Hold(self._budget), b"")
            if record.error:
                errors[record.error.code] += 1
            elif record.served:
                on_time[record.served.mode] += record.served.deadline_met

        async with self._turn, asyncio.TaskGroup() as requests:
            inputs = await asyncio.to_thread(_sample, deployment)
            arrivals, started_s = plan(costs), monotonic()
            for number, (at_s, sla) in enumerate(arrivals, 1):
                if (wait_s := started_s + at_s - monotonic()) > 0:
                    await asyncio.sleep(wait_s)
                requests.create_task(request(number, sla))
        late = len(arrivals) - on_time.total() - errors.total()
        return BurstResult(len(arrivals), on_time, late, errors)


def _sample(deployment: Deployment) -> Tensors | Media:
    """What a model was timed with. A pipeline gets that of its first steps, if it takes tensors."""
    if not isinstance(deployment, BoundPipeline):
        return load_tensors(next(iter(deployment.model.facts.samples.values())))
    if deployment.has_crops or deployment.pools_embeddings:
        return Images([PHOTO.read_bytes()]) if deployment.interpreter.images else Texts([TEXT])
    inputs: dict[str, Tensor] = {}
    for step in deployment.wiring.first_steps:
        own = load_tensors(next(iter(step.deployment.model.facts.samples.values())))
        inputs |= {name: own[key] for key, name in step.from_request.items() if key in own}
    return inputs


class _Ready:
    """A codec for inputs that are decoded already, and an answer that nobody reads."""

    def __init__(self, inputs: Tensors | Media, sla: Sla) -> None:
        self._inputs, self._sla = inputs, sla

    def reader(self, call: Call, body: bytes) -> tuple[Read, Place]:
        return lambda *_: (None, self._inputs), "here"

    def sla(self, call: Call, rest: None) -> Sla:
        return self._sla

    def encode(self, call: Call, outputs: Tensors) -> None:
        pass

    def reply(self, call: Call, served: Served) -> Reply:
        return Reply(OK, b"", b"")
