"""Chat and plain completions, through OpenAI's own client."""

import json

import numpy as np
import openai
import pytest

from duolane.models.processing.tokenizer import Tokenizer
from tests.api_document import ApiDocument
from tests.chats import (
    CONTEXT,
    HELLO,
    events_in,
    openai_client,
    steps_held,
    talker_files,
    upload_talker,
)
from tests.models.decoders import SPECIAL, Reference

MODEL, PROMPT, LENGTH = "oa-talker", "the cat sat on", 24
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": LENGTH}

# OpenAI's client says so of plain completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def client(server):
    upload_talker(server, MODEL)
    with openai_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    (file := tmp_path_factory.mktemp("words") / "tokenizer.json").write_bytes(
        talker_files()["tokenizer"]
    )
    return Tokenizer(file)


@pytest.fixture(scope="module")
def reference():
    return Reference(talker_files()["model"])


@pytest.fixture(scope="module")
def greedy(words, reference):
    """The ids of PROMPT, and those that follow it."""
    prompt = words.encode(PROMPT, CONTEXT)
    made = reference.greedy(prompt, LENGTH)
    assert min(made) >= len(SPECIAL)
    return prompt, made


def streamed_text(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks if chunk.choices)


def test_a_completion_is_the_models_own_whole_or_streamed_from_text_or_ids(client, words, greedy):
    prompt, made = greedy
    for given in (PROMPT, [PROMPT], prompt, [prompt]):
        answer = client.completions.create(prompt=given, **GREEDY)
        [choice], usage = answer.choices, answer.usage
        assert (choice.text, choice.finish_reason) == (words.decode(made), "length")
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), LENGTH)
        assert usage.total_tokens == len(prompt) + LENGTH
    chunks = list(client.completions.create(prompt=PROMPT, stream=True, **GREEDY))
    assert streamed_text(chunks) == words.decode(made) and len(chunks) > LENGTH / 2
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {(c.id, c.model, c.usage) for c in chunks} == {(chunks[0].id, MODEL, None)}
    assert chunks[-1].served["ended_by"] == answer.served["ended_by"] == "max_tokens"


