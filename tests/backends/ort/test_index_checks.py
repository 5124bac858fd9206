"""The checks that a model gets on a GPU, run on the CPU. Its own lookups would fail too, so each
test looks for the check's message."""

import numpy as np
import onnx
import pytest
from onnx import helper

from duolane.backends.ort.cuda.index_checks import failed_check
from duolane.backends.ort.cuda.prepare import prepare
from duolane.backends.ort.session import open_session
from tests.encoders import LIMIT, WORDS, encoder, tokens
from tests.onnx_models import assert_matches, model, normal


@pytest.fixture
def checked(tmp_path):
    def checked(network):
        onnx.save(copy(network), path := tmp_path / "m.onnx", save_as_external_data=True)
        session = open_session(prepare(path).source, 1, folder=tmp_path)
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))

    return checked


def copy(network):
    return onnx.load_from_string(network.SerializeToString())


def refusal(run, inputs):
    with pytest.raises(Exception, match="index check") as caught:
        run(inputs)
    return failed_check(str(caught.value))


IN_A_BRANCH = """total = ReduceSum<keepdims = 0>(x) yes = Cast<to = 9>(total)
    y = If(yes) <then_branch = a () => (float[] r) { r = Gather<axis = 1>(x, i) },
                 else_branch = b () => (float[] s) { s = Identity(x) }>"""


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Gather<axis = -1>(x, i)", 17),
        ("y = Gather<axis = 1>(x, i)", 7),
        ("j = Cast<to = 6>(i) y = GatherElements<axis = 1>(x, j)", 17),
        ("u = Cast<to = 1>(i) y = ScatterElements<axis = 1>(x, i, u)", 21),
        ("y = GatherND(x, i)", 17),
        ("u = Constant<value = float[1] {9}>() y = ScatterND(x, i, u)", 17),
        (IN_A_BRANCH, 17),
    ],
)
def test_exactly_the_indices_within_their_axis_pass(checked, body, opset):
    network = model(f"(float[A, B] x, int64[1, 2] i) => (float[] y) {{ {body} }}")
    network.opset_import[0].version = opset
    run, x = checked(network), normal(3, 5)
    for good in (4, -5):
        inputs = {"x": x, "i": np.array([[2, good]])}
        assert_matches(run(inputs), network, inputs)
    for bad in (5, -6, 2**31 - 1):
        assert "is outside its axis" in refusal(run, {"x": x, "i": np.array([[2, bad]])})


def test_scalar_and_empty_indices_keep_their_shapes(checked):
    run = checked(model("(float[4] x, int64[] i) => (float[] y) { y = Gather(x, i) }"))
    for shape in ((), (0,), (2, 0)):
        assert run({"x": normal(4), "i": np.zeros(shape, np.int64)})["y"].shape == shape
    assert "[-4, 3]" in refusal(run, {"x": normal(4), "i": np.array(-(2**63))})


def test_an_encoders_words_and_computed_positions_are_checked(checked):
    run = checked(network := encoder(positions="counted"))
    assert_matches(run(tokens(7, rows=2)), network, tokens(7, rows=2))
    assert "'input_ids'" in refusal(run, tokens(2) | {"input_ids": np.array([[0, WORDS]])})
    assert "'counts'" in refusal(run, tokens(LIMIT + 1))


def test_a_fused_embedding_takes_no_negative_id(checked):
    network = model(
        """(int32[1, 2] ids) => (float[1, 2, 4] y) {
            y, mask = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", g, g) }""",
        words=normal(10, 4),
        places=normal(8, 4),
        g=normal(4),
    )
    network.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    run, good = checked(network), {"ids": np.array([[0, 9]], np.int32)}
    assert_matches(run(good), network, good)
    for bad in (-1, 10):
        assert "[0, 9]" in refusal(run, {"ids": np.array([[0, bad]], np.int32)})


@pytest.mark.parametrize(
    ("body", "is_needed"),
    [
        ("s = Shape(x) n = Gather(s, two) y = Cast<to = 1>(n)", False),
        ("y = Gather<axis = 1>(x, zero)", False),
        ("y = Gather<axis = 2>(x, two)", False),
        ("y = Gather<axis = 1>(x, two)", True),
    ],
)
def test_a_constant_index_is_checked_only_if_a_request_can_shorten_its_axis(
    tmp_path, body, is_needed
):
    network = model(f"(float[N, L, 3] x) => (float[] y) {{ {body} }}", zero=0, two=2)
    onnx.save(network, path := tmp_path / "m.onnx")
    assert (prepare(path).source != path) == is_needed
