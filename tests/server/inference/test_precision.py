"""Which precision a request gets, on a real server."""

import pytest

from tests.chats import CONTEXT, ENDLESS, openai_client
from tests.live import NO_OPENCL, assert_error
from tests.models.decoders import decoder_form
from tests.onnx_models import mlp, normal, npy, npz
from tests.pipelines import made, step

ROW = npy(normal(1, 2048))
IMPOSSIBLE = {"deadline_ms": 0.001, "on_miss": "run"}


def quantize(server, **floor):
    samples = npz(x=normal(16, 2048))
    response = server.post("/models/either/quantize", content=samples, params=floor)
    assert response.status_code == 200, response.text
    return response.json()


def precision(server, **params):
    return server.answer("either", ROW, **params)["served"]["precision"]


@pytest.fixture(scope="module")
def variant(server):
    """Its time goes into reading weights, so a quarter of the bytes is much faster anywhere."""
    server.upload("either", mlp(2048, 7168, 4), NO_OPENCL | {"batching": False})
    assert precision(server, precision="auto", **IMPOSSIBLE) == "fp32"
    assert_error(server.predict("either", ROW, precision="int8"), 400, "bad_input", "/quantize")
    return quantize(server, max_error=10, min_agreement=0)


def test_auto_takes_the_variant_only_when_the_deadline_needs_it(server, variant):
    assert variant["used_by_auto"]
    assert precision(server, precision="auto") == "fp32"
    assert precision(server, precision="auto", deadline_ms=60_000) == "fp32"
    assert precision(server, precision="auto", **IMPOSSIBLE) == "int8"
    assert precision(server, **IMPOSSIBLE) == "fp32"


def test_a_pipelines_steps_take_their_variants_in_the_same_way(server, variant):
    made(server, "either-twice", [step("a", "either"), step("b", "either")])

    def precisions(**params):
        served = server.answer("either-twice", ROW, **params)["served"]
        return {each["precision"] for each in served["steps"]}

    assert precisions(precision="auto", deadline_ms=60_000) == precisions(**IMPOSSIBLE) == {"fp32"}
    assert precisions(precision="auto", **IMPOSSIBLE) == precisions(precision="int8") == {"int8"}


def test_a_422_under_auto_offers_the_variants_time(server, variant):
    def offer(wanted):
        """An offer includes its own request's decoding, which varies, so take the least of many."""
        tries = (
            server.predict("either", ROW, deadline_ms=0.001, precision=wanted) for _ in range(20)
        )
        return min(each.json()["fastest_ms"] for each in tries)

    full, auto, int8 = offer("fp32"), offer("auto"), offer("int8")
    assert auto < full
    assert abs(auto - int8) < abs(auto - full)


def test_a_variant_under_its_floor_serves_only_when_it_is_named(server, variant):
    assert not quantize(server, max_error=1e-9)["used_by_auto"]
    assert precision(server, precision="auto", **IMPOSSIBLE) == "fp32"
    assert precision(server, precision="int8") == "int8"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # OpenAI's, on completions
def test_a_generation_takes_the_variant_when_the_originals_cache_is_full(server, tmp_path):
    sizes = {"width": 512, "inner": 4096, "context": CONTEXT}  # wide, so that 8 bits are faster
    form = decoder_form(tmp_path, generate={"cache_tokens": CONTEXT}, **sizes)
    server.post("/models/wide", files=form).raise_for_status()
    assert server.post("/models/wide/quantize").json()["used_by_auto"]

    def complete(**fields):
        asked = {"model": "wide", "prompt": "the mat", "max_tokens": 24, "first_token_ms": 60_000}
        return server.post("/v1/completions", json=asked | fields)

    assert complete(precision="auto").json()["served"]["precision"] == "fp32"
    with (
        openai_client(server) as client,
        client.completions.create(model="wide", prompt="", stream=True, extra_body=ENDLESS),
    ):
        assert_error(complete(), 429, "overloaded")
        assert complete(precision="auto").json()["served"]["precision"] == "int8"
