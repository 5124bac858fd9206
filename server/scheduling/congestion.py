"""When `precision=auto` should take a cheaper variant of a model, and when it may stop.

Switching only the request that does not fit would gain little: the costly runs ahead of it would
keep the queue full, and most arrivals would find room in neither precision.
"""

from msgspec import Struct

LONGEST_NS = 5_000_000_000  # without a further miss


class _Episode(Struct, frozen=True):
    allowed_ns: int  # the longest deadline that could not be met
    relief_ns: int  # the backlog at which it ends
    began_ns: int


class Congestion:
    """From a request that does not fit, until half of the backlog that it met has gone."""

    def __init__(self) -> None:
        self._episodes: dict[int, _Episode] = {}

    def note_miss(self, form: int, allowed_ns: int, backlog_ns: int, now_ns: int) -> None:
        if not self.covers(form, allowed_ns + 1, backlog_ns, now_ns):
            self._episodes[form] = _Episode(allowed_ns, backlog_ns // 2, now_ns)

    def covers(self, form: int, allowed_ns: int, backlog_ns: int, now_ns: int) -> bool:
        """A longer deadline than any that was missed is not part of it."""
        episode = self._episodes.get(form)
        if episode and (backlog_ns <= episode.relief_ns or now_ns - episode.began_ns > LONGEST_NS):
            del self._episodes[form]
            return False
        return episode is not None and allowed_ns <= episode.allowed_ns

    def forget(self, form: int) -> None:
        self._episodes.pop(form, None)
