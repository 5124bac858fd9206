"""Which blocks of a generator's KV cache hold what. The keys and values are in its worker."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b


class KvCache:
    """A full block is named by all the tokens up to its end, so that a later prompt can find it.

    It keeps its name after its last user has gone, until its place is needed.
    """

    def __init__(self, blocks: int, block_tokens: int) -> None:
        self.blocks = blocks
        self.block_tokens = block_tokens
        self._empty = list(reversed(range(blocks)))  # a stack, so that few pages are ever touched
        self._unused: OrderedDict[int, None] = OrderedDict()  # with names, the oldest first
        self._users: Counter[int] = Counter()
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def held_blocks(self) -> int:
        return len(self._users)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def name_blocks(self, names: list[bytes], owner: str, tokens: Sequence[int]) -> None:
        """Extend `names` to all the full blocks of `tokens`. No two owners get the same name."""
        size = self.block_tokens
        for start in range(len(names) * size, len(tokens) - size + 1, size):
            before = names[-1] if names else blake2b(owner.encode()).digest()
            names.append(blake2b(before + array("q", tokens[start : start + size])).digest())

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest known prefix."""
        found = []
        for name in names:
            if (block := self._by_name.get(name)) is None:
                break
            found.append(block)
        return found

    def free_after(self, found: Sequence[int], total: int) -> int:
        """How many blocks would be free if `take` were called. Below 0 it cannot be."""
        return self.blocks - self.held_blocks - total + sum(block in self._users for block in found)

    def take(self, found: Sequence[int], total: int) -> list[int]:
        """Hold the blocks that were `found`, and further ones up to `total`."""
        for block in found:
            self._unused.pop(block, None)
        blocks = [*found, *(self._vacate() for _ in range(total - len(found)))]
        self._users.update(blocks)
        return blocks

    def publish(self, block: int, name: bytes) -> None:
        """Offer a block that has been filled to later prompts."""
        if name not in self._by_name:
            self._by_name[name], self._names[block] = block, name

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's end is of no use without its start
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._names:
                self._unused[block] = None
            else:
                self._empty.append(block)

    def forget_contents(self) -> None:
        """Call when the worker has lost the cache."""
        self._empty.extend(self._unused)
        self._unused.clear()
        self._by_name.clear()
        self._names.clear()

    def _vacate(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._unused.popitem(last=False)
        del self._by_name[self._names.pop(block)]
        return block
