"""OpenAI's and Cohere's own clients, given only a base URL."""

import json

import cohere
import httpx
import numpy as np
import openai
import pytest

from tests.live import NO_OPENCL
from tests.onnx_models import attention, model, reference
from tests.texts import tokenizer

TEXTS = ["the cat", "the dog sat the cat sat the żółw", "żółw"]
IDS = [[2, 4, 5, 3], [2, 4, 6, 7, 4, 5, 7, 3], [2, 8, 3]]  # at most 8
DOCUMENTS = ["dog", "cat cat cat", "the dog sat", "cat"]
COHERE_ERRORS = {400: cohere.BadRequestError, 404: cohere.NotFoundError}

# Its logit is the number of cats in the second text, less the number of dogs.
CAT_COUNTER = model(
    """(int64[N, L] input_ids, int64[N, L] token_type_ids) => (float[N, 1] logits) {
        worth = Gather(table, input_ids)
        is_second = Cast<to = 1>(token_type_ids)
        counted = Mul(worth, is_second)
        logits = ReduceSum(counted, axis)
    }""",
    table=np.float32([0, 0, 0, 0, 0, 1, -1, 0, 0]),
    axis=[1],
)


@pytest.fixture(scope="module", autouse=True)
def models(server):
    text = {"max_tokens": 8, "pooling": "mean", "normalize": True, "prompts": {"query": "the "}}
    for name, graph, config in (
        ("oa-embedder", attention(), {"text": text}),
        ("oa-ranker", CAT_COUNTER, {"labels": ["LABEL_0"], "softmax": False}),
        ("oa-bare-ranker", CAT_COUNTER, {}),
    ):
        files = {"model": graph.SerializeToString(), "tokenizer": tokenizer()}
        files["config"] = json.dumps(NO_OPENCL | config).encode()
        server.post(f"/models/{name}", files=files).raise_for_status()
    server.put("/models/oa-embedder/aliases/stable", json={"version": 1}).raise_for_status()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(params=[cohere.Client, cohere.ClientV2])
def co(request, server):
    with httpx.Client(trust_env=False) as connections:
        yield request.param(api_key="none", base_url=server.url, httpx_client=connections)


def embedding(ids, width=8):
    inputs = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    mean = reference(attention(), inputs)["hidden"][0].mean(axis=0)[:width]
    return mean / np.linalg.norm(mean)


def vectors(answer):
    assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
    return [entry.embedding for entry in answer.data]


@pytest.mark.parametrize("keys", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
@pytest.mark.parametrize("input", [TEXTS, IDS], ids=["texts", "ids"])
def test_texts_or_their_ids_are_embedded(client, input, keys):
    answer = client.embeddings.create(model="oa-embedder", input=input, **keys)
    np.testing.assert_allclose(vectors(answer), list(map(embedding, IDS)), atol=1e-5)
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, IDS))
    assert answer.model == "oa-embedder"
    one = client.embeddings.create(model="oa-embedder", input=input[0], **keys)
    np.testing.assert_allclose(vectors(one), [embedding(IDS[0])], atol=1e-5)


def test_a_text_that_was_cut_says_so(client):
    answer = client.embeddings.create(model="oa-embedder", input=TEXTS)
    assert [entry.model_extra.get("truncated") for entry in answer.data] == [None, True, None]


def test_fewer_dimensions_still_have_length_one(client):
    answer = client.embeddings.create(model="oa-embedder", input=TEXTS[0], dimensions=3)
    np.testing.assert_allclose(vectors(answer), [embedding(IDS[0], 3)], atol=1e-5)


def test_a_prompt_is_chosen_by_its_name(client, server):
    extra = {"prompt_name": "query"}
    answer = client.embeddings.create(model="oa-embedder", input="cat", extra_body=extra)
    np.testing.assert_allclose(vectors(answer), [embedding(IDS[0])], atol=1e-5)
    [native] = server.answer("oa-embedder", b'{"text": "cat"}', **extra)["results"]
    np.testing.assert_allclose(native["embedding"], embedding(IDS[0]), atol=1e-5)


@pytest.mark.parametrize("name", ["oa-embedder:1", "oa-embedder:stable"])
def test_the_body_names_a_version_and_carries_the_deadline(client, server, name):
    before = server.metric("duolane_answers_total", model="oa-embedder")
    extra = {"deadline_ms": 60_000, "mode": "latency"}
    served = client.embeddings.create(model=name, input="cat", extra_body=extra).served
    assert (served["mode"], served["deadline_ms"]) == ("latency", 60_000)
    assert server.metric("duolane_answers_total", model="oa-embedder") == before + 1
    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        client.embeddings.create(model=name, input="cat", extra_body={"deadline_ms": 0.001})
    assert refusal.value.code == "deadline_too_tight"


