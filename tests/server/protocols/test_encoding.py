"""What is written in slices is what would be written at once, and no slice is long."""

import asyncio
import base64
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.models.errors import TooLarge
from duolane.models.processing.raw_tensors import to_raw
from duolane.server.protocols.encoding import (
    BASE64,
    PLAIN,
    STRUCTURED,
    json_tensor,
    raw_pieces,
    written,
)
from duolane.server.transport.budget import Budget, Hold
from duolane.server.transport.buffers import Collector, in_slices

MIB = 1 << 20
LONG = 'a"猫\n' * 100_001
STRINGS = [
    np.array(LONG, dtype=object),
    np.array([["", LONG], ["b", "c"]], dtype=object),
    np.array([f"é{number}" * (number % 40) for number in range(9000)], dtype=object).reshape(3, -1),
]


def sliced(tensor, notation=PLAIN):
    steps = list(json_tensor(tensor, notation))
    assert max(map(len, steps)) < MIB // 4
    return b"".join(steps)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 70, 2049]), max_size=4).filter(
        lambda shape: np.prod([side or 1 for side in shape]) < 200_000
    ),
    st.sampled_from(["float32", "float16", "int64", "bool"]),
)
def test_numbers_of_any_shape_come_out_as_they_would_at_once(shape, dtype):
    tensor = np.asarray(np.random.default_rng(0).integers(0, 9, shape)).astype(dtype)
    if tensor.size and dtype.startswith("float"):
        tensor.flat[-1] = np.nan
    for each in (tensor, tensor.T):
        assert json.loads(sliced(each)) == json.loads(PLAIN.small(each))


@pytest.mark.parametrize("tensor", STRINGS, ids=["one", "one among few", "many"])
def test_strings_are_cut_however_long_they_are(tensor):
    def each(change):
        return np.asarray(np.frompyfunc(change, 1, 1)(tensor), dtype=object)

    assert json.loads(sliced(tensor)) == tensor.tolist()
    assert json.loads(sliced(each(json.dumps), STRUCTURED)) == tensor.tolist()
    wrapped = each(lambda text: {"b64": base64.b64encode(text.encode()).decode()})
    assert json.loads(sliced(tensor, BASE64)) == wrapped.tolist()
    assert b"".join(asyncio.run(raw_pieces(Hold(Budget(MIB)), tensor))) == to_raw(tensor)


def test_endless_empty_rows_are_refused():
    with pytest.raises(TooLarge, match="empty rows"):
        sliced(np.zeros((10**12, 0), np.float32))


def test_an_answer_counts_against_the_budget_as_it_grows():
    budget = Budget(MIB)
    text = b"".join(asyncio.run(written(Hold(budget), [b"ab"] * 1000)))
    assert (text, budget.answer_bytes) == (b"ab" * 1000, 2000)


def test_however_many_work_in_slices_the_loop_turns_after_each(monkeypatch):
    monkeypatch.setattr("duolane.server.transport.buffers.SLICE_NS", -1)  # a slice is then one step
    events = []

    async def work():
        async for step in in_slices(range(5)):
            events.append("slice" if step else "start")

    async def main():
        working = asyncio.gather(*(work() for _ in range(20)))
        while not working.done():
            events.append("turn")
            await asyncio.sleep(0)

    asyncio.run(main())
    assert events.count("slice") == 80 and "slice slice" not in " ".join(events)


@pytest.mark.parametrize("room_bytes", [0, 3 * MIB, 5 * MIB, 1 << 40])
def test_collected_pieces_are_exactly_what_was_written_whatever_room_was_asked_for(room_bytes):
    data, collector = np.random.default_rng(0).bytes(5 * MIB), Collector(room_bytes)
    for start in range(0, len(data), 300_000):
        collector.write(data[start : start + 300_000])
    assert collector.take() == data
