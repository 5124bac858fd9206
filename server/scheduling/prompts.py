"""Which tokens of prompts a step computes, and which it finds in the cache."""

from bisect import bisect_right

from duolane.server.scheduling.policy import MARGIN
from duolane.server.scheduling.sequences import StepRoute, TokenSequence
from duolane.server.scheduling.timeline import Batch


def prompt_size(sequence: TokenSequence, route: StepRoute, computed: int) -> int:
    return route.profile.chunk_size(computed, sequence.prompt_tokens - computed)


def find_prefix(sequence: TokenSequence, route: StepRoute) -> list[int]:
    route.cache.name_blocks(sequence.names, sequence.owner, sequence.tokens)
    return route.cache.find(_shareable(sequence, route))


class Chunks:
    """The parts of prompts in one step. They may take `room_ns`, beside rows of `rows_size`.

    Each prompt's batch is left with the cost of its rest.
    """

    def __init__(self, route: StepRoute, rows_size: int, room_ns: int, due_ns: int) -> None:
        self._route = route
        self._rows_size = rows_size
        self._room_ns = room_ns
        self.due_ns = due_ns
        self.counts: dict[TokenSequence, int] = {}
        self.size = 0

    def add_first(self, prompt: Batch, sequence: TokenSequence) -> None:
        """Take as much of it as fits, and at least a token."""
        route = self._route
        _skip_cached(sequence, route)
        start = sequence.computed
        choices = range(1, 1 + min(sequence.prompt_tokens - start, route.most_chunk_tokens))
        fitting = bisect_right(
            choices,
            self._room_ns,
            key=lambda tokens: self._cost_ns(route.profile.chunk_size(start, tokens)),
        )
        self._add(prompt, sequence, max(1, fitting))

    def add_whole(self, prompt: Batch, sequence: TokenSequence, now_ns: int) -> bool:
        """Take all of it, if that fits and makes none late. It saves a pass over the weights."""
        route = self._route
        if sequence.route is not route:
            return False
        _skip_cached(sequence, route)
        tokens = sequence.prompt_tokens - sequence.computed
        size = self.size + prompt_size(sequence, route, sequence.computed)
        left_ns = min(self.due_ns, prompt.due_ns) - now_ns
        if (
            sum(self.counts.values()) + tokens > route.most_chunk_tokens
            or self._cost_ns(size) > self._room_ns
            or self._cost_ns(self._rows_size + size) > left_ns * (1 - MARGIN)
            or self._computes_prefix_of(sequence)
        ):
            return False
        self._add(prompt, sequence, tokens)
        return True

    def _add(self, prompt: Batch, sequence: TokenSequence, tokens: int) -> None:
        self.counts[sequence] = tokens
        self.size += self._route.profile.chunk_size(sequence.computed, tokens)
        self.due_ns = min(self.due_ns, prompt.due_ns)  # what delays a chunk delays its prompt
        prompt.size = prompt_size(sequence, self._route, sequence.computed + tokens)
        prompt.cost_ns = self._cost_ns(prompt.size) if prompt.size else 0

    def _computes_prefix_of(self, sequence: TokenSequence) -> bool:
        known = sequence.computed // self._route.cache.block_tokens
        wanted = _shareable(sequence, self._route)[known : known + 1]
        return bool(wanted) and any(s.names[known : known + 1] == wanted for s in self.counts)

    def _cost_ns(self, size: int) -> int:
        return self._route.prefilling.costs.predict_ns(size or 1)


def _shareable(sequence: TokenSequence, route: StepRoute) -> list[bytes]:
    """The last token of a prompt is always computed, since the first of the answer comes of it."""
    return sequence.names[: (sequence.prompt_tokens - 1) // route.cache.block_tokens]


def _skip_cached(sequence: TokenSequence, route: StepRoute) -> None:
    """Take over the blocks that others have computed since it was admitted."""
    cache, found = route.cache, find_prefix(sequence, route)
    if (known := len(found) * cache.block_tokens) > sequence.computed:
        own = sequence.blocks[: len(found)]
        sequence.blocks[: len(found)] = cache.take(found, len(found))
        cache.release(own)
        sequence.cached_tokens += known - sequence.computed
        sequence.computed = known
