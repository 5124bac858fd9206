import asyncio
import gzip
import json
import posixpath
import zlib
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.models.errors import BadInput, DuolaneError
from duolane.models.file_names import normal_name
from duolane.server.inference.body_limits import is_deeper
from duolane.server.transport import compression
from tests.fuzz.targets import TARGETS, survives
from tests.onnx_models import scale

WORDS = [
    *b'[ ] { } " , : - . \\ \\ud800 null true 1e999 NaN 99999999999999999999 [] {} "" ../'.split(),
    *(b"\0", b"\xff\xff\xff\xff", b"\xef\xbb\xbf", b"\r\n", b""),
]
EDITS = st.tuples(
    st.integers(0, 9999), st.integers(0, 6), st.sampled_from(WORDS) | st.binary(max_size=3)
)
FOUND = [("upload", scale(2).SerializeToString().replace(b"Mul", b"\xeeul"))]
TRICKY = st.text('[]{}"\\a\u5b22', max_size=5)
DOCUMENTS = st.recursive(
    st.none() | TRICKY,
    lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner),
    max_leaves=12,
)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow, about damaged files
@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_takes_its_samples_and_refuses_their_mutants_cleanly(name):
    target, seeds = TARGETS[name]
    for seed in seeds:
        target(seed)

    @settings(max_examples=100)
    @given(st.sampled_from(seeds), st.lists(EDITS, min_size=1, max_size=3))
    def mutants(data, edits):
        for place, removed, inserted in edits:
            place %= len(data) + 1
            data = data[:place] + inserted + data[place + removed :]
        survives(name, data)

    mutants()


@given(DOCUMENTS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_the_depth_of_json_is_exact_whatever_its_strings_hold(document, encoding):
    def depth_of(value):
        inner = list(value.values()) if isinstance(value, dict) else value
        return 1 + max(map(depth_of, inner), default=0) if isinstance(inner, list) else 0

    text, depth = json.dumps([document], ensure_ascii=False).encode(encoding), depth_of([document])
    assert is_deeper(text, depth - 1) and not is_deeper(text, depth)


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "C:", "\0", " "])).map("".join))
def test_a_name_that_is_accepted_stays_in_its_folder(name):
    if normal := normal_name(name):
        assert posixpath.normpath(posixpath.join("/model", normal)).startswith("/model/")


@settings(max_examples=50)
@given(st.binary(max_size=9), st.integers(0, 12), st.booleans())
def test_expanding_in_steps_gives_all_of_a_body_or_refuses_it(piece, times, is_gzip):
    def expanded(body):
        encoding = b"gzip" if is_gzip else b"deflate"
        with mock.patch.object(compression, "STEP_BYTES", 8):
            return asyncio.run(compression.expand(body, encoding, 1000, claimed.append))

    claimed = []
    packed = (gzip if is_gzip else zlib).compress(piece * times)
    assert expanded(packed) == piece * times
    assert sum(claimed) == len(piece) * times
    for damaged in (packed[:-1], packed + b"more"):
        with pytest.raises(BadInput):
            expanded(damaged)


@pytest.mark.parametrize(("name", "data"), FOUND)
def test_what_guided_fuzzing_once_found_is_refused(name, data):
    with pytest.raises(DuolaneError):
        TARGETS[name][0](data)
