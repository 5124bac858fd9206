"""A step as the kernels read it: one array of integers. kernels/decoder/common.cl has its structs.

header    the counts of tokens and of wanted rows, and where the last three parts begin
tokens    for each: its id, its position, and where its sequence's blocks begin
blocks    those of each sequence
wanted    the rows whose logits are wanted
tiles     for each: the first of some tokens of one sequence, and their count, and the one
              segment of positions that they attend to, or -1 for all
    splits    for each token with a tile for each segment: its row, the first of those, their count

A few long sequences are split so that all cores have work: a model may have only two heads of keys.
"""

from dataclasses import dataclass

from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.steps import BLOCK_TOKENS, MOST_SEQUENCES, MOST_STEP_TOKENS, NOTHING, Step
from duolane.models.errors import BadInput

TABLE, LOGITS, CACHE = "table", "logits", "cache"  # the plan's ports
TOKENS, WANTED, TILES, SPLITS, WORDS = range(5)  # the run-time counts
TILE_TOKENS = 16
SEGMENT = 256  # positions
_HEADER = 5


@dataclass(frozen=True, slots=True)
class Limits:
    vocabulary: int
    context: int
    blocks: int
    splits: int = 0  # the most sequences in a step that is split

    @property
    def counts(self) -> tuple[int, ...]:
        """The most that each run-time count can be."""
        tiles = MOST_SEQUENCES + MOST_STEP_TOKENS // TILE_TOKENS
        tiles += self.splits * (self.context // SEGMENT)
        blocks = MOST_SEQUENCES * -(-self.context // BLOCK_TOKENS)
        words = _HEADER + 3 * (MOST_STEP_TOKENS + tiles + self.splits) + blocks + MOST_SEQUENCES
        return MOST_STEP_TOKENS, MOST_SEQUENCES, tiles, self.splits, words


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
    splits: list[int] = []
    row, blocks_at = 0, _HEADER + 3 * len(ids)
    for count, start, own, want in zip(
        counts, step.starts.tolist(), step.blocks, step.wanted.tolist(), strict=True
    ):
        used = -(-(start + count) // BLOCK_TOKENS)
        _require(0 <= start <= limits.context - count and used <= len(own), "position")
        for i in range(count):
            tokens += ids[row + i], start + i, blocks_at + len(blocks)
        if count == 1 and start >= SEGMENT and len(counts) <= limits.splits:
            splits += row, len(tiles) // 3, start // SEGMENT + 1
            for segment in range(splits[-1]):
                tiles += row, 1, segment
        else:
            for i in range(0, count, TILE_TOKENS):
                tiles += row + i, min(TILE_TOKENS, count - i), -1
        blocks += own[:used].tolist()
        row += count
        if want != NOTHING:
            wanted.append(row - 1)
    _require(min(blocks) >= 0 and max(blocks) < limits.blocks, "block")
    wanted = wanted or [0] * fewest_wanted
    wanted_at = blocks_at + len(blocks)
    tiles_at = wanted_at + len(wanted)
    header = [row, len(wanted), wanted_at, tiles_at, tiles_at + len(tiles)]
    table = [*header, *tokens, *blocks, *wanted, *tiles, *splits]
    return {COUNTS: [row, len(wanted), len(tiles) // 3, len(splits) // 3, len(table)], TABLE: table}


def _require(is_right: bool, what: str) -> None:
    if not is_right:
        raise BadInput(f"A step has a {what} that is outside the generator's limits.")
