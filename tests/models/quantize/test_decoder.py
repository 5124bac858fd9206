import numpy as np
import onnx
import pytest

from duolane.models.errors import UnsupportedModel
from duolane.models.quantize.decoder import GROUP, quantize_decoder, quantize_matrix
from tests.backends.graphs import Net
from tests.models.decoders import FAMILIES, Reference, imported_decoder


def test_weights_are_closer_than_with_the_plain_scale():
    matrix = np.random.default_rng(0).standard_normal((2 * GROUP + 9, 300)).astype(np.float32)
    matrix[:, 0] = 0
    values, scales = quantize_matrix(matrix)
    error = (values * scales.repeat(GROUP, axis=0)[: len(matrix)] - matrix)[:GROUP, 1:]
    first = matrix[:GROUP, 1:]
    step = np.abs(first).max(axis=0) / 127
    assert error.std() < 0.98 * (np.rint(first / step) * step - first).std()
    assert not values[:, 0].any()
    assert not (scales.view(np.uint32) & 0xFFFF).any()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_decoder_is_valid_smaller_and_gives_close_logits(tmp_path, family):
    path = imported_decoder(tmp_path, family, tied=False)[0]
    model = quantize_decoder(onnx.load(path))
    onnx.checker.check_model(model, full_check=True)
    assert model.ByteSize() < 0.45 * path.stat().st_size
    ids = list(range(50))
    before, after = Reference(path).logits(ids), Reference(model.SerializeToString()).logits(ids)
    assert 0 < (after - before).std() < 0.1 * before.std()


def test_a_model_without_matrices_is_refused():
    net = Net()
    net.add("Relu", net.input(1, 3))
    with pytest.raises(UnsupportedModel, match="no matrices"):
        quantize_decoder(net.model())
