"""8-bit weights for a language model, on a file and on a server."""

import numpy as np
import pytest

from duolane.models.config import ModelConfig
from duolane.models.errors import BadInput, BadModel
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.quantize import next_token
from duolane.models.quantize.report import Floor, Order
from duolane.server.cli.quantize import quantize
from duolane.server.cli.quantize_file import quantize_file
from tests.live import assert_error
from tests.models.decoders import FAMILIES, Reference, decoder_form, imported_decoder

TEXTS = ["the cat sat on the mat, " * 20, "żółw 你好 " * 9, "a"]


def quantized(folder, model, tokenizer, config, texts=TEXTS, **floor):
    (folder / "texts.txt").write_text("\n".join(texts))
    order = Order("int8", Floor(**floor), folder, [("texts.txt", folder / "texts.txt")])
    return quantize_file(model, config, tokenizer, order, folder / "int8.onnx", lambda _: None)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_report_is_what_both_graphs_give_on_the_texts(tmp_path, family):
    model, tokenizer, config = imported_decoder(tmp_path, family, "bfloat16")
    report = quantized(tmp_path, model, tokenizer, config)

    texts = [Tokenizer(tokenizer).encode(text.strip(), 256) for text in TEXTS[:2]]
    assert len(texts[0]) > 130  # so that it is run in two pieces
    following = np.concatenate([ids[1:] for ids in texts])
    before, after = (
        np.concatenate([Reference(file).logits(ids[:-1]) for ids in texts])
        for file in (model, tmp_path / "int8.onnx")
    )
    for logits, perplexity in ((before, report.original_perplexity), (after, report.perplexity)):
        shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        expected = np.exp(-np.log(shares[np.arange(len(following)), following]).mean())
        assert perplexity == pytest.approx(expected, rel=1e-4)
    assert report.perplexity != report.original_perplexity
    agreement = (before.argmax(1) == after.argmax(1)).mean()
    assert report.top1_agreement == pytest.approx(agreement, abs=1e-4)
    assert (report.tokens, report.samples, report.built_in_text) == (len(following), 2, False)
    assert (report.min_agreement, report.meets_floor) == (0.9, True)
    assert report.layers == (9 if family == "gpt2" else 15)


def test_only_the_first_tokens_of_many_are_judged(tmp_path, monkeypatch):
    monkeypatch.setattr(next_token, "MOST_TOKENS", 300)
    report = quantized(tmp_path, *imported_decoder(tmp_path), TEXTS[:1] * 2000, max_error=0)
    assert report.tokens == 300 and not report.meets_floor


def test_what_cannot_be_judged_or_quantized_is_refused(tmp_path):
    model, *rest = imported_decoder(tmp_path)
    with pytest.raises(BadInput, match="tokens to predict, and judging takes 64"):
        quantized(tmp_path, model, *rest, ["the cat"])
    with pytest.raises(BadInput, match="min_cosine is for embedders"):
        quantized(tmp_path, model, *rest, min_cosine=0.9)
    quantized(tmp_path, model, *rest)
    with pytest.raises(BadModel, match="integers already"):
        quantized(tmp_path, (tmp_path / "int8.onnx").rename(tmp_path / "again.onnx"), *rest)


def test_the_command_needs_only_an_exports_file_and_names_its_own_text(tmp_path, capsys):
    model, tokenizer, _ = imported_decoder(tmp_path)
    quantize(str(model.rename(tokenizer.with_name("model.onnx"))), output=tmp_path / "int8.onnx")
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("built-in", "Perplexity", "Next-token agreement"))
    with pytest.raises(BadInput, match="none came"):  # without its folder, it is any model
        quantize_file(
            tokenizer.with_name("model.onnx").rename(model),
            ModelConfig(),
            None,
            Order("int8", Floor(), tmp_path, []),
            tmp_path / "other.onnx",
            lambda _: None,
        )


@pytest.mark.slow
def test_a_server_makes_the_variant_without_samples_and_generates_with_it(server, tmp_path):
    form = decoder_form(tmp_path, dtype="bfloat16")
    assert server.post("/models/to-round", files=form).status_code == 201
    empty = server.post("/models/to-round/quantize", files={"samples": ("mine.txt", b"")})
    assert_error(empty, 400, "bad_input", "mine.txt", "empty")
    response = server.post("/models/to-round/quantize")
    assert response.status_code == 200, response.text
    report, generation = response.json()["report"], response.json()["generation"]
    assert report["built_in_text"] and report["meets_floor"] and generation["weights"] == "int8"
    assert report["speed"]["throughput"]["ms"] > 0

    (file := tmp_path / "int8.onnx").write_bytes(
        server.get("/models/to-round/file?precision=int8").content
    )
    asked = {"model": "to-round", "prompt": [5, 6, 7], "temperature": 0, "max_tokens": 1}
    answer = server.post("/v1/completions", json=asked | {"logprobs": 0, "precision": "int8"})
    assert answer.status_code == 200, answer.text
    assert answer.json()["served"]["precision"] == "int8"
    logits = Reference(file).logits([5, 6, 7])[-1]
    [logprob] = answer.json()["choices"][0]["logprobs"]["token_logprobs"]
    assert logprob == pytest.approx(logits.max() - np.log(np.exp(logits).sum()), abs=2e-3)
