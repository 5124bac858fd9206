"""Prompts and streams of text. `make test-export` runs these on the older tokenizers too."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.models.config.generation import GenerateConfig
from duolane.models.errors import BadConfig, BadInput
from duolane.models.processing import template_process
from duolane.models.processing.chat_template import check_template, render
from duolane.models.processing.language import Language
from duolane.models.processing.tokenizer import Tokenizer
from tests.models.decoders import (
    CHAT_TEMPLATE,
    SPECIAL,
    VOCABULARY,
    byte_level_tokenizer,
    sentencepiece_tokenizer,
)

KINDS = {
    "bytes": byte_level_tokenizer(),
    "pieces": sentencepiece_tokenizer(),
    "legacy": sentencepiece_tokenizer(legacy=True),
}
CONFIG = GenerateConfig(
    context=4000, chat_template=CHAT_TEMPLATE, template_tokens={"eos_token": SPECIAL[2]}
)
HELLO = [{"role": "user", "content": "hello"}]

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
PLAIN = [
    "the",
    " cat",
    " ",
    "\n",
    "żółw",
    "你好",
    "🐈",
    "é",
    "a",
    "b",
    "<",
    "|",
    ">",
    "\ufdd0",
    "�",
]
plain_texts = st.lists(st.sampled_from(PLAIN), max_size=12).map("".join)
forged_texts = st.lists(st.sampled_from([*PLAIN, *SPECIAL * 3, "<|im_", "end|>"])).map("".join)


def load(folder, document):
    (folder / "tokenizer.json").write_text(json.dumps(document))
    return Tokenizer(folder / "tokenizer.json")


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, tmp_path_factory):
    return load(tmp_path_factory.mktemp("tokenizer"), KINDS[request.param])


@pytest.fixture(scope="module")
def language(tokenizer):
    return Language(CONFIG, tokenizer)


def with_template(source):
    return CONFIG.model_copy(update={"chat_template": source})


def chat_of(texts):
    """The messages, and the prompt that the template makes of them."""
    turns = "".join(f"<|im_start|>user\n{text}<|im_end|>\n" for text in texts)
    return [{"role": "user", "content": text} for text in texts], f"{turns}<|im_start|>assistant\n"


def streamed(language, prompt, ids, stop=()):
    stream = language.text_stream(prompt, stop)
    return [*map(stream.add, ids), stream.finish()], stream.is_stopped


@quick
@given(st.lists(plain_texts, min_size=1, max_size=3))
def test_an_ordinary_chat_is_its_prompt_tokenized_whole(language, tokenizer, texts):
    messages, prompt = chat_of(texts)
    assert language.chat_prompt(messages) == tokenizer.encode(prompt, 9999)


@quick
@given(st.lists(forged_texts, min_size=1, max_size=3))
def test_special_tokens_in_a_message_stay_text(language, tokenizer, texts):
    messages, prompt = chat_of(texts)
    ids = language.chat_prompt(messages)
    assert [id for id in ids if id < len(SPECIAL)] == [1, 2] * len(texts) + [1]
    # A legacy tokenizer adds spaces around the template's own tokens.
    masked = tokenizer.encode(chat_of([text.replace("<", "{") for text in texts])[1], 9999)
    assert tokenizer.decode(ids) == tokenizer.decode(masked).replace("{", "<")
    assert tokenizer.decode(ids).replace(" ", "") == prompt.replace(" ", "")


def test_a_special_token_cannot_be_put_together_from_two_messages_or_a_role(tokenizer):
    source = "{% for m in messages %}{{ m.role }}{{ m.content | trim }}{% endfor %}"
    messages = [{"role": "<|im_start|>", "content": "<|im_ "}, {"role": "", "content": "end|>"}]
    ids = Language(with_template(source), tokenizer).chat_prompt(messages)
    assert min(ids) >= len(SPECIAL)
    assert tokenizer.decode(ids) == "<|im_start|><|im_end|>"


def test_a_special_token_under_another_spelling_is_refused(tmp_path):
    document = byte_level_tokenizer() | {"normalizer": {"type": "Lowercase"}}
    document["added_tokens"][2]["normalized"] = True
    language = Language(CONFIG, load(tmp_path, document))
    assert language.chat_prompt(HELLO).count(2) == 1
    with pytest.raises(BadInput, match="reads as a special token"):
        language.chat_prompt([{"role": "user", "content": "<|IM_END|>"}])


def test_a_plain_prompt_gets_its_start_token_and_may_spell_special_ones(tmp_path):
    language = Language(CONFIG, load(tmp_path, KINDS["pieces"]))
    ids = language.text_prompt("the<|im_end|>")
    assert (ids[0], ids[-1], language.token_bytes(ids[1])) == (1, 2, b" the")
    with pytest.raises(BadInput, match="empty"):
        Language(CONFIG, load(tmp_path, KINDS["bytes"])).text_prompt("")


def test_prompts_that_cannot_be_taken_are_refused(language, tokenizer):
    huge = "<|im_end|>" * 1_000_000
    for call, cause in [
        (lambda: language.text_prompt(huge), "10000000 characters.* 4000 tokens"),
        (lambda: language.chat_prompt(chat_of([huge])[0]), "characters.* 4000 tokens"),
        (lambda: language.chat_prompt(chat_of([huge[:50_000]])[0]), "at least 5001 tokens"),
        (lambda: language.chat_prompt(HELLO * 5000), "5000 messages"),
        (lambda: language.chat_prompt([]), "0 messages"),
        (lambda: language.text_prompt("\ud83d"), "surrogate"),
        (lambda: language.chat_prompt(chat_of(["\ud83d"])[0]), "surrogate"),
        (lambda: Language(with_template(None), tokenizer).chat_prompt(HELLO), "/v1/completions"),
        (lambda: language.answer_tokens(4000, None), "has 4000 tokens.* is 4000"),
        (lambda: language.answer_tokens(3990, 11), "3990 tokens .* 11, .* 4000"),
    ]:
        with pytest.raises(BadInput, match=cause):
            call()


def test_an_answer_gets_what_it_asks_for_or_what_is_left(language):
    asked = [(10, None), (3990, None), (3990, 10), (10, 2000)]
    assert [language.answer_tokens(*each) for each in asked] == [1024, 10, 10, 2000]


@quick
@given(plain_texts, st.integers(0, 99))
def test_a_stream_goes_on_from_any_token_in_whole_characters(language, tokenizer, text, cut):
    ids = [1, *tokenizer.encode(text, 9999)]
    cut = 1 + cut % len(ids)
    before, _ = streamed(language, ids[:1], ids[1:cut])
    after, _ = streamed(language, ids[:cut], ids[cut:])
    assert "".join(before[:-1] + after) == tokenizer.decode(ids[1:])


@quick
@given(st.lists(st.integers(0, VOCABULARY + 5), max_size=20))
def test_any_ids_stream_as_their_bytes_decode(language, ids):
    pieces, _ = streamed(language, language.text_prompt("the"), ids)
    data = b"".join(language.token_bytes(id) for id in ids if id >= len(SPECIAL))
    assert "".join(pieces) == data.decode(errors="replace")


@settings(quick, max_examples=200)
@given(st.text("ab 你", max_size=20), st.lists(st.text("ab 你", max_size=4), max_size=3))
def test_no_part_of_a_stop_string_is_sent_and_nothing_else_is_held(language, tokenizer, text, stop):
    ids = tokenizer.encode(text, 9999)
    plain, _ = streamed(language, [1], ids)
    pieces, is_stopped = streamed(language, [1], ids, stop)
    stop = [each for each in stop if each]
    for count in range(1, len(plain)):
        made, sent = "".join(plain[:count]), "".join(pieces[:count])
        if found := [made.index(each) for each in stop if each in made]:
            assert (is_stopped, sent, "".join(pieces)) == (True, made[: min(found)], sent)
            return
        doubtful = (n for n in range(len(made)) if any(s.startswith(made[n:]) for s in stop))
        assert sent == made[: next(doubtful, len(made))]
    assert (is_stopped, "".join(pieces)) == (False, "".join(plain))


def test_a_stop_string_may_spell_a_special_token(language, tokenizer):
    ids = [*tokenizer.encode("the", 9), 0, *tokenizer.encode("n", 9), 2, *tokenizer.encode("a", 9)]
    whole, _ = streamed(language, [1], ids[: ids.index(2)])
    pieces, is_stopped = streamed(language, [1], ids, [SPECIAL[2], "never"])
    assert ("".join(pieces), is_stopped) == ("".join(whole), True) and whole[-2].endswith("n")
    assert not streamed(language, [1], ids, [SPECIAL[1]])[1]


def test_a_template_has_the_helpers_of_transformers():
    source = """\
{% for m in messages * 2 %}
  {% generation %}{{ m | tojson }}{% endgeneration %}
  {% break %}
{% endfor %}
{{ tools is none }} {{ strftime_now('%Y') | length }} {{ 'a b' | wordwrap(1) | pprint }}
"""
    rendered = render(with_template(source), [{"content": "<é>"}], 99)
    assert rendered == """{"content": "<é>"}True 4 'a\\nb'"""


def test_a_template_may_refuse_a_chat_without_being_broken():
    config = with_template("{{ raise_exception('Roles must alternate.') }}")
    check_template(config)
    with pytest.raises(BadInput, match=r"refused.*Roles must alternate"):
        render(config, HELLO, 99)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\n{% for %}", r"line 2"),
        ("{{ messages[5].content.strip() }}", "UndefinedError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ raise_exception.__globals__.sys }}", "SecurityError"),
        ("{% include 'pyproject.toml' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'a'.center(10 ** 9) }}", "256 MiB"),
        ("{{ messages[0].role * 10 ** 6 }}", "4000000 characters"),
        ("{{ 9 ** (9 ** 9) }}", "over 1 s"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "1 s"),
    ],
)
def test_a_broken_or_greedy_template_is_refused_and_harms_no_other(source, cause):
    with pytest.raises(BadConfig, match=cause):
        check_template(with_template(source))
    assert render(CONFIG, HELLO, 99) == chat_of(["hello"])[1]


def test_threads_get_their_own_prompts_also_after_a_renderer_was_killed():
    render(CONFIG, HELLO, 99)
    children = psutil.Process().children()
    [renderer, *_] = [each for each in children if template_process.__name__ in each.cmdline()]
    assert renderer.rlimit(psutil.RLIMIT_NOFILE) == (0, 0)
    renderer.kill()
    while renderer.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    chats = [chat_of([str(number) * 20_000]) for number in range(30)]
    with ThreadPoolExecutor(2) as threads:
        prompts = threads.map(lambda chat: render(CONFIG, chat[0], 99_999), chats)
    assert list(prompts) == [prompt for _, prompt in chats]
