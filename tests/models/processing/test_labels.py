import json

import pytest

from duolane.models.errors import BadConfig
from duolane.models.processing.labels import parse_labels

LABELS = ("[unknown]", "tabby, tabby cat", "żółw")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LABELS),
        " \r\n".join(LABELS) + "\r\n\r\n",
        "\r".join(LABELS),
        json.dumps(LABELS, ensure_ascii=False, indent=1),
        json.dumps({"id2label": dict(reversed(list(enumerate(LABELS))))}),
        json.dumps({i: [f"n{i}", label] for i, label in enumerate(LABELS)}),
    ],
    ids=["lines", "Windows", "old Mac", "list", "hub", "Keras"],
)
def test_a_file_as_people_save_it_gives_the_same_labels(text, encoding):
    assert parse_labels(text.encode(encoding)) == LABELS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"cat\n\ndog", "Line 2 .* blank"),
        (b"\r\n", "empty"),
        ("cat\ncafé\n".encode("cp1252"), r"\(line 2\). Save it as UTF-8"),
        (b'{"1": "cat", "2": "dog"}', "no key '0'"),
        (b'["cat", null]', "Label 1"),
        (b'["cat", "dog"', "not valid JSON"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(data, cause):
    with pytest.raises(BadConfig, match=cause):
        parse_labels(data)
