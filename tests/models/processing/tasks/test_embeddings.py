import numpy as np
import pytest

from duolane.models.config import TextConfig
from duolane.models.errors import BadConfig
from duolane.models.processing.media import Options, Prepared
from duolane.models.processing.tasks.embeddings import Embedder
from duolane.models.spec import ModelSpec, TensorSpec

OUTPUTS = {"tokens": np.array([[[1, 8], [5, 0], [99, 99]]]), "pooled": np.array([[3, 4]])}
SPEC = ModelSpec(
    (),
    tuple(TensorSpec(name, "FP32", x.shape) for name, x in OUTPUTS.items()),
    1,
    "fp32",
    False,
    False,
)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pooling": "mean"}, [3, 4]),
        ({"pooling": "max"}, [5, 8]),
        ({"pooling": "cls"}, [1, 8]),
        ({"pooling": "last"}, [5, 0]),
        ({"pooling": "weighted_mean"}, [11 / 3, 8 / 3]),
        ({"pooling": "mean_sqrt_len"}, [6 / 2**0.5, 8 / 2**0.5]),
        ({"pooling": "mean", "prompt": "a", "pool_prompt": False}, [5, 0]),
        ({"output": "pooled", "normalize": True}, [0.6, 0.8]),
        ({"output": "pooled", "normalize": True, "dimensions": 1}, [0.6]),
    ],
)
def test_pooling_leaves_the_padding_out(config, expected):
    item = Prepared({}, tokens=2, prompt_tokens=1)
    result = Embedder(TextConfig(**config), SPEC).result(item, OUTPUTS, Options())
    np.testing.assert_allclose(result["embedding"], expected, rtol=1e-6)


@pytest.mark.parametrize("config", [{"normalize": True}, {"output": "pooled", "pooling": "mean"}])
def test_a_pooling_that_does_not_suit_the_output_is_refused(config):
    with pytest.raises(BadConfig, match=r"Set text\.pooling"):
        Embedder(TextConfig(**config), SPEC)
