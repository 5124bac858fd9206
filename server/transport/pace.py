"""Telling a client that is too slow from one that is merely far away."""

from dataclasses import dataclass

from duolane.server.transport.status import TooSlow

CHECK_EVERY_S = 0.5
# A client that lets a full write buffer empty has taken at least this much.
BUFFER_BYTES = 48 << 10


@dataclass(slots=True)
class Pace:
    """Waiting for the client uses its time up, and each byte that it moves earns some back."""

    timeout_s: float
    least_bytes_per_s: float
    moved_bytes: int = 0
    _owed_s: float = 0
    _unsent_bytes: int = 0

    def restart(self) -> None:
        self._owed_s, self.moved_bytes = 0, 0

    def is_too_slow(self, unsent_bytes: int) -> bool:
        """Asked every CHECK_EVERY_S for as long as the server is waiting for the client."""
        moved_bytes = self.moved_bytes + max(0, self._unsent_bytes - unsent_bytes)
        self.moved_bytes, self._unsent_bytes = 0, unsent_bytes
        self._owed_s = max(0, self._owed_s + CHECK_EVERY_S - moved_bytes / self.least_bytes_per_s)
        return self._owed_s > self.timeout_s

    def refusal(self) -> TooSlow:
        return TooSlow(
            f"The client stalled for {self.timeout_s:g} s (--client-timeout-s), or kept under "
            f"{self.least_bytes_per_s / 1024:g} KiB/s (--min-client-kib-s)."
        )
