from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.live import assert_error, eventually, running
from tests.models.decoders import Reference, decoder_form

PROMPT = list(range(100, 150))


def complete(server, name, **fields):
    body = {"model": name, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return server.post("/v1/completions", json=body | fields)


def text_and_cached(server, name):
    answer = complete(server, name).raise_for_status().json()
    return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def small_cache(server, tmp_path_factory):
    form = decoder_form(tmp_path_factory.mktemp("small"), generate={"cache_tokens": 128})
    return form, server.put("/models/small-cache", files=form).raise_for_status().json()


def test_the_description_and_the_metrics_show_the_cache(server, small_cache):
    generation = small_cache[1]["generation"]
    assert (generation["backend"], generation["reason"]) == ("opencl", None)
    assert generation["cache_tokens"] == 128 and generation["ms_by_streams"]["1"] > 0
    complete(server, "small-cache").raise_for_status()
    assert server.metric("duolane_kv_cache_tokens", model="small-cache") == 128
    assert server.metric("duolane_kv_cache_held_tokens", model="small-cache") == 0


def test_what_could_never_fit_in_the_cache_is_a_bad_request(server, small_cache):
    refused = complete(server, "small-cache", max_tokens=100)
    assert refused.status_code == 400 and "cache's 128" in refused.json()["message"]
    unlimited = complete(server, "small-cache", max_tokens=None).json()
    assert unlimited["usage"]["total_tokens"] == 128


def test_a_deadline_that_is_to_be_missed_does_not_end_the_answer(server, small_cache):
    assert complete(server, "small-cache", deadline_ms=0.001).status_code == 422
    late = complete(server, "small-cache", deadline_ms=0.001, on_miss="run").json()
    assert (late["usage"]["completion_tokens"], late["served"]["deadline_met"]) == (8, False)


def test_a_language_model_still_takes_tensors(server, small_cache):
    reference = Reference(small_cache[0]["model"])
    inputs = [
        {"name": name, "shape": x.shape, "data": x.ravel().tolist()}
        | {"datatype": "INT64" if x.dtype == "int64" else "FP32"}
        for name, x in reference.inputs(PROMPT[:3]).items()
    ]
    body = {"inputs": inputs, "outputs": [{"name": "logits"}]}
    [logits] = server.post("/v2/models/small-cache/infer", json=body).json()["outputs"]
    assert logits["data"] == pytest.approx(reference.logits(PROMPT[:3]).ravel(), abs=1e-4)


@pytest.mark.slow
def test_generations_go_on_while_another_model_is_timed_in_their_worker(
    server, small_cache, tmp_path
):
    form, (text, _) = decoder_form(tmp_path, seed=7), text_and_cached(server, "small-cache")
    with ThreadPoolExecutor(1) as thread:
        upload = thread.submit(server.put, "/models/second-decoder", files=form)
        while not upload.done():
            assert text_and_cached(server, "small-cache")[0] == text
    assert upload.result().json()["generation"]["ms_by_streams"]["1"] > 0


@pytest.mark.slow
def test_a_cache_that_left_memory_is_not_trusted_when_the_model_comes_back(tmp_path):
    """Each model's cache is 32 MiB, so the budget holds one of them."""
    sizes = {"width": 128, "generate": {"cache_tokens": 32768}}
    forms = [decoder_form(tmp_path / name, seed=ord(name), **sizes) for name in "ab"]
    flags = "--memory-budget-mib", "50", "--tune-s", "0"
    with running(tmp_path / "data", *flags) as server:
        server.put("/models/a", files=forms[0]).raise_for_status()
        text, _ = text_and_cached(server, "a")
        assert text_and_cached(server, "a") == (text, 48)

        server.worker("generation").kill()
        eventually(lambda: server.metric("duolane_worker_deaths_total") == 1)
        assert text_and_cached(server, "a") == (text, 0)

        server.put("/models/b", files=forms[1]).raise_for_status()
        assert server.metric("duolane_model_evictions_total") == 1
        assert text_and_cached(server, "a") == (text, 0)
        assert 32 << 20 < server.metric("duolane_model_memory_bytes") <= 50 << 20

        endless = {"model": "a", "prompt": [9], "max_tokens": 250, "ignore_eos": True}
        server.worker("generation").suspend()
        with server.stream("POST", "/v1/completions", json=endless | {"stream": True}):
            crowded_out = complete(server, "b")
            server.worker("generation").resume()
        assert crowded_out.status_code == 429 and "no room" in crowded_out.json()["message"]

        huge = decoder_form(tmp_path / "c", generate={"cache_tokens": 1 << 18})
        assert_error(server.put("/models/c", files=huge), 400, "bad_config", "--memory-budget-mib")
    with running(tmp_path / "data", *flags) as server:
        assert text_and_cached(server, "a") == (text, 0)
