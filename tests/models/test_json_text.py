import math

import pytest

from duolane.models.errors import BadInput
from duolane.models.json_text import decode_text, parse_json, parse_json_file

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("parse", [parse_json, parse_json_file])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("text", "document"),
    [
        ('{"é": [1, 2.5]}\r\n', {"é": [1, 2.5]}),
        ("\ufeff[-Infinity]", [-math.inf]),
        ('{"a": 1, "a": 2}', {"a": 2}),
    ],
)
def test_json_reads_the_same_however_it_was_saved(parse, encoding, text, document):
    assert parse(text.encode(encoding), "It") == document


@pytest.mark.parametrize("parse", [parse_json, parse_json_file])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"[1,]", "a comma comes after"),
        (b"[1e999]", "too large"),
        (b"[" * 100_000, "nested too deeply"),
        ('[\n"é"]'.encode("cp1252"), r"not UTF-8 or UTF-16 text \(line 2\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_is_refused_with_its_cause(parse, data, cause):
    with pytest.raises(BadInput, match=cause):
        parse(data, "It")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_that_ends_within_a_character_is_refused(encoding):
    with pytest.raises(BadInput, match="line 2"):
        decode_text("cafe\né".encode(encoding)[:-1], "It")
