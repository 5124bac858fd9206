import numpy as np
import pytest

from duolane.models.quantize.fidelity import FidelityTally, holds_scores
from duolane.models.quantize.report import Floor, Report, Speed


def fidelity(*pairs, scores=None):
    tally = FidelityTally(scores)
    for want, got in pairs:
        tally.add({"y": np.array(want)}, {"y": np.array(got)})
    return tally.fidelity()


def test_agreement_and_error_are_over_all_samples():
    found = fidelity(([[3.0, 4]], [[3.0, 4]]), ([[3.0, 4]], [[4.0, 3]]), scores="y")
    assert (found.top1_agreement, found.output_error) == (0.5, 0.2)


@pytest.mark.parametrize(
    ("want", "got", "error"),
    [
        ([1.0, -np.inf], [1.0, -np.inf], 0),
        ([1.0, 2], [1.0], 1),
        ([0.0], [0.0], 0),
        ([0.0], [0.1], 1),
        ([1, 2, 3, 4], [1, 2, 3, 9], 0.5),
    ],
)
def test_odd_outputs_have_a_finite_error(want, got, error):
    assert fidelity((want, got)).output_error == error


@pytest.mark.parametrize(
    ("want", "got", "cosine"),
    [([3, 4], [8, 6], 0.96), ([0, 0], [0, 0], 1), ([1, 0], [0, 0], 0), ([1, 0], [np.nan, 0], 0)],
)
def test_the_cosine_is_a_finite_mean_over_the_texts(want, got, cosine):
    tally = FidelityTally(None)
    tally.add({"y": np.ones(2)}, {"y": np.ones(2)})
    tally.add_embeddings(np.ones(2), np.ones(2))
    tally.add_embeddings(np.array(want), np.array(got))
    assert tally.fidelity().cosine == pytest.approx((1 + cosine) / 2)


def test_a_new_nan_misses_any_floor():
    found = fidelity(([[2.0, 1]], [[np.nan, 1]]), scores="y")
    assert found.top1_agreement == 1
    assert "NaN" in Floor(min_agreement=0).shortfall(found)


def test_one_number_for_each_row_is_no_list_of_scores():
    assert holds_scores(np.ones(4), {"x": np.ones((1, 3))})
    assert not holds_scores(np.ones(4), {"x": np.ones((4, 3))})


def report(agreement, **speedups):
    return Report(
        precision="int8",
        samples=8,
        held_out=4,
        min_agreement=0.9,
        top1_agreement=agreement,
        output_error=0.1,
        layers=1,
        float_layers=[],
        size_bytes=1,
        original_size_bytes=4,
        speed={lane: Speed.of([(10**6, round(10**6 / x))]) for lane, x in speedups.items()},
    )


def test_auto_takes_only_a_variant_that_is_accurate_and_faster_in_some_lane():
    good, mixed = report(0.9, latency=2, throughput=1.5), report(1, latency=2, throughput=0.5)
    assert (good.suits_auto, good.warnings) == (True, [])
    assert mixed.suits_auto
    assert mixed.warnings == ["It is slower than the original (throughput): 2 ms against 1 ms."]
    causes = {
        "floor": report(0.75, latency=2),
        "slower": report(1, latency=0.9),
        "speed": report(1),
    }
    for cause, poor in causes.items():
        assert not poor.suits_auto
        assert cause in poor.warnings[0] and "auto does not use it" in poor.warnings[1]
