import numpy as np
import pytest

from duolane.backends.sampling import pick, sample
from duolane.backends.steps import NOTHING, TOKEN, Step


def softmax(logits):
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return weights / weights.sum()


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (1, 0.7), (2, 0.2)])
def test_draws_follow_the_nucleus(temperature, top_p):
    random, draws = np.random.default_rng(0), 4000
    logits = np.full(700, -60, np.float32)
    logits[random.choice(700, 20, replace=False)] = random.normal(0, 1, 20)
    expected = softmax(logits / temperature)
    order = np.argsort(-expected)
    expected[order[np.cumsum(expected[order]) - expected[order] >= top_p]] = 0
    expected /= expected.sum()
    tokens = [sample(logits, temperature, top_p, (i + 0.5) / draws) for i in range(draws)]
    shares = np.bincount(tokens, minlength=700) / draws
    assert not shares[expected == 0].any()
    assert np.abs(shares - expected).max() < 0.02


@pytest.mark.parametrize("chance", [0, 0.5, 1 - 2**-53, 1])
def test_extreme_settings_give_the_likeliest_token(chance):
    logits = np.array([-np.inf, 1, 30, 2, -np.inf], np.float32)
    for temperature, top_p in [(0, 1), (1e-40, 1), (1e-29, 1), (100, 0), (100, 1e-9)]:
        assert sample(logits, temperature, top_p, chance) == 2
    assert sample(logits, 100, 1, chance) in (1, 2, 3)


def test_logits_that_are_not_numbers_still_give_a_token():
    assert sample(np.array([1, np.nan, 2], np.float32), 1, 0.5, 0.3) == 1


def test_each_sequence_gets_what_it_wanted():
    logits = np.random.default_rng(1).normal(0, 3, (3, 1000)).astype(np.float32)
    sampling = np.array([[0, 1, 0], [0, 1, 0], [0, 1, 0], [9, 1, 0.5]], float)
    picks = pick(Step(None, None, None, None, np.array([TOKEN, NOTHING, 0, 3]), sampling), logits)
    best, drawn = logits.argmax(1), sample(logits[2], 9, 1, 0.5)
    last = [drawn, *np.argsort(-logits[2])[:3]]
    assert picks.tokens.tolist() == [[best[0], 0, 0, 0], [0] * 4, [best[1], 0, 0, 0], last]
    assert not picks.logprobs[:2].any()
    assert picks.logprobs[2, 0] == pytest.approx(np.log(softmax(logits[1]).max()), abs=1e-5)
    np.testing.assert_allclose(picks.logprobs[3], np.log(softmax(logits[2]))[last], atol=1e-5)
