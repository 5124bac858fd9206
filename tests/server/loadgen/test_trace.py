from pathlib import Path

import pytest

from duolane.models.errors import BadInput
from duolane.server.loadgen.trace import read_lengths, read_trace

CSV = """TIMESTAMP,Tokens
2025-01-31 23:59:59.5000000,7
2025-02-01 00:00:00.0000000,8
2025-02-01 00:00:02.0000000,9
"""
SAVED_AS = {
    "plain": CSV.encode(),
    "BOM": CSV.encode("utf-8-sig"),
    "UTF-16": CSV.encode("utf-16"),
    "UTF-16 without BOM": CSV.encode("utf-16-be"),
    "CRLF": CSV.replace("\n", "\r\n").encode(),
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ",").encode(),
    "tabs": CSV.replace(",", "\t").encode(),
    "blank rows": CSV.replace("\n", "\n\n,\n").encode(),
    "a title in another code page": f"Requêtes, by timestamp\n{CSV}".encode("cp1252"),
    "another column first": b'path, "Timestamp"\n"/a,b", 1\n/c, 1.5\n/d, 3.5\n',
    "one number a line, unsorted": b"# seconds\n12.5\n10\n10.5\n",
    "time zones": b"2025-01-31T12:00:00Z\n2025-01-31T13:00:00.5+01:00\n2025-01-31T12:00:02.5Z",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_trace_reads_the_same_however_it_was_saved(form: str, tmp_path: Path) -> None:
    (tmp_path / "trace").write_bytes(SAVED_AS[form])
    assert read_trace(tmp_path / "trace") == [0, 0.5, 2.5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "two different times"),
        ("5\n5\n", "two different times"),
        ("when,tokens\n1,2\n", "line 1 .* column named TIMESTAMP"),
        ("TIMESTAMP\n01/02/2025 10:00\n", "line 2 has '01/02/2025 10:00'"),
        ("TIMESTAMP\n0,5\n1,5\n", "line 2 has 2 fields"),
        ("1\n\nnan\n", "line 3 has 'nan'"),
        ("2025-01-31 12:00:00\n7\n", "line 2 has '7'"),
    ],
)
def test_a_trace_that_could_be_misread_is_refused(text: str, cause: str, tmp_path: Path) -> None:
    (tmp_path / "trace").write_text(text)
    with pytest.raises(BadInput, match=cause):
        read_trace(tmp_path / "trace")


def test_a_missing_trace_is_named(tmp_path: Path) -> None:
    with pytest.raises(BadInput, match=r"absent\.csv: No such file"):
        read_trace(tmp_path / "absent.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_traces_lengths_are_scaled_but_never_to_nothing(encoding, tmp_path):
    text = "TIMESTAMP;Generatedtokens;ContextTokens\r\n1;40;400\r\n2;0;2\r\n"
    (path := tmp_path / "trace.csv").write_bytes(text.encode(encoding))
    assert read_lengths(path, 0.25) == [(100, 10), (1, 1)]
    path.write_text(CSV)
    assert read_lengths(path) == []
    path.write_text("ContextTokens,GeneratedTokens\n3,many\n")
    with pytest.raises(BadInput, match="line 2 has 'many'"):
        read_lengths(path)
