import numpy as np
import pytest
from onnx import parser

from duolane.backends.ort.session import open_session

HEAD = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1, "local": 1]>'
IN_A_FUNCTION = """g (float[1, 9] x) => (float[1, 1] y) { y = local.Largest(x) }
    <domain: "local", opset_import: ["": 17]> Largest (a) => (b) { b = ReduceMax<axes = [1]>(a) }"""
AFTER_AN_UNKNOWN_TYPE = """g (float[1, 9] x) => (float[1, 1] y) {
    h = com.microsoft.Gelu(x) y = ReduceMax<axes = [1]>(h) }"""


@pytest.mark.parametrize(
    "text", [IN_A_FUNCTION, AFTER_AN_UNKNOWN_TYPE], ids=["function", "contrib"]
)
def test_a_maximum_keeps_a_nan_wherever_it_lies(text):
    session = open_session(parser.parse_model(HEAD + text).SerializeToString(), 1)
    for x in np.where(np.eye(9, dtype=bool), np.nan, 1).astype(np.float32):
        assert np.isnan(session.run(None, {"x": x[None]})[0]).all()
