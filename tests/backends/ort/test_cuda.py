"""What can be checked of the CUDA path without a GPU."""

import numpy as np
import onnxruntime
import pytest

from duolane.backends.ort import devices
from duolane.backends.ort.cuda import KEPT_SHAPES, PROVIDER, BoundRunner, open_cuda_session
from duolane.backends.ort.session import open_session
from duolane.models.errors import BadModel
from tests.onnx_models import normal, scale

without_cuda = pytest.mark.skipif(
    PROVIDER in onnxruntime.get_available_providers(), reason="CUDA is installed"
)


def test_reused_buffers_never_show_an_earlier_runs_values():
    runner = BoundRunner(open_session(scale(2).SerializeToString(), 1), "cpu", 0)
    inputs = [normal(1 + i % (KEPT_SHAPES + 2) // 2 * 2, 3, seed=i) for i in range(60)]
    inputs += [normal(rows, 3) for rows in range(1, 2 * KEPT_SHAPES)]
    outputs = [runner.run({"x": x})["y"] for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        np.testing.assert_array_equal(y, 2 * x)


@without_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_lands_on_the_cpu_is_an_error():
    with pytest.raises(BadModel, match="CUDA"):
        open_cuda_session(scale(2).SerializeToString(), 1, 0)


@without_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_that_is_listed_but_does_not_start_is_reported(monkeypatch):
    listed = [PROVIDER, *onnxruntime.get_available_providers()]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    survey = devices.survey()
    assert [device.kind for device in survey.chosen] == ["cpu"]
    assert "CUDA is listed but failed to start" in survey.notes[0]
