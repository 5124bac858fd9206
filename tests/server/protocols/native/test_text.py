import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.live import NO_OPENCL, assert_error, running
from tests.onnx_models import attention, model, normal, reference, scale
from tests.pictures import EXAMPLES
from tests.texts import PEER, WORDS, tokenizer

TEXTS = ["The cat", "the dog sat the cat sat the żółw", "", "żółw zebra sat the"]
IDS = [[2, 4, 5, 3], [2, 4, 6, 7, 4, 3], [2, 3], [2, 8, 1, 7, 4, 3]]  # at most 6

EMBED = """
import json, sys
from duolane.models.importers.checkpoint.extra import import_torchvision
import_torchvision()
from sentence_transformers import SentenceTransformer
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
print(json.dumps(model.encode(json.load(sys.stdin)).tolist()))
"""


def upload(server, name, onnx_model, config, file=None):
    files = {
        "model": onnx_model if isinstance(onnx_model, bytes) else onnx_model.SerializeToString(),
        "config": json.dumps(NO_OPENCL | config).encode(),
        "tokenizer": file or tokenizer(),
    }
    return server.post(f"/models/{name}", files=files)


def embed(server, name, text, **params):
    return server.answer(name, json.dumps({"text": text}).encode(), **params)


def hidden(ids):
    inputs = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    return reference(attention(), inputs)["hidden"][0]


@pytest.fixture(scope="module")
def encoder(server):
    text = {"max_tokens": 6, "pooling": "mean", "normalize": True}
    upload(server, "encoder", attention(), {"text": text}).raise_for_status()
    return "encoder"


def test_texts_of_different_lengths_share_a_run_and_each_gets_its_own_embedding(server, encoder):
    answer = embed(server, encoder, TEXTS)
    assert answer["served"]["batch_size"] == len(TEXTS)
    for result, ids in zip(answer["results"], IDS, strict=True):
        mean = hidden(ids).mean(axis=0)
        np.testing.assert_allclose(result["embedding"], mean / np.linalg.norm(mean), atol=1e-5)
    assert [result.get("truncated") for result in answer["results"]] == [None, True, None, None]


def test_raw_outputs_have_no_padding_and_report_truncation(server, encoder):
    answer = embed(server, encoder, TEXTS, outputs="hidden")
    for rows, ids in zip(answer["outputs"]["hidden"], IDS, strict=True):
        np.testing.assert_allclose(rows, hidden(ids), atol=1e-5)
    assert answer["truncated"] == [False, True, False, False]


def test_a_text_gives_the_same_from_powershell_and_from_a_form(server, encoder):
    expected = embed(server, encoder, "żółw")["results"]
    assert server.answer(encoder, '{"text": ["żółw"]}\r\n'.encode("utf-16"))["results"] == expected
    form = server.post(f"/models/{encoder}/predict", files={"text": (None, "żółw")})
    assert form.json()["results"] == expected


@pytest.mark.parametrize(
    ("body", "mentions"),
    [
        (b'{"text": ["cat", 5]}', ['"text"[1]', "string"]),
        (b'{"text": []}', ["empty"]),
        (b'{"text": ["cat", "\\ud800"]}', ["Text 2 of 2", "Unicode"]),
        (b'{"text": "cat", "top_k": 1}', ["'top_k'", "query"]),
        ('{"text": "café"}'.encode("cp1252"), ["Save it as UTF-8"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_text_is_named(server, encoder, body, mentions):
    assert_error(server.predict(encoder, body), 400, "bad_input", *mentions)


def test_a_classifier_of_fixed_shape_is_padded_and_may_refuse_to_truncate(server):
    bag = model(
        """(int32[1, 6] ids) => (float[1, 2] logits) {
            each = Gather(table, ids)
            logits = ReduceSum<keepdims = 0>(each, axis)
        }""",
        table=(table := normal(len(WORDS), 2)),
        axis=[1],
    )
    config = {"labels": ["no", "yes"], "softmax": False, "text": {"truncate": False}}
    upload(server, "bag", bag, config).raise_for_status()
    results = embed(server, "bag", [TEXTS[0], TEXTS[3]])["results"]
    for result, ids in zip(results, ([*IDS[0], 0, 0], IDS[3]), strict=True):
        scores = {entry["label"]: entry["score"] for entry in result["classes"]}
        np.testing.assert_allclose([scores["no"], scores["yes"]], table[ids].sum(axis=0), atol=1e-5)
    too_long = server.predict("bag", json.dumps({"text": TEXTS[1]}).encode())
    assert_error(too_long, 400, "bad_input", "over 6 tokens")


def test_a_tokenizer_that_does_not_suit_fails_the_upload(server):
    text = {"text": {"pooling": "cls"}}
    broken = upload(server, "unfit", attention(), {}, b'{"model": 1}')
    assert_error(broken, 400, "bad_model", "tokenizer.json")
    wordy = upload(server, "unfit", attention(), text, tokenizer([*WORDS, *map(str, range(200))]))
    assert_error(wordy, 400, "bad_config", "ids up to 208")
    assert_error(upload(server, "unfit", scale(2), text), 400, "bad_config", "token ids")
    assert_error(server.send_model("unfit", attention(), text), 400, "bad_config", "tokenizer")


@pytest.mark.skipif(not PEER.exists(), reason="run `make test-hub`")
def test_minilm_matches_sentence_transformers(tmp_path):
    texts = [
        "A cat sits on the mat.",
        "",
        "  Spaces,\ttabs and\r\nline breaks  ",
        "Żółć, naïve café, 東京の天気, Привет, 🙂 and [SEP] too",
        "The quick brown fox jumps over the lazy dog, and then it rests. " * 12,
        "Every sentence here counts towards a limit that it will pass. " * 60,
    ]
    # The peer inherits the variable that turns the hub's telemetry off.
    printed = subprocess.check_output([PEER, "-c", EMBED], input=json.dumps(texts).encode())
    files = [
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)).read_bytes()
        for name in ("onnx/model.onnx", "tokenizer.json")
    ]
    config = json.loads((EXAMPLES / "minilm.json").read_text())
    with running(tmp_path / "data") as server:
        upload(server, "minilm", files[0], config, files[1]).raise_for_status()
        together = embed(server, "minilm", texts)["results"]
        alone = [embed(server, "minilm", text, mode="latency")["results"][0] for text in texts]
    for results in (together, alone):
        error = np.abs(np.array([r["embedding"] for r in results]) - json.loads(printed)).max()
        print(f"The largest difference is {error:.1e}.")
        assert error < 1e-4
        assert [r.get("truncated", False) for r in results] == [False] * 5 + [True]
