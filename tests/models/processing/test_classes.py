import numpy as np
import pytest

from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig
from duolane.models.onnx_file import describe_model
from duolane.models.processing.classes import Classifier
from duolane.models.processing.media import Options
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
