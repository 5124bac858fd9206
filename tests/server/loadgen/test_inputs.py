from pathlib import Path

import numpy as np
import pytest

from duolane.models.errors import BadInput
from duolane.models.spec import TensorSpec
from duolane.server.loadgen.inputs import make_inputs, read_inputs

ROWS = [TensorSpec("x", "FP32", (-1, 3))]
TEXT = [TensorSpec("input_ids", "INT64", (-1, -1)), TensorSpec("attention_mask", "INT64", (-1, -1))]


def test_a_variable_batch_axis_gets_one_row() -> None:
    (sample,) = make_inputs(ROWS)
    assert (sample["x"].shape, sample["x"].dtype) == ((1, 3), np.float32)


def test_mixed_lengths_cover_the_range_with_a_full_mask_of_the_same_length() -> None:
    samples = make_inputs(TEXT, ["1x8-64"])
    assert [sample["input_ids"].shape for sample in samples] == [(1, n) for n in range(8, 65)]
    for sample in samples:
        np.testing.assert_array_equal(sample["attention_mask"], np.ones_like(sample["input_ids"]))


def test_a_shape_for_every_input_spares_the_fixed_and_the_named() -> None:
    specs = [*TEXT, TensorSpec("scale", "FP32", ())]
    (sample,) = make_inputs(specs, ["1x4", "attention_mask=1,9"])
    assert [tensor.shape for tensor in sample.values()] == [(1, 4), (1, 9), ()]


@pytest.mark.parametrize(
    ("specs", "shapes", "cause"),
    [
        (TEXT, [], "--shape 1x64"),
        (TEXT, ["1x64-8"], "is not like"),
        (TEXT, ["ids=1x8"], "no input 'ids'"),
        (ROWS, ["1x3-4"], r"takes shape \[-1, 3\], not \[1, 4\]"),
    ],
)
def test_a_bad_shape_is_explained(specs: list[TensorSpec], shapes: list[str], cause: str) -> None:
    with pytest.raises(BadInput, match=cause):
        make_inputs(specs, shapes)


def test_each_kind_of_file_gives_the_same_tensor(tmp_path: Path) -> None:
    np.save(tmp_path / "a.npy", [[1.0, 2, 3]])
    np.savez(tmp_path / "b.npz", x=[[1, 2, 3]])
    (tmp_path / "c.json").write_text('{"inputs": {"x": [[1, 2, 3]]}}', "utf-8-sig")
    (tmp_path / "d.json").write_text("[[1, 2, 3]]", "utf-16")
    for path in tmp_path.iterdir():
        expected = np.array([[1, 2, 3]], np.float32)
        np.testing.assert_array_equal(read_inputs(ROWS, path)["x"], expected, strict=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not sound"),
        ('{"input_ids": [[1]]}', "lacks attention_mask"),
        ('{"input_ids": [[1.5]], "attention_mask": [[1]]}', "'input_ids' must be INT64"),
        ('{"input_ids": [1], "attention_mask": [[1]]}', "takes shape"),
    ],
)
def test_a_bad_file_is_explained(text: str, cause: str, tmp_path: Path) -> None:
    (tmp_path / "input.json").write_text(text)
    with pytest.raises(BadInput, match=cause):
        read_inputs(TEXT, tmp_path / "input.json")


def test_a_number_for_a_text_input_is_sent_as_text(tmp_path: Path) -> None:
    (tmp_path / "input.json").write_text('{"zip": [10115]}')
    inputs = read_inputs([TensorSpec("zip", "BYTES", (1,))], tmp_path / "input.json")
    assert inputs["zip"].tolist() == ["10115"]