def test_a_chat_goes_through_the_template_and_takes_parts_and_its_own_answers(
    client, words, reference
):
    turns = "system\nyou think<|im_end|>\n<|im_start|>user\nthe\ncat<|im_end|>\n"
    prompt = words.encode(f"<|im_start|>{turns}<|im_start|>assistant\n", CONTEXT)
    parts = [{"type": "text", "text": "the"}, {"type": "text", "text": "cat"}]
    messages = [{"role": "developer", "content": "you think"}, {"role": "user", "content": parts}]
    terms = GREEDY | {"messages": messages, "max_completion_tokens": 8}
    answer = client.chat.completions.create(**terms)
    message = answer.choices[0].message
    assert (message.role, answer.usage.prompt_tokens) == ("assistant", len(prompt))
    assert message.content == words.decode(reference.greedy(prompt, 8))

    with client.chat.completions.stream(**terms, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot.choices[0].message
    assert (joined.role, joined.content) == ("assistant", message.content)
    assert chunks[-1].choices == [] and chunks[-1].served["backend"] == "onnxruntime"
    assert chunks[-1].usage.completion_tokens == 8
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16 > 0

    longer = client.chat.completions.create(**terms | {"messages": [*messages, message, *HELLO]})
    again = [*messages, message.model_dump(), *HELLO]  # with every field that it lacks as null
    assert client.chat.completions.create(**terms | {"messages": again}).choices == longer.choices


def test_an_end_token_ends_the_answer_unless_it_is_ignored(server, client, words, greedy):
    _, made = greedy
    name = upload_talker(server, "oa-ender", end_tokens=[made[5]], max_tokens=20)
    terms = {"model": name, "prompt": PROMPT, "temperature": 0}
    answer, kept = client.completions.create(**terms), made.index(made[5])
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (
        words.decode(made[:kept]),
        "stop",
    )
    assert (answer.usage.completion_tokens, answer.served["ended_by"]) == (kept + 1, "end_token")
    endless = client.completions.create(**terms, extra_body={"ignore_eos": True})
    assert endless.choices[0].text == words.decode(made[:20])


def test_no_part_of_a_stop_string_is_sent_as_text_or_among_logprobs(client, words, greedy):
    _, made = greedy
    text = words.decode(made)
    pieces = [words.decode([id]) for id in made]
    place = next(
        i
        for i in range(1, LENGTH - 1)
        if "".join(pieces[i - 1 : i + 2]).isascii()
        and text[: text.index(pieces[i] + pieces[i + 1])] == words.decode(made[:i])
    )
    terms = GREEDY | {"prompt": PROMPT, "logprobs": 0}
    terms["stop"] = ["never", pieces[place] + pieces[place + 1]]
    whole = client.completions.create(**terms)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (
        words.decode(made[:place]),
        "stop",
    )
    assert (whole.served["ended_by"], whole.usage.completion_tokens) == ("stop", place + 2)
    assert len(whole.choices[0].logprobs.tokens) == place
    chunks = list(client.completions.create(**terms, stream=True))
    assert streamed_text(chunks) == whole.choices[0].text
    sent = [t for c in chunks if c.choices[0].logprobs for t in c.choices[0].logprobs.tokens]
    assert sent == whole.choices[0].logprobs.tokens


def test_logprobs_are_the_models_in_the_form_of_each_route(client, words, reference, greedy):
    def expected(prompt, made):
        logits = reference.logits(prompt + made)[len(prompt) - 1 : -1]
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    prompt, made = greedy
    [choice] = client.completions.create(prompt=PROMPT, logprobs=2, **GREEDY).choices
    best = np.sort(expected(prompt, made))[:, ::-1]
    assert choice.logprobs.token_logprobs == pytest.approx(best[:, 0], abs=1e-3)
    likeliest = np.array([list(top.values()) for top in choice.logprobs.top_logprobs])
    assert likeliest == pytest.approx(best[:, :2], abs=1e-3)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert "\\x" in token or choice.text[offset:].lstrip("\ufffd").startswith(token)

    prompt = words.encode("<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n", CONTEXT)
    best = np.sort(expected(prompt, reference.greedy(prompt, LENGTH)))[:, ::-1]
    terms = GREEDY | {"messages": HELLO, "logprobs": True, "top_logprobs": 3}
    [choice] = client.chat.completions.create(**terms).choices
    tokens = choice.logprobs.content
    likeliest = np.array([[each.logprob for each in token.top_logprobs] for token in tokens])
    assert likeliest == pytest.approx(best[:, :3], abs=1e-3)
    spelled = b"".join(bytes(token.bytes) for token in tokens)
    assert spelled.decode(errors="replace") == choice.message.content
    parts = [c.choices[0].logprobs for c in client.chat.completions.create(**terms, stream=True)]
    assert [t.bytes for p in parts if p for t in p.content] == [t.bytes for t in tokens]


def test_a_seed_repeats_a_sample_and_a_small_top_p_is_greedy(client, words, greedy):
    def sample(**terms):
        terms |= {"prompt": PROMPT, "temperature": 1.5}
        return client.completions.create(**GREEDY | terms).choices[0].text

    assert sample(seed=-7) == sample(seed=-7) != sample(seed=7)
    assert sample(top_p=0) == sample(top_p=1e-6) == words.decode(greedy[1])


def test_values_that_ask_for_nothing_pass(client):
    neutral = {"n": 1, "frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}}
    neutral |= {"stop": [], "seed": None, "top_p": None, "user": "someone", "stream": False}
    chat = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "audio": None}
    assert client.chat.completions.create(messages=HELLO, **GREEDY, **neutral, **chat).choices
    text = {"best_of": 1, "echo": False, "suffix": None, "logprobs": None}
    assert client.completions.create(prompt=PROMPT, **GREEDY, **neutral, **text).choices


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "'n'"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temprature": 1}, "temprature"),
        ({"stream_options": {"every_usage": True}}, "stream_options.every_usage"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": CONTEXT}, f"context is {CONTEXT}"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stop": ["x" * 300]}, "stop"),
        ({"first_token_ms": -1}, "first_token_ms"),
        ({"mode": "latency"}, "throughput lane"),
        ({"precision": "int8"}, "no int8 variant"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        ({"messages": [{"role": "user", "content": "x" * 300_000}]}, f"context is {CONTEXT}"),
        ({"messages": HELLO * 5000}, "5000 `messages`"),
        ({"prompt": ["a", "b"]}, "one text"),
        ({"prompt": []}, "empty"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [5, 10**6]}, "token ids"),
        ({"prompt": [5] * 9000}, f"9000 tokens, but the model's context is {CONTEXT}"),
        ({"prompt": "a", "echo": True}, "echo"),
    ],
)
def test_what_cannot_be_done_is_a_plain_400_that_names_it(server, client, fields, named):
    path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
    body = {"model": MODEL, "stream": True} | ({} if "prompt" in fields else {"messages": HELLO})
    response = server.post(path, content=json.dumps(body | fields))
    assert response.status_code == 400, response.text
    assert named in response.json()["error"]["message"]


def test_the_wrong_kind_of_model_is_told_where_to_go(server, client, double):
    with pytest.raises(openai.BadRequestError, match=r"does not generate text.*/predict"):
        client.chat.completions.create(model=double, messages=HELLO)
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="nobody", prompt="a", stream=True)
    with pytest.raises(openai.BadRequestError, match="/v1/chat/completions"):
        client.embeddings.create(model=MODEL, input="a")
    plain = upload_talker(server, "oa-plain", chat_template=None)
    with pytest.raises(openai.BadRequestError, match="/v1/completions"):
        client.chat.completions.create(model=plain, messages=HELLO)


