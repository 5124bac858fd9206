import numpy as np
import pytest

from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig
from duolane.models.onnx_file import describe_model
from duolane.models.processing.media import Options
from duolane.models.processing.tasks.classes import Classifier
from tests.onnx_models import model

SPEC = describe_model(
    model(
        "(float[N, 2] x) => (float[N, 2] raw, float[N, 2] shares) "
        "{ raw = Neg(x) s = Softmax(x) shares = Identity(s) }"
    )
)
OUTPUTS = {"raw": np.log([[1, 3]]), "shares": np.array([[0.9, 0.1]])}


@pytest.mark.parametrize(("output", "label", "score"), [(None, "b", 0.75), ("shares", "a", 0.9)])
def test_labels_name_one_output_which_gets_a_softmax_unless_it_has_one(output, label, score):
    classifier = Classifier(("a", "b"), ModelConfig(labels_output=output), SPEC)
    best = classifier.result(None, OUTPUTS, Options())["classes"][0]
    assert (best["label"], best["score"]) == (label, pytest.approx(score))


def test_an_unknown_output_is_named():
    with pytest.raises(BadConfig, match="'logits'"):
        Classifier(("a", "b"), ModelConfig(labels_output="logits"), SPEC)


def scores(step, values, **keys):
    width = len(values)
    spec = describe_model(
        model(f"(float[N, {width}] x) => (float[N, {width}] y) {{ y = {step}(x) }}")
    )
    classifier = Classifier("abc"[:width], ModelConfig(**keys), spec)
    classes = classifier.result(None, {"y": np.array([values])}, Options())["classes"]
    return {entry["label"]: entry["score"] for entry in classes}


@pytest.mark.parametrize(
    ("step", "values", "keys", "expected"),
    [
        ("Neg", [-2], {}, [0.1192]),
        ("Neg", [-2], {"softmax": True}, [0.1192]),
        ("Neg", [-2], {"softmax": False}, [-2]),
        ("Neg", [-2], {"multi_label": False}, [-2]),
        ("Sigmoid", [0.3], {}, [0.3]),
        ("Sigmoid", [0.9, 0.9], {}, [0.9, 0.9]),
        ("Sigmoid", [0.9, 0.9], {"multi_label": True}, [0.9, 0.9]),
        ("Sigmoid", [0.9, 0.9], {"softmax": True}, [0.5, 0.5]),
        ("Softmax", [0.75, 0.25], {"multi_label": True}, [0.75, 0.25]),
        ("Neg", [np.log(9)] * 2, {"multi_label": True}, [0.9, 0.9]),
        ("Neg", [np.log(9)] * 2, {}, [0.5, 0.5]),
        ("Neg", [1e4, -1e4], {"multi_label": True}, [1, 0]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_scores_get_one_activation_that_suits_the_classes(step, values, keys, expected):
    assert list(scores(step, values, **keys).values()) == pytest.approx(expected, abs=1e-4)


def test_classes_whose_scores_round_to_1_keep_their_order():
    assert list(scores("Neg", [50, 70, 60], multi_label=True)) == ["b", "c", "a"]


def test_softmax_and_multi_label_exclude_each_other():
    with pytest.raises(BadConfig, match="Choose one"):
        scores("Neg", [1, 2], softmax=True, multi_label=True)


@pytest.mark.parametrize(
    ("steps", "is_left_alone"),
    [
        ("y = Gather<axis = 1>(p, one)", True),
        ("q = QuantizeLinear(p, step) y = DequantizeLinear(q, step)", True),
        ("y = Concat<axis = 1>(p, p)", True),
        ("y = Concat<axis = 1>(p, x)", False),
        ("s = Sigmoid(x) m = Mean(p, s) y = Clip(m, low, high)", True),
        ("y = Mean(p, x)", False),
        ("l = LogSoftmax(x) y = Exp(l)", True),
        ("y = Exp(p)", False),
    ],
)
def test_probabilities_stay_so_when_they_are_picked_joined_or_rounded(steps, is_left_alone):
    graph = model(f"(float[N, 2] x) => (float[N, K] y) {{ p = Softmax(x) {steps} }}")
    assert bool(describe_model(graph).probability_outputs) == is_left_alone
