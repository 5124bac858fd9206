"""Picks each sequence's next token from its logits, for every generator.

Nothing here sorts the vocabulary. A pick costs a few passes over one row.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from duolane.backends.steps import NOTHING, TOKEN, Picks, Step

_Row = NDArray[np.float32]
_GROUP = 256  # tokens whose weights are summed together, to find a drawn one in two short searches
_COLDEST = 1e-30  # a temperature below this is 0


def pick(step: Step, logits: Iterable[_Row]) -> Picks:
    """`logits` has a row for each sequence that wants a token, in their order."""
    # A step has just swept the caches, so each NumPy function that is called here costs a lot.
    wanted, sampling = step.wanted.tolist(), step.sampling.tolist()
    shape = (len(wanted), 1 + max(0, *wanted))
    picks = Picks(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
    sequences = [sequence for sequence, count in enumerate(wanted) if count != NOTHING]
    for sequence, row in zip(sequences, logits, strict=True):
        picks.tokens[sequence, 0] = token = sample(row, *sampling[sequence])
        if wanted[sequence] != TOKEN:
            tokens, shifted = [token, *_likeliest(row, wanted[sequence])], row - row.max()
            total = np.log(np.exp(shifted).sum())
            picks.tokens[sequence, : len(tokens)] = tokens
            picks.logprobs[sequence, : len(tokens)] = shifted[tokens] - total
    return picks


def sample(logits: _Row, temperature: float, top_p: float, chance: float) -> int:
    """A token of the nucleus: those whose betters together have less than `top_p`.

    It draws from all tokens. One outside the nucleus rules out all that are no likelier, and the
    draw is repeated among the rest. That gives the nucleus's own distribution, mostly at once.
    """
    best = int(logits.argmax())
    if temperature < _COLDEST or top_p <= 0 or not np.isfinite(logits[best]):
        return best
    weights = np.zeros(len(logits) + -len(logits) % _GROUP, np.float32)
    scaled = weights[: len(logits)]
    np.subtract(logits, logits[best], out=scaled)
    if temperature != 1:
        with np.errstate(over="ignore"):
            scaled *= np.float32(1 / temperature)
    np.exp(scaled, out=scaled)
    token, total = _draw(weights, chance)
    if top_p >= 1:
        return token
    while True:
        weights *= weights > weights[token]
        if float(weights.sum()) < top_p * total:
            return token
        chance = np.random.default_rng((int(chance * 2**53), token)).random()
        token, _ = _draw(weights, chance)


def _draw(weights: _Row, chance: float) -> tuple[int, float]:
    """The token at which the running sum passes `chance` of the total, and that total."""
    groups = weights.reshape(-1, _GROUP)
    sums = np.einsum("gt->g", groups)  # twice as fast as `sum`
    group, rest, total = _find(sums, chance)
    return group * _GROUP + _find(groups[group], rest)[0], total


def _find(weights: _Row, chance: float) -> tuple[int, float, float]:
    """The weight in which `chance` of the total lies, how far into it, and the total."""
    ends = weights.cumsum(dtype=np.float64)
    total = float(ends[-1])
    point = min(chance * total, float(np.nextafter(total, 0)))
    index = int(ends.searchsorted(point, side="right"))
    start = float(ends[index - 1]) if index else 0.0
    return index, (point - start) / float(weights[index]), total


def _likeliest(logits: _Row, count: int) -> list[int]:
    if not (count := min(count, len(logits))):
        return []
    best = np.argpartition(logits, -count)[-count:]
    ordered: list[int] = best[np.lexsort((best, -logits[best]))].tolist()
    return ordered
