from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from duolane.backends.graph.arena import Buffer, share_arena


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 9), st.integers(1, 5)), max_size=20))
def test_buffers_that_are_alive_together_never_overlap(specs: list[tuple[int, int, int]]) -> None:
    alive = {Buffer(size): range(start, start + length) for size, start, length in specs}
    layout = share_arena(alive)
    for pair in combinations(alive, 2):
        low, high = sorted(pair, key=layout.offsets.__getitem__)
        if set(alive[low]) & set(alive[high]):
            assert layout.offsets[low] + low.size_bytes <= layout.offsets[high]
    assert all(start + b.size_bytes <= layout.size_bytes for b, start in layout.offsets.items())
