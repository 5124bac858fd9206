"""Tracks a model's suspects: callers that may have killed a worker, and so are quarantined."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from duolane.server.execution.workers.faults import Death

# Quarantine doubles with each death that a caller is involved in, until an hour passes with none.
FIRST_QUARANTINE_NS = 60_000_000_000
LONGEST_QUARANTINE_NS = 3_600_000_000_000

# From its second crash in quarantine on, a caller is paused after each. The pause doubles too.
FIRST_PAUSE_NS = 1_000_000_000
LONGEST_PAUSE_NS = 8_000_000_000

# A good retry clears a caller only this often: an input may crash only in one lane or in a batch.
MOST_ACQUITTALS = 3

# With this many proven culprits at once, every caller of the model is quarantined.
CULPRITS_FOR_ALL = 3

KEPT_CALLERS = 1024
KEPT_INPUTS = 64


@dataclass(slots=True)
class _Record:
    until_ns: int = 0
    length_ns: int = 0
    deaths: int = 0
    undecided: int = 0  # its requests that the latest death cut short, and no retry has cleared
    runs_long: bool = False
    deadly_requests: int = 0
    deadly_inputs: list[bytes] = field(default_factory=list)  # their digests
    paused_until_ns: int = 0

    def extend(self, now_ns: int) -> None:
        self.length_ns = min(2 * self.length_ns or FIRST_QUARANTINE_NS, LONGEST_QUARANTINE_NS)
        self.until_ns = now_ns + self.length_ns


class Suspects:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self.until_ns = 0  # when the last quarantine ends

    def includes(self, caller: str, now_ns: int) -> bool:
        current = {key: each for key, each in self._records.items() if now_ns < each.until_ns}
        culprits = sum(record.deadly_requests > 0 for record in current.values())
        return caller in current or culprits >= CULPRITS_FOR_ALL

    def accuse(self, callers: Iterable[str], death: Death, now_ns: int) -> None:
        """Quarantine the callers whose requests were running when a worker died."""
        requests = list(callers)
        for caller in set(requests):
            record = self._record(caller, now_ns)
            record.deaths += 1
            record.undecided = requests.count(caller)
            record.runs_long = death.cause == "overran"
            record.extend(now_ns)
        self._update()

    def acquit(self, caller: str, now_ns: int) -> None:
        """Note that an interrupted request succeeded on retry, which may clear its caller."""
        record = self._record(caller, now_ns)
        record.undecided -= 1
        is_clear = not (record.undecided or record.deadly_requests or record.runs_long)
        if is_clear and record.deaths <= MOST_ACQUITTALS:
            record.until_ns, record.length_ns = now_ns, 0
            self._update()

    def convict(self, caller: str, digest: bytes, now_ns: int) -> None:
        """Note that the caller's request, run alone, killed a quarantine worker."""
        record = self._record(caller, now_ns)
        record.deadly_requests += 1
        record.deadly_inputs = [digest, *record.deadly_inputs[: KEPT_INPUTS - 1]]
        if record.deadly_requests > 1:
            pause_ns = FIRST_PAUSE_NS << min(record.deadly_requests - 2, 16)
            record.paused_until_ns = now_ns + min(pause_ns, LONGEST_PAUSE_NS)
        if record.deadly_requests > 1 or now_ns >= record.until_ns:
            record.extend(now_ns)
        self._update()

    def note_long_run(self, caller: str, now_ns: int) -> None:
        """Extend the quarantine of a caller whose runs are still too long."""
        if (record := self._records.get(caller)) and record.runs_long:
            record.until_ns = max(record.until_ns, now_ns + FIRST_QUARANTINE_NS)
            self._update()

    def pause_ns(self, caller: str, now_ns: int) -> int:
        record = self._records.get(caller)
        return max(0, record.paused_until_ns - now_ns) if record else 0

    def ban_ns(self, caller: str, digest: bytes, now_ns: int) -> int:
        """How long to refuse these inputs, if a repeat offender crashed a worker with them."""
        record = self._records.get(caller)
        if record and record.deadly_requests > 1 and digest in record.deadly_inputs:
            return max(0, record.until_ns - now_ns)
        return 0

    def _record(self, caller: str, now_ns: int) -> _Record:
        record = self._records.pop(caller, None)
        if record is None or now_ns > record.until_ns + LONGEST_QUARANTINE_NS:
            record = _Record(now_ns)
        self._records[caller] = record
        if len(self._records) > KEPT_CALLERS:
            del self._records[next(iter(self._records))]
        return record

    def _update(self) -> None:
        self.until_ns = max(record.until_ns for record in self._records.values())
