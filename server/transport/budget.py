"""One budget for all the bodies, and the answers not yet taken, that are in memory.

Large answers may have three quarters of it, so that clients who do not read leave room for more.
A caller who holds little may go a quarter further, so that one who holds much cannot keep it out.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from msgspec import Struct

from duolane.models.errors import Overloaded

SMALL_BYTES = 64 << 10  # up to this, the limits on requests and connections are bound enough
RETRY_AFTER_MS = 1000
MODEST_SHARE = 16  # a caller with under one part in this many holds little


@dataclass(slots=True)
class Budget:
    size_bytes: int
    body_bytes: int = 0
    answer_bytes: int = 0
    by_caller: Counter[str] = field(default_factory=Counter)
    unread: dict[tuple[str, str], set["Hold"]] = field(default_factory=dict)  # by caller and model

    @property
    def for_answers_bytes(self) -> int:
        return self.size_bytes * 3 // 4

    def check_room_to_answer(self, caller: str, model: str) -> None:
        """Refuse before the run if another answer like the caller's unread one would not fit."""
        if holds := self.unread.get((caller, model)):
            size_bytes = next(iter(holds)).answer_bytes
            self.check_answer(caller, size_bytes, size_bytes)

    def check_body(self, caller: str, more_bytes: int) -> None:
        taken_bytes = self.body_bytes + min(self.answer_bytes, self.for_answers_bytes)
        beyond_bytes = self.size_bytes // 4 if self._is_modest(caller, more_bytes) else 0
        if taken_bytes + more_bytes > self.size_bytes + beyond_bytes:
            raise self.full()

    def check_answer(self, caller: str, more_bytes: int, size_bytes: int) -> None:
        """Raise if an answer may not grow by `more_bytes`, to `size_bytes`."""
        most_bytes = self.for_answers_bytes
        if self._is_modest(caller, more_bytes):
            most_bytes = self.size_bytes
        elif size_bytes <= self.size_bytes // MODEST_SHARE:  # behind a proxy, all are one caller
            most_bytes += self.size_bytes // 8
        if self.answer_bytes + more_bytes > most_bytes:
            raise self.full()

    def _is_modest(self, caller: str, more_bytes: int) -> bool:
        return self.by_caller[caller] + more_bytes <= self.size_bytes // MODEST_SHARE

    def count(self, caller: str, body_bytes: int, answer_bytes: int) -> None:
        self.body_bytes += body_bytes
        self.answer_bytes += answer_bytes
        self.by_caller[caller] += body_bytes + answer_bytes
        if not self.by_caller[caller]:
            del self.by_caller[caller]

    def full(self) -> Overloaded:
        return overloaded(
            f"Bodies and unread answers have their share of {self.size_bytes >> 20} MiB "
            "(--max-queue-mib)."
        )


class Hold(Struct, eq=False):
    """One request's part of the budget. The only body, or the only answer, always fits."""

    _budget: Budget
    # These three are set only while it holds nothing or, for `model`, no answer.
    caller: str = ""  # the id of its API key or, on a server without keys, its IP address
    model: str = ""
    spared_bytes: int = SMALL_BYTES  # a body or an answer up to this size is never refused
    body_bytes: int = 0
    answer_bytes: int = 0

    def check(self, more_bytes: int) -> None:
        budget = self._budget
        if self.body_bytes + more_bytes > self.spared_bytes and budget.body_bytes > self.body_bytes:
            budget.check_body(self.caller, more_bytes)

    def add(self, more_bytes: int) -> None:
        self.check(more_bytes)
        self.body_bytes += more_bytes
        self._budget.count(self.caller, more_bytes, 0)

    def add_answer(self, more_bytes: int) -> None:
        budget, size_bytes = self._budget, self.answer_bytes + more_bytes
        is_alone = budget.answer_bytes == self.answer_bytes
        if more_bytes > 0 and size_bytes > self.spared_bytes and not is_alone:
            budget.check_answer(self.caller, more_bytes, size_bytes)
        self.answer_bytes = size_bytes
        budget.count(self.caller, 0, more_bytes)

    def drop_answer(self, sent_bytes: int) -> None:
        self.add_answer(-min(sent_bytes, self.answer_bytes))

    def keep_answer(self, size_bytes: int) -> None:
        """Release the body's bytes, and count the finished answer instead."""
        self._budget.count(self.caller, -self.body_bytes, 0)
        self.body_bytes = 0
        self.add_answer(size_bytes - self.answer_bytes)
        if size_bytes > SMALL_BYTES:
            self._budget.unread.setdefault((self.caller, self.model), set()).add(self)

    def release(self, *_: object) -> None:
        if self.body_bytes or self.answer_bytes:
            self._budget.count(self.caller, -self.body_bytes, -self.answer_bytes)
            self.body_bytes = self.answer_bytes = 0
            if holds := self._budget.unread.get(key := (self.caller, self.model)):
                holds.discard(self)
                if not holds:
                    del self._budget.unread[key]

    def __enter__(self) -> Self:
        return self

    __exit__ = release


def overloaded(problem: str) -> Overloaded:
    """An Overloaded error with a fixed retry time, for when the wait is unknown."""
    return Overloaded(
        f"{problem} Retry later.", predicted_ms=RETRY_AFTER_MS, retry_after_ms=RETRY_AFTER_MS
    )
