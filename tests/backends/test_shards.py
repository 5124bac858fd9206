"""Models that are split among ranks, whose parts take turns in this process."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duolane.backends.base import load_now
from duolane.backends.graph.importer import import_model
from duolane.backends.graph.passes import COMMON_PASSES, optimize
from duolane.backends.graph.sharding.decoder import share_heads
from duolane.backends.graph.sharding.encoder import ALL_REDUCE, split_graph
from duolane.backends.graph.sharding.shares import share_out
from duolane.backends.shards.decoder import build_decoder
from duolane.backends.shards.encoder import build_encoder
from duolane.backends.shards.parts import LockstepBackend
from duolane.backends.steps import GeneratorRequest
from duolane.models.errors import BadConfig, BadInput
from tests import encoders
from tests.backends.engine import assert_agree
from tests.backends.generating import CONTEXT, Unfused, decoder_file, in_company, random_sequences
from tests.onnx_models import mlp, reference
from tests.whole_blocks import LIMIT, WORDS, tokens, transformer

slow = pytest.mark.slow


def shapes_of(inputs):
    return {name: tensor.shape for name, tensor in inputs.items()}


def sharded(engine, model, ranks, is_packed, sample):
    folder, engines = Path(tempfile.mkdtemp(dir=engine.scratch)), [engine.backend] * ranks
    build_encoder(engines, model, shapes_of(sample), [*sample] * is_packed, LIMIT, folder)
    return closing(load_now(LockstepBackend(engines), folder))


def parts_of(model, ranks, inputs):
    return [*split_graph(optimize(import_model(model, shapes_of(inputs)), COMMON_PASSES), ranks)]


@given(st.integers(1, 500), st.integers(1, 9), st.sampled_from([1, 16]), st.integers(0, 20))
def test_shares_cover_everything_once_and_differ_by_a_step_at_most(count, ranks, step, turn):
    shares = share_out(count, ranks, step, turn)
    assert [each for share in shares for each in share] == [*range(count)]
    steps = [-(-len(share) // step) for share in shares]
    assert max(steps) - min(steps) <= 1


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_query_heads_stay_with_their_keys(kv_heads, each, data):
    ranks = data.draw(st.integers(1, kv_heads * each))
    shares = share_heads(kv_heads * each, kv_heads, ranks)
    assert [head for share in shares for head in share] == [*range(kv_heads * each)]
    assert len(shares) == ranks and all(shares)
    for share in shares:
        is_whole = share.start % each == share.stop % each == 0
        assert is_whole or share.start // each == share[-1] // each


@pytest.mark.parametrize("projections", ["apart", "split", "sliced", "stacked"])
def test_a_rank_has_its_share_of_the_weights_and_two_all_reduces_in_a_block(projections):
    model = transformer(4, projections, inner=128)
    whole = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    for part in parts_of(model, 2, tokens(9)):
        assert sum(node.op == ALL_REDUCE for node in part.nodes) == 2 + 1  # and the embedding's
        assert sum(each.nbytes for each in part.constants.values()) < 0.53 * whole


@pytest.mark.parametrize(
    ("form", "ranks", "is_packed"),
    [
        ({"projections": "split", "mlp": "gated", "mask": "by head"}, 2, True),
        pytest.param({}, 3, True, marks=slow),
        pytest.param({"projections": "stacked", "heads": 5, "inner": 200}, 2, True, marks=slow),
        pytest.param({"projections": "sliced", "mask": "by head"}, 2, False, marks=slow),
    ],
)
def test_uneven_shards_answer_as_onnx_runtime_does(engine, form, ranks, is_packed):
    model = transformer(**form)
    with sharded(engine, model, ranks, is_packed, tokens(9)) as runner:
        for inputs in [tokens(9), *[tokens(1), tokens(LIMIT, rows=11)] * is_packed]:
            assert_agree(runner.run(inputs), reference(model, inputs))
        with pytest.raises(BadInput, match=f"the index {WORDS} in 'input_ids'"):
            runner.run(tokens(9) | {"input_ids": np.full((1, 9), WORDS)})


@slow
def test_a_bias_for_each_head_is_split_and_a_gpu_s_kernels_can_be_used(engine):
    model, inputs = (
        encoders.encoder(mask="biased", biases=encoders.by_distance()),
        encoders.tokens(33),
    )
    with sharded(engine.posing_as("gpu"), model, 2, True, inputs) as runner:
        assert_agree(runner.run(inputs), reference(model, inputs))


def test_too_few_heads_or_no_attention_is_a_bad_config():
    with pytest.raises(BadConfig, match=r"shards is 4, but .* only 3 heads"):
        parts_of(transformer(), 4, tokens(9))
    with pytest.raises(BadConfig, match="nothing to split: it has no attention"):
        parts_of(mlp(8, 64, 8), 2, {"x": np.zeros((1, 8))})


@pytest.mark.parametrize(
    ("family", "options", "ranks"),
    [
        ("llama", {"width": 144, "heads": 9, "kv_heads": 3}, 2),
        pytest.param("qwen2", {"tied": False}, 3, marks=slow),
        pytest.param("gpt2", {}, 2, marks=slow),
        pytest.param("llama", {"width": 128, "inner": 192, "int8": True}, 2, marks=slow),
    ],
)
def test_a_decoder_s_shards_give_its_logits_with_only_their_own_caches(
    engine, device, family, options, ranks
):
    model, engines = decoder_file(engine.scratch, family, **options), [engine.backend] * ranks
    folder = Path(tempfile.mkdtemp(dir=model.parent))
    request = GeneratorRequest(model, device, CONTEXT, None, 1 << 26)
    _, reports = build_decoder(engines, request, folder, threads=1)
    if options.get("kv_heads") == 3:
        assert reports[0].cache_bytes == 2 * reports[1].cache_bytes
    sequences = random_sequences(1, 30, 77)
    expected = np.stack([Unfused(model).logits(ids)[-1] for ids in sequences])
    with closing(load_now(LockstepBackend(engines), folder)) as generator:
        error = np.abs(in_company(generator, sequences, seed=0) - expected).max()
    assert error < (2e-2 if options.get("int8") else 1e-4) * np.ptp(expected)
