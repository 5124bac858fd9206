"""Templates and truncation against the package's own, and the places of tokens."""

import hypothesis
import pytest
import tokenizers
from hypothesis import strategies as st

from duolane.models.config import TextConfig
from duolane.models.processing.offsets import find_spans
from duolane.models.processing.text import PairReader, TextReader
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.spec import ModelSpec, TensorSpec
from tests.texts import WORDS, tokenizer

INPUTS = tuple(TensorSpec(name, "INT64", (-1, -1)) for name in ("input_ids", "token_type_ids"))
SPEC = ModelSpec(INPUTS, (), 1, "fp32", (), False)
ENDS = {"cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
PROCESSORS = {
    "bert": {"type": "BertProcessing", **ENDS},
    "roberta": {
        "type": "RobertaProcessing",
        "trim_offsets": True,
        "add_prefix_space": False,
        **ENDS,
    },
    "none": None,
}
texts = st.lists(st.sampled_from([*WORDS[4:], "zebra"]), min_size=1, max_size=14).map(" ".join)


@pytest.fixture(scope="module", params=PROCESSORS)
def both(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    file.write_bytes(tokenizer(post_processor=PROCESSORS[request.param]))
    return Tokenizer(file), tokenizers.Tokenizer.from_file(str(file))


def encoded(theirs, item, most, side):
    if hasattr(theirs, "compile"):
        return theirs.compile().encode(item, truncation=tokenizers.Truncation(most, direction=side))
    theirs.enable_truncation(most, direction=side)
    return theirs.encode_batch([item])[0]


@hypothesis.given(texts, texts, st.integers(6, 24), st.sampled_from(["left", "right"]))
def test_a_text_or_a_pair_gets_the_tokens_that_the_package_gives(both, first, second, most, side):
    ours, theirs = both
    reader = TextReader(TextConfig(max_tokens=most, truncation_side=side), SPEC, ours)
    for item, read in ((first, reader.read), ((first, second), PairReader(reader).read)):
        expected = encoded(theirs, item, most, side)
        prepared = read(item)
        assert prepared.inputs["input_ids"].tolist() == [expected.ids]
        assert prepared.inputs["token_type_ids"].tolist() == [expected.type_ids]
        assert prepared.truncated == (len(encoded(theirs, item, 99, side)) > most)


@pytest.mark.parametrize(
    ("text", "tokens", "pieces"),
    [
        ("Zoë  Saldaña!", "zoe sal ##dana !", ["Zoë", "Sal", "daña", "!"]),
        ("Zoe\u0308 a\u200bb", "zoe ab", ["Zoe", "a\u200bb"]),
        ("İstanbul STRASSE ﬁn", "istanbul strasse fi ##n", ["İstanbul", "STRASSE", "ﬁ", "n"]),
        ("a 北京, x🙂y # z", "a [UNK] [UNK] , [UNK] # z", ["a", "北", "京", ",", "x🙂y", "#", "z"]),
        ("one [UNK] two", "one [UNK] two", ["one", "[UNK]", "two"]),
        ("Hi ⅓x 🙂🙂b c", "▁Hi ▁1\u20443 x ▁ <unk> b ▁c", ["Hi", "⅓", "x", "", "🙂🙂", "b", "c"]),
        (
            "ź ź z \u00b4a",
            "▁ <unk> ▁ <unk> ▁z ▁ \u0301 a",
            ["", "ź", "", "ź", "z", "", "\u00b4", "a"],
        ),
        ("a é", "▁a ▁ <0xC3> <0xA9>", ["a", "", "é", "é"]),
        ("a  é北", "a Ġ ĠÃ© åĮ Ĺ", ["a", "", "é", "北", "北"]),
    ],
)
def test_each_token_is_found_in_the_text_whatever_was_normalized(text, tokens, pieces):
    spans = find_spans(text, tokens.split(), is_byte_level="Ġ" in tokens)
    assert [text[start:end] for start, end in spans] == pieces


@hypothesis.given(
    st.text(max_size=20), st.lists(st.text(max_size=3) | st.just("[UNK]")), st.booleans()
)
def test_spans_stay_in_the_text_and_in_order_even_for_tokens_of_another(
    text, tokens, is_byte_level
):
    spans = [span for span in find_spans(text, tokens, is_byte_level) if span != (0, 0)]
    assert all(0 <= start < end <= len(text) for start, end in spans)
    assert [start for start, _ in spans] == sorted(start for start, _ in spans)
