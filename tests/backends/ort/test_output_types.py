"""A node that ONNX cannot type goes to the host alone, unless the data decides its shapes."""

from functools import partial

import numpy as np
import onnx
import pytest

from duolane.backends.graph.importer import import_model
from duolane.backends.opencl.compiler.families import partition
from duolane.backends.opencl.plan import Target
from duolane.backends.ort.output_types import output_types
from tests.backends.contrib import ContribNet

WIDTH = 256  # a product of this size pays for its crossing
TARGET = Target("cpu", lanes=8, registers=16, threads=2, max_buffer_bytes=1 << 30)
FUNCTIONS = (
    "Twice (x) => (y) { y = Add(x, x) }",
    "Found (x) => (y) { i = NonZero(x) \n f = Cast<to=1>(i) \n y = Transpose(f) }",
)


def on_host(middle, width: int = WIDTH) -> list[str]:
    """The operators on the host, of a model with `middle` between two products."""
    net = ContribNet()
    x = net.add("MatMul", net.input(WIDTH, WIDTH), net.weights(WIDTH, WIDTH))
    net.add("MatMul", middle(net, x), net.weights(width, WIDTH))
    model = net.model()
    model.opset_import.add(domain="own", version=1)
    header = '<domain: "own", opset_import: ["": 17]>'
    model.functions.extend(onnx.parser.parse_function(header + text) for text in FUNCTIONS)
    reasons = partition(import_model(model, net.shapes, output_types), TARGET).reasons
    return [model.graph.node[position].op_type for position in reasons]


def single(op: str, net: ContribNet, x: str, **attributes) -> str:
    return net.add(op, x, **attributes)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Inverse", {"domain": "com.microsoft"}),
        ("Normalizer", {"domain": "ai.onnx.ml", "norm": "L2"}),
        ("Scaler", {"domain": "ai.onnx.ml", "scale": [2.0], "offset": [1.0]}),
        ("Twice", {"domain": "own"}),
    ],
)
def test_what_follows_returns_to_the_device(op: str, attributes: dict) -> None:
    assert on_host(partial(single, op, **attributes)) == [op]


def test_a_declined_use_with_more_outputs_is_typed_too() -> None:
    def cached(net: ContribNet, x: str) -> str:
        x = net.add("Reshape", x, net.constant([1, WIDTH, WIDTH]))
        inputs = x, net.weights(WIDTH, 24), net.weights(24), "", net.input(2, 1, 2, 3, 4)
        y, present = net.add_several(
            "Attention", *inputs, outputs=2, num_heads=2, domain="com.microsoft"
        )
        y = net.add("Add", y, net.add("ReduceMean", present, keepdims=0))
        return net.add("MatMul", y, net.weights(8, WIDTH))

    assert on_host(cached) == ["Attention"]


def test_a_shape_that_the_data_decides_is_never_planned_for() -> None:
    def unique(net: ContribNet, x: str) -> str:
        flat = net.add("Reshape", x, net.constant(np.array([-1])))
        return net.add_several("Unique", flat, outputs=3, domain="com.microsoft")[0]

    # On zeros each of these gives a shape that would suit the product after it.
    assert on_host(unique, width=1) == ["Unique", "MatMul"]
    assert on_host(partial(single, "Found", domain="own"), width=2) == ["Found", "MatMul"]
