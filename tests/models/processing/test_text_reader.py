import pytest

from duolane.models.config import TextConfig
from duolane.models.errors import BadConfig
from duolane.models.onnx_file import describe_model
from duolane.models.processing.text import LONGEST_TEXT, TextReader
from duolane.models.processing.tokenizer import Tokenizer
from tests.onnx_models import attention
from tests.texts import LEFTOVERS, tokenizer

SEP = {"id": 3, "content": "[SEP]", "special": True, "normalized": False}
SEP |= dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
FROM_THE_LEFT = {"truncation": LEFTOVERS["truncation"] | {"direction": "Left"}}


@pytest.fixture
def read(tmp_path):
    def read(text, parts, **keys):
        (file := tmp_path / "tokenizer.json").write_bytes(tokenizer(added_tokens=[SEP], **parts))
        return TextReader(TextConfig(**keys), describe_model(attention()), Tokenizer(file)).read(
            text
        )

    return read


@pytest.mark.parametrize(
    ("text", "parts", "keys", "ids"),
    [
        ("the cat sat", LEFTOVERS, {"max_tokens": 9}, [4, 5, 7]),
        ("cat", LEFTOVERS, {}, [5]),
        ("the cat sat", {}, {"max_tokens": 4, "truncation_side": "left"}, [5, 7]),
        ("the cat sat", FROM_THE_LEFT, {}, [5, 7]),
        ("the cat sat", FROM_THE_LEFT, {"truncation_side": "right"}, [4, 5]),
        ("cat sat", {}, {"prompt": "the dog ", "max_tokens": 5}, [4, 6, 5]),
        ("The ŻÓŁW", {"normalizer": None}, {}, [1, 1]),
        ("The [SEP] ŻÓŁW", {"normalizer": None}, {"lowercase": True}, [4, 3, 8]),
    ],
)
def test_a_text_becomes_the_tokens_that_its_config_asks_for(read, text, parts, keys, ids):
    assert read(text, parts, **keys).inputs["input_ids"].tolist() == [[2, *ids, 3]]


def test_an_enormous_text_keeps_its_end_when_it_is_cut_from_the_left(read):
    item = read(" " * LONGEST_TEXT + "dog", FROM_THE_LEFT)
    assert item.truncated and item.inputs["input_ids"].tolist() == [[2, 6, 3]]


def test_a_prompt_counts_with_the_token_before_it_and_must_leave_room(read):
    assert read("sat", {}, prompt="the dog ").prompt_tokens == 3
    with pytest.raises(BadConfig, match="no room"):
        read("sat", {}, prompt="the dog ", max_tokens=4)