def test_a_body_too_large_to_parse_on_the_event_loop_gives_the_same(client):
    texts = [TEXTS[0] + " " * 1000] * 1024
    answer = client.embeddings.create(model="oa-embedder", input=texts)
    np.testing.assert_allclose(vectors(answer), [embedding(IDS[0])] * 1024, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "error", "cause"),
    [
        ({"model": "nobody"}, openai.NotFoundError, "no model 'nobody'"),
        ({"model": "owner/name"}, openai.NotFoundError, "no model 'owner/name'"),
        ({"model": "oa-embedder:7"}, openai.NotFoundError, "no version '7'"),
        ({"model": "oa-ranker"}, openai.BadRequestError, "task is classification"),
        ({"input": []}, openai.BadRequestError, "empty list"),
        ({"input": ["cat"] * 1025}, openai.BadRequestError, "1025 entries"),
        ({"input": ["cat", 5]}, openai.BadRequestError, "mixes"),
        ({"input": [None]}, openai.BadRequestError, "input[0]"),
        ({"input": [[2, 9]]}, openai.BadRequestError, "id 9"),
        ({"input": [[2], [-1]]}, openai.BadRequestError, "list 2 of 2: The id -1"),
        ({"input": [[]]}, openai.BadRequestError, "0 ids"),
        ({"input": [4] * 9}, openai.BadRequestError, "1 to 8"),
        ({"dimensions": 9}, openai.BadRequestError, "have 8"),
        ({"dimensions": 0}, openai.BadRequestError, "dimensions"),
        ({"encoding_format": "int8"}, openai.BadRequestError, "encoding_format"),
        ({"extra_body": {"prompt_name": "passage"}}, openai.BadRequestError, "['query']"),
        ({"extra_body": {"deadline": 5}}, openai.BadRequestError, "deadline_ms"),
        ({"extra_body": {"deadline_ms": -5}}, openai.BadRequestError, "deadline_ms"),
    ],
)
def test_bad_input_raises_the_clients_own_error_with_the_cause(client, keys, error, cause):
    with pytest.raises(error) as raised:
        client.embeddings.create(**{"model": "oa-embedder", "input": "cat"} | keys)
    assert cause in raised.value.body["message"]
    assert raised.value.code == ("not_found" if error is openai.NotFoundError else "bad_input")


def test_models_are_listed_and_one_answer_serves_tf_serving_too(client, server):
    assert {"oa-embedder", "oa-ranker"} <= {card.id for card in client.models.list()}
    card = client.models.retrieve("oa-embedder")
    assert (card.id, card.object) == ("oa-embedder", "model") and card.created > 1e9
    assert card.model_version_status[0]["state"] == "AVAILABLE"
    assert client.models.retrieve("oa-embedder:stable").id == "oa-embedder:stable"
    with pytest.raises(openai.NotFoundError) as raised:
        client.models.retrieve("nobody")
    assert raised.value.code == "not_found"
    assert "nobody" in server.get("/v1/models/nobody").json()["error"]


@pytest.mark.parametrize("name", ["oa-ranker", "oa-bare-ranker"])
def test_documents_are_ranked_best_first_from_0_to_1(co, name):
    results = co.rerank(model=name, query="cat cat dog", documents=DOCUMENTS).results
    assert [result.index for result in results] == [1, 3, 0, 2]
    expected = 1 / (1 + np.exp([-3, -1, 1, 1]))
    np.testing.assert_allclose([result.relevance_score for result in results], expected)
    best = co.rerank(model=name, query="cat", documents=DOCUMENTS, top_n=1).results
    assert [result.index for result in best] == [1]


def test_documents_may_be_objects_be_returned_and_be_cut(server):
    def ranked(documents, **keys):
        body = {"model": "oa-ranker", "query": "the", "documents": documents} | keys
        return server.post("/v1/rerank", json=body).raise_for_status().json()["results"]

    [best, _] = ranked([{"text": "dog"}, "cat"], return_documents=True)
    assert (best["index"], best["document"]) == (1, {"text": "cat"})
    titled = [{"title": "dog dog", "text": "cat"}, {"title": "the", "text": "sat"}]
    assert ranked(titled)[0]["index"] == 0
    assert ranked(titled, rank_fields=["title", "text"])[0]["index"] == 1
    broken = {"model": "oa-ranker", "query": "a", "documents": ["\ud800"], "return_documents": True}
    assert "A document" in server.post("/v1/rerank", content=json.dumps(broken)).json()["message"]
    cut = ranked(["dog cat cat cat", "cat"], max_tokens_per_doc=1)
    assert [(each["index"], each.get("truncated")) for each in cut] == [(1, None), (0, True)]


@pytest.mark.parametrize(
    ("keys", "status", "cause"),
    [
        ({"model": "nobody"}, 404, "no model 'nobody'"),
        ({"model": "oa-embedder"}, 400, "task is embedding"),
        ({"documents": []}, 400, "empty list"),
        ({"documents": ["cat"] * 1025}, 400, "1024 at most"),
        ({"top_n": 0}, 400, "top_n"),
        ({"query": "cat " * 4000, "documents": ["cat"] * 1000}, 400, "once for each document"),
    ],
)
def test_bad_input_to_a_rerank_raises_the_clients_own_error(co, keys, status, cause):
    with pytest.raises(COHERE_ERRORS[status]) as raised:
        co.rerank(**{"model": "oa-ranker", "query": "cat", "documents": DOCUMENTS} | keys)
    assert cause in raised.value.body["message"] and raised.value.body["code"]


def test_a_pair_gets_its_token_types_and_the_models_own_score(server):
    body = json.dumps({"pairs": [["cat cat", "cat"], ["dog", "cat cat"]]}).encode()
    results = server.answer("oa-ranker", body)["results"]
    assert [result["classes"][0]["score"] for result in results] == [1, 2]


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"model": "\\ud800", "\\ud800": 1}'])
def test_a_body_that_is_no_request_gets_an_error_in_the_same_form(server, body):
    answer = server.post("/v1/embeddings", content=body)
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "bad_input")
    assert server.get("/v2/rerank").json()["error"]["code"] == "method_not_allowed"
