import numpy as np
import onnx
import pytest

from duolane.backends.catalog import SESSIONS, Catalog
from duolane.models.errors import UnsupportedModel
from tests.backends.generating import (
    alone,
    decoder_file,
    genai_file,
    generator_of,
    in_company,
    random_sequences,
    step_of,
)
from tests.backends.graphs import Net
from tests.models.decoders import Reference

SEQUENCES = random_sequences(200, 1, 33)


@pytest.fixture
def opened(tmp_path):
    catalog = Catalog(1, tmp_path)
    device = catalog.survey(SESSIONS).found[-1]
    return lambda model, **settings: generator_of(
        catalog.generator(device), device, model, **settings
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_chunks_in_scattered_blocks_give_the_logits_of_a_whole_sequence(opened, tmp_path, family):
    model = decoder_file(tmp_path, family, "bfloat16")
    expected = np.stack([Reference(model).logits(ids)[-1] for ids in SEQUENCES])
    with opened(model, cache_tokens=1990) as (generator, report):
        np.testing.assert_allclose(in_company(generator, SEQUENCES, 0), expected, atol=1e-4)
        picks = generator.run(step_of(SEQUENCES, {1: (0, 1), 0: (0, 9), 2: (0, 33)})._asdict())
    assert picks["tokens"][:, 0].tolist() == [expected[1].argmax(), 0, expected[2].argmax()]
    assert (report.blocks, report.vocabulary, report.weight_type) == (125, 320, "bf16")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 3e-2)])
def test_a_graph_may_leave_out_positions_and_its_heads_width(opened, tmp_path, dtype, tolerance):
    with opened(genai_file(tmp_path / "model.onnx", dtype)) as (generator, report):
        mixed, whole = in_company(generator, SEQUENCES, 1), alone(generator, SEQUENCES)
    np.testing.assert_allclose(mixed, whole, atol=tolerance)
    assert report.cache_bytes == report.blocks * 16 * (2 * 2 * 16) * np.dtype(dtype).itemsize


def test_a_graph_without_a_cache_is_told_how_to_get_one(opened, tmp_path):
    net = Net()
    net.add("Relu", net.input(1, 3))
    onnx.save(net.model(), model := tmp_path / "model.onnx")
    with pytest.raises(UnsupportedModel, match="text-generation-with-past"), opened(model):
        pass
