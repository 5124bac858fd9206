import tracemalloc

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from duolane.models.errors import BadInput
from duolane.models.processing.raw_tensors import from_raw, to_raw
from duolane.models.processing.tensors import from_json, to_json
from duolane.models.spec import DATATYPES, DTYPES, TensorSpec

numeric = st.sampled_from([dtype for dtype in DTYPES.values() if dtype.kind != "O"])
tensors = arrays.arrays(numeric, arrays.array_shapes(min_dims=0, max_dims=3)) | arrays.arrays(
    object, 3, elements=st.text()
)


@given(tensors)
def test_any_tensor_survives_json_and_raw_bytes(tensor):
    spec = TensorSpec("x", DATATYPES[tensor.dtype], None)
    text = orjson.dumps(to_json(tensor), option=orjson.OPT_SERIALIZE_NUMPY)
    np.testing.assert_array_equal(from_json(spec, orjson.loads(text)), tensor, strict=True)
    np.testing.assert_array_equal(from_raw(spec, memoryview(to_raw(tensor))), tensor.ravel())


@pytest.mark.parametrize(
    ("datatype", "bad"),
    [
        ("INT64", 1.5),
        ("INT64", 2**63),
        ("UINT8", 256),
        ("UINT8", -1),
        ("FP32", 1e39),
        ("FP16", 70000),
        ("BOOL", 2),
        ("INT32", None),
        ("FP32", {}),
        ("FP32", True),
        ("INT64", True),
        ("FP32", "2"),
        ("FP32", [2]),
        ("INT64", 9007199254740993.0),
    ],
)
def test_nothing_is_truncated_or_wrapped(datatype, bad):
    with pytest.raises(BadInput, match=rf"'x'\[1\]\[0\] .* {datatype}"):
        from_json(TensorSpec("x", datatype, None), [[1], [bad]])


def test_whole_floats_are_integers_without_losing_digits():
    values = from_json(TensorSpec("x", "INT64", None), [1.0, 2**62 + 1])
    assert values.tolist() == [1, 2**62 + 1]


def test_one_long_text_among_numbers_costs_no_memory():
    values = [1.0] * 2000 + ["x" * 10_000]
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=r"'x'\[2000\]"):
            from_json(TensorSpec("x", "FP32", None), values)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20  # NumPy's own inference takes 80 MB
