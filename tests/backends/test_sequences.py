"""Sequences of different lengths on an engine that takes only rectangles."""

from functools import partial

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.backends.sequences import Packing, run_sorted
from duolane.models.spec import VARIABLE
from tests.backends.engine import assert_agree
from tests.encoders import LIMIT, WIDTH, encoder, tokens

OUTPUTS = {"hidden": (1, VARIABLE, WIDTH), "pooled": (1, WIDTH)}
SESSION = SessionRunner(open_session(encoder().SerializeToString(), threads=1))


def run_noting(shapes, inputs):
    shapes.append(inputs["input_ids"].shape)
    return SESSION.run(inputs)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, LIMIT), min_size=1, max_size=20),
    st.sampled_from(["attention_mask", None]),
)
def test_each_is_answered_as_if_alone_and_little_is_padded(lengths, mask):
    packing, shapes = Packing(("input_ids", "attention_mask"), OUTPUTS, mask, is_batchable=True), []
    members = [tokens(length, seed=i) for i, length in enumerate(lengths)]
    members[0]["attention_mask"][:] = 2 * (lengths[0] % 2)  # either would see its padding
    flat = run_sorted(partial(run_noting, shapes), packing.join(members), packing, spare_tokens=12)
    for member, answer in zip(members, packing.split(flat, members), strict=True):
        assert_agree(answer, SESSION.run(member))
    assert sum(map(np.prod, shapes)) <= sum(lengths) + (12 * len(shapes) if mask else 0)
    assert len(shapes) <= len(set(lengths))