def test_texts_sent_to_predict_get_the_graphs_own_outputs(server, client, words, reference):
    texts = [PROMPT, "the dog"]
    outputs = server.answer(MODEL, json.dumps({"text": texts}).encode())["outputs"]
    for text, logits in zip(texts, outputs["logits"], strict=True):
        expected = reference.logits(words.encode(text, CONTEXT))
        np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_tritons_statistics_count_generations(server, client):
    name = upload_talker(server, "oa-counted")
    terms = GREEDY | {"model": name, "prompt": PROMPT}
    whole = client.completions.create(**terms)
    *_, last = client.completions.create(**terms, stream=True)
    [counted] = server.get(f"/v2/models/{name}/stats").json()["model_stats"]
    assert (counted["inference_count"], counted["execution_count"]) == (2, 2)
    total_ns = 1e6 * (whole.served["total_ms"] + last.served["total_ms"])
    success = counted["inference_stats"]["success"]
    assert success == {"count": 2, "ns": pytest.approx(total_ns, abs=10_000)}
    assert counted["last_inference"] // 1000 >= whole.created


def test_promises_are_refused_at_once_or_shown_beside_what_happened_and_counted(server, client):
    name = upload_talker(server, "oa-paced", first_token_ms=60_000, per_token_ms=30_000)
    terms = GREEDY | {"model": name, "prompt": PROMPT}
    served = client.completions.create(**terms).served
    assert (served["first_token_ms"], served["per_token_ms"]) == (60_000, 30_000)
    assert served["first_token_met"] and served["per_token_met"] and served["fallback"]
    assert 0 < served["longest_gap_ms"] < served["total_ms"] - served["time_to_first_token_ms"]
    for promise in ("first_token_ms", "per_token_ms", "deadline_ms"):
        with pytest.raises(openai.UnprocessableEntityError) as refusal:
            client.completions.create(**terms, stream=True, extra_body={promise: 0.001})
        assert refusal.value.code == "deadline_too_tight"

    tight = {"per_token_ms": 0.001, "first_token_ms": 0, "on_miss": "run"}
    late = client.completions.create(**terms, extra_body=tight).served
    assert (late["per_token_met"], late["miss_cause"]) == (False, "long_gap")
    assert f"to {name} version 1: late: long_gap" in server.log

    for metric, labels, count in (
        ("generation_promises_total", {"promise": "first_token"}, 1),
        ("generation_promises_total", {"promise": "per_token", "outcome": "kept"}, 1),
        ("generation_promises_total", {"promise": "per_token", "outcome": "missed"}, 1),
        ("generation_tokens_total", {"kind": "prompt"}, 2 * served["prompt_tokens"]),
        ("generation_tokens_total", {"kind": "completion"}, 2 * LENGTH),
        ("generation_endings_total", {"ended_by": "max_tokens"}, 2),
        ("first_token_seconds_count", {}, 2),
        ("token_gap_seconds_count", {}, 2 * (LENGTH - 1)),
        ("answers_total", {"outcome": "late"}, 1),
        ("errors_total", {"code": "deadline_too_tight"}, 3),
    ):
        assert server.metric(f"duolane_{metric}", model=name, **labels) == count, metric
    server.delete(f"/models/{name}").raise_for_status()
    assert f'model="{name}"' not in server.get("/metrics").text


def test_the_deadline_ends_the_answer_with_the_text_so_far(server, client):
    terms = {"deadline_ms": 500, "on_miss": "run", "ignore_eos": True}
    stream = client.completions.create(
        model=MODEL, prompt=PROMPT, max_tokens=CONTEXT - 16, stream=True, extra_body=terms
    )
    with steps_held(server):
        last = list(stream)[-1]
    assert (last.choices[0].finish_reason, last.served["ended_by"]) == ("length", "deadline")
    assert (last.served["deadline_ms"], last.served["deadline_met"]) == (500, False)


def test_answers_and_chunks_are_as_the_schema_says(server, client):
    api, more = ApiDocument(server), {"stream_options": {"include_usage": True}, "stream": True}
    for id, fields in (
        ("create_chat_completion", {"messages": HELLO, "logprobs": True, "top_logprobs": 1}),
        ("create_chat_completion", {"messages": HELLO}),
        ("create_completion", {"prompt": PROMPT, "logprobs": 1}),
    ):
        operation = api.operations[id]
        api.check(id, server.post(operation["path"], json=GREEDY | fields))
        api.check(id, response := server.post(operation["path"], json=GREEDY | fields | more))
        *chunks, done = events_in(response.content)
        assert done == "[DONE]"
        for chunk in chunks:
            listed = operation["responses"]["200"]["content"]["text/event-stream"]
            api.validate(chunk, listed["schema"])


@pytest.mark.slow
def test_an_older_version_and_a_variant_answer_when_they_are_named(server, client, words, greedy):
    name = upload_talker(server, "oa-versions")
    upload_talker(server, name, max_tokens=3)
    server.post(f"/models/{name}/quantize").raise_for_status()

    def answer(model, **sla):
        return client.completions.create(model=model, prompt=PROMPT, temperature=0, extra_body=sla)

    assert (answer(name).version, answer(name).usage.completion_tokens) == (2, 3)
    older = answer(f"{name}:1", max_tokens=LENGTH)
    assert (older.version, older.choices[0].text) == (1, words.decode(greedy[1]))
    assert answer(name, precision="int8").served["precision"] == "int8"
    assert answer(name, precision="auto", per_token_ms=60_000).served["precision"] == "fp32"
