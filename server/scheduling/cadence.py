"""The steps that a device owes to its generations, and what they leave for its other work.

Steps are not planned on the timeline: there would be thousands. Under load each runs as late as
its promises allow, and so it is known how many fall between the batches that are planned.
"""

from collections.abc import Iterator, Sequence
from enum import Enum

from msgspec import Struct


class Kind(Enum):
    STEP = "a step that has started"
    PROMPT = "it runs in chunks, each as part of a step"
    PAUSABLE = "a step can interrupt it"
    WHOLE = "steps must wait for its end"


class Span(Struct, frozen=True):
    """A batch of the timeline, as far as steps are concerned."""

    kind: Kind
    left_ns: int
    due_ns: int
    piece_ns: int = 0  # if it is WHOLE only for so long at a time

    @property
    def blocking_ns(self) -> int:
        return (self.piece_ns or self.left_ns) if self.kind is Kind.WHOLE else 0


class Cadence(Struct, frozen=True):
    step_ns: int  # a token for every sequence, each at its longest
    slack_ns: int  # the most other work between two steps
    start_by_ns: int  # the next step
    chunk_ns: int  # the most of a prompt in one step
    gap_ns: int  # from one token to the next, as planned for the tightest promise
    others_ns: int  # of `step_ns`: what further generators may add after one's own step

    def finishes_ns(self, spans: Sequence[Span], now_ns: int) -> Iterator[int]:
        """When each of these would end, with the steps that must come in between."""
        step_ns, slack_ns, start_by_ns = self.step_ns, self.slack_ns, self.start_by_ns
        ahead_of_step = max([-1, *(i for i, span in enumerate(spans) if span.kind is Kind.STEP)])
        for index, span in enumerate(spans):
            if span.kind is Kind.PROMPT and not span.left_ns:
                yield now_ns  # its last chunk is in the step under way
                continue
            room_ns = max(0, start_by_ns - now_ns)
            if index <= ahead_of_step:
                steps, since_step_ns = 0, 0
            elif span.kind is Kind.PROMPT:
                chunk_ns = min(self.chunk_ns, slack_ns)
                steps = 1 + _times(span.left_ns - min(room_ns, chunk_ns), chunk_ns)
                since_step_ns = 0
            elif span.left_ns <= room_ns:
                steps, since_step_ns = 0, now_ns + span.left_ns + slack_ns - start_by_ns
            elif span.kind is Kind.PAUSABLE:
                steps = _times(span.left_ns - room_ns, slack_ns)
                since_step_ns = span.left_ns - room_ns - (steps - 1) * slack_ns
            else:
                between_ns = max(1, slack_ns // span.blocking_ns) * span.blocking_ns
                steps = _times(span.left_ns, between_ns)
                since_step_ns = min(span.left_ns, between_ns)
            now_ns += span.left_ns + steps * step_ns
            yield now_ns
            if span.kind in (Kind.STEP, Kind.PROMPT):
                now_ns += self.others_ns
            start_by_ns = now_ns + slack_ns - since_step_ns


def makes_late(
    spans: Sequence[Span],
    before_ns: Sequence[int],
    after_ns: Sequence[int],
    now_ns: int,
    usable: float,
) -> bool:
    """Whether a change delays one of these beyond the `usable` part of its time.

    One that was late already is not saved by refusing others.
    """
    return any(
        before < after
        and before <= span.due_ns
        and after - now_ns > (span.due_ns - now_ns) * usable
        for span, before, after in zip(spans, before_ns, after_ns, strict=True)
    )


def _times(work_ns: int, each_ns: int) -> int:
    return max(0, -(-work_ns // each_ns))
