"""What has happened since the page last asked, as far as its key may see."""

import asyncio
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any

from duolane.server.dashboard.history import History, epoch_ms, monotonic_ns_of
from duolane.server.dashboard.seconds import STEPS_PER_OCTAVE
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.execution.refusals import as_ms

POLL_MS = 1000
BUSY_POLL_MS = 4000  # a poll costs milliseconds, and the browser may share the server's cores

# Adding up a long history gives way to requests after this long.
TURN_NS = 500_000


def poll_ms(history: History) -> int:
    return BUSY_POLL_MS if history.is_busy else POLL_MS


async def news(
    index: VersionIndex, history: History, since_ms: float, is_wanted: Callable[[str], bool] | None
) -> dict[str, Any]:
    """`is_wanted` chooses among the models. The queue and the workers' load cover them all."""
    history.look()
    wanted = is_wanted or (lambda name: True)
    report = {
        "started_ms": history.started_ms,
        "now_ms": epoch_ms(turn_ns := monotonic_ns()),
        "ask_again_ms": poll_ms(history),
        "steps_per_octave": STEPS_PER_OCTAVE,
        "waiting": history.waiting,
        "spans": list(_spans(index, history, since_ms, is_wanted)),
        "cases": [case for case in history.cases.since(since_ms) if wanted(case.model)],
    }
    seconds = []
    for second in history.seconds.since(since_ms):
        times = {"ended_ms": second.ended_ms, "length_ms": second.length_ms}
        seconds.append(times | {"busy_ms": second.busy_ms, "traffic": second.traffic(wanted)})
        if monotonic_ns() - turn_ns > TURN_NS:
            await asyncio.sleep(0)
            turn_ns = monotonic_ns()
    return report | {"seconds": seconds}


def _spans(
    index: VersionIndex, history: History, since_ms: float, is_wanted: Callable[[str], bool] | None
) -> Iterator[dict[str, Any]]:
    names = {
        id: name
        for name, versions in index.models.items()
        for entry in versions.values()
        if entry.deployment
        for deployment in entry.deployment.with_variants
        for id in (deployment.id, (deployment.own_model or deployment).id)
    }
    since_ns = monotonic_ns_of(since_ms)
    for span in history.runs:
        if span.ended_ns <= since_ns:
            continue
        name = names.get(span.deployment)  # None while it loads, and once it is gone
        if is_wanted is None or (name and is_wanted(name)):
            yield {
                "id": span.id,
                "worker": span.worker,
                "model": name,
                "is_probe": span.is_probe,
                "failed": span.failed,
                "started_ms": epoch_ms(span.started_ns),
                "ended_ms": epoch_ms(span.ended_ns),
                "runs": span.runs,
                "requests": span.requests,
                "busy_ms": as_ms(span.busy_ns),
                "paused_ms": as_ms(span.paused_ns),
            }
