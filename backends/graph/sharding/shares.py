"""How heads, columns and words are shared out among ranks."""

from itertools import accumulate, pairwise

from duolane.models.errors import BadConfig


def share_out(count: int, ranks: int, step: int = 1, turn: int = 0) -> list[range]:
    """A range for each rank, in whole `step`s but for the last, and as even as that allows.

    The larger shares begin at rank `turn`, so that layers can take turns to burden a rank.
    """
    each, extra = divmod(-(-count // step), ranks)
    sizes = (step * (each + ((rank - turn) % ranks < extra)) for rank in range(ranks))
    return [
        range(start, min(stop, count)) for start, stop in pairwise(accumulate(sizes, initial=0))
    ]


def check_heads(heads: int, ranks: int) -> None:
    if heads < ranks:
        raise BadConfig(
            f"shards is {ranks}, but the model's attention has only {heads} "
            f"head{'s' * (heads > 1)}, and each shard needs one."
        )
