"""A step as the kernels read it: one array of integers. kernels/decoder/common.cl has its structs.

header    the counts of tokens and of wanted rows, and where `wanted` and `tiles` begin
tokens    for each: its id, its position, and where its sequence's blocks begin
blocks    those of each sequence
wanted    the rows whose logits are wanted
tiles     for each: the first of some tokens of one sequence, and their count
"""

from dataclasses import dataclass

from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.steps import BLOCK_TOKENS, MOST_SEQUENCES, MOST_STEP_TOKENS, NOTHING, Step
from duolane.models.errors import BadInput

TABLE, LOGITS, CACHE = "table", "logits", "cache"  # the plan's ports
TOKENS, WANTED, TILES, WORDS = range(4)  # the run-time counts
TILE_TOKENS = 16
MOST_TILES = MOST_SEQUENCES + MOST_STEP_TOKENS // TILE_TOKENS
_HEADER = 4


@dataclass(frozen=True, slots=True)
class Limits:
    vocabulary: int
    context: int
    blocks: int

    @property
    def table_words(self) -> int:
        blocks = MOST_SEQUENCES * -(-self.context // BLOCK_TOKENS)
        return _HEADER + 3 * MOST_STEP_TOKENS + blocks + MOST_SEQUENCES + 2 * MOST_TILES


def plan_inputs(step: Step, limits: Limits, fewest_wanted: int = 0) -> dict[str, list[int]]:
    """Kernels check no index, so this does. Lists are faster than arrays for so few numbers."""
    ids, counts = step.tokens.tolist(), step.counts.tolist()
    _require(0 < len(ids) == sum(counts) <= MOST_STEP_TOKENS, "count of tokens")
    _require(len(counts) <= MOST_SEQUENCES and min(counts) > 0, "count of sequences")
    _require(min(ids) >= 0 and max(ids) < limits.vocabulary, "token id")
    tokens: list[int] = []
    blocks: list[int] = []
    wanted: list[int] = []
    tiles: list[int] = []
    row, blocks_at = 0, _HEADER + 3 * len(ids)
    for count, start, own, want in zip(
        counts, step.starts.tolist(), step.blocks, step.wanted.tolist(), strict=True
    ):
        used = -(-(start + count) // BLOCK_TOKENS)
        _require(0 <= start <= limits.context - count and used <= len(own), "position")
        for i in range(count):
            tokens += ids[row + i], start + i, blocks_at + len(blocks)
        for i in range(0, count, TILE_TOKENS):
            tiles += row + i, min(TILE_TOKENS, count - i)
        blocks += own[:used].tolist()
        row += count
        if want != NOTHING:
            wanted.append(row - 1)
    _require(min(blocks) >= 0 and max(blocks) < limits.blocks, "block")
    wanted = wanted or [0] * fewest_wanted
    wanted_at = blocks_at + len(blocks)
    table = [
        row,
        len(wanted),
        wanted_at,
        wanted_at + len(wanted),
        *tokens,
        *blocks,
        *wanted,
        *tiles,
    ]
    return {COUNTS: [row, len(wanted), len(tiles) // 2, len(table)], TABLE: table}


def _require(is_right: bool, what: str) -> None:
    if not is_right:
        raise BadInput(f"A step has a {what} that is outside the generator's limits.")
