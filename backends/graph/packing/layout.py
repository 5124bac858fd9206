"""How a packed graph's tensors relate to the model's. Plain data, which the runtime reads too.

Every tensor has a new first axis, with a row for each token or for each sequence. The other axes
are the model's own for a batch of one, with each axis over tokens cut down to 1. How many rows are
in use is known only at run time.
"""

from dataclasses import dataclass

from duolane.models.spec import Shape

TOKENS, SEQUENCES = 0, 1  # the kinds of rows, as indices into COUNTS

# The inputs that say where the sequences lie. All are int32.
COUNTS = "duolane/counts"
POSITIONS = "duolane/positions"  # for each token, within its sequence
OWNERS = "duolane/owners"  # for each token, the number of its sequence
FIRSTS = "duolane/firsts"  # for each sequence, the row of its first token
LASTS = "duolane/lasts"


@dataclass(frozen=True, slots=True)
class Form:
    """A tensor as the model has it."""

    template: Shape  # with VARIABLE for each axis over tokens
    axis: int | None  # the one of those that its values vary along, and its rows stand for


@dataclass(frozen=True, slots=True)
class PackedLayout:
    longest: int  # the most tokens in a sequence; 0 if the model's rows have no length
    capacity: tuple[int, int]  # rows of each kind
    forms: dict[str, Form]
