"""Groups of nodes that become one step, and look-alikes that must not."""

from collections.abc import Callable

import numpy as np
import pytest

from duolane.backends.graph.passes import optimize
from tests.backends.engine import Engine
from tests.backends.graphs import Net


def steps(net: Net, *outputs: str) -> list[str]:
    nodes = optimize(net.graph(*outputs)).nodes
    return [node.op for node in nodes if node.op not in ("Reshape", "Transpose")]


def dense(net: Net, x: str, inputs: int, outputs: int) -> str:
    return net.add("Add", net.weights(outputs), net.add("MatMul", x, net.weights(inputs, outputs)))


def layer_norm(net: Net, x: str, width: int, mean_axis: int = -1) -> str:
    deviation = net.add("Sub", x, net.add("ReduceMean", x, axes=[mean_axis]))
    variance = net.add("ReduceMean", net.add("Pow", deviation, net.scalar(2)), axes=[-1])
    root = net.add("Sqrt", net.add("Add", variance, net.scalar(1e-3)))
    scaled = net.add("Mul", net.add("Div", deviation, root), net.weights(width))
    return net.add("Add", scaled, net.weights(width))


def erf_gelu(net: Net, x: str) -> str:
    gate = net.add("Add", net.add("Erf", net.add("Div", x, net.scalar(2**0.5))), net.scalar(1))
    return net.add("Mul", net.add("Mul", x, gate), net.scalar(0.5))


def tanh_gelu(net: Net, x: str) -> str:
    cubic = net.add("Add", x, net.add("Mul", net.add("Pow", x, net.scalar(3)), net.scalar(0.0447)))
    gate = net.add("Add", net.scalar(1), net.add("Tanh", net.add("Mul", cubic, net.scalar(0.798))))
    return net.add("Mul", net.add("Mul", x, net.scalar(0.5)), gate)


def swish(net: Net, x: str) -> str:
    return net.add("Mul", x, net.add("Sigmoid", x))


def hard_swish(net: Net, x: str) -> str:
    gate = net.add("Clip", net.add("Add", x, net.scalar(3)), net.scalar(0), net.scalar(6))
    return net.add("Div", net.add("Mul", x, gate), net.scalar(6))


def test_an_exported_encoder_layer_is_products_attention_and_two_norms(engine: Engine) -> None:
    net = Net(opset=11)
    x, mask = net.input(2, 11, 24), np.zeros((2, 1, 1, 11), np.float32)
    mask[1, ..., 6:] = np.finfo(np.float32).min

    def heads(*order: int) -> str:
        split = net.add("Reshape", dense(net, x, 24, 24), net.constant([2, 11, 3, 8]))
        return net.add("Transpose", split, perm=order)

    scores = net.add("Div", net.add("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)), net.scalar(30))
    weights = net.add("Softmax", net.add("Add", scores, net.feed(mask)), axis=3)
    mixed = net.add("Transpose", net.add("MatMul", weights, heads(0, 2, 1, 3)), perm=(0, 2, 1, 3))
    mixed = dense(net, net.add("Reshape", mixed, net.constant([2, 11, 24])), 24, 24)
    x = layer_norm(net, net.add("Add", mixed, x), 24)
    fed = dense(net, erf_gelu(net, dense(net, x, 24, 50)), 50, 24)
    layer_norm(net, net.add("Add", fed, x), 24)

    assert sorted(steps(net)) == ["FusedAttention", *["MatMul"] * 6, *["Normalize"] * 2]
    engine.check(net)


@pytest.mark.parametrize(
    ("rows", "mask_shape", "is_fused"),
    [
        (1, (1, 1, 7, 19), True),
        (2, (19,), True),
        (2, (2, 3, 1, 19), True),
        (2, (2, 1, 7, 19), False),  # it would have to be repeated for each head
    ],
)
@pytest.mark.parametrize("given", ["fed", "constant", "zeros"])
def test_attention_that_parts_its_heads_only_for_the_mask_is_one_step(
    engine: Engine, rows: int, mask_shape: tuple[int, ...], is_fused: bool, given: str
) -> None:
    net = Net()
    q, k, v = (net.input(3 * rows, *sides) for sides in ((7, 8), (8, 19), (19, 8)))
    hidden = np.random.default_rng(0).random(mask_shape) < (0 if given == "zeros" else 0.4)
    values = np.where(hidden, np.finfo(np.float32).min, np.float32(0))
    mask = net.feed(values) if given == "fed" else net.constant(values)
    parted = net.add("Reshape", net.add("MatMul", q, k), net.constant([rows, 3, 7, 19]))
    scores = net.add("Reshape", net.add("Add", parted, mask), net.constant([3 * rows, 7, 19]))
    net.add("MatMul", net.add("Softmax", scores, axis=-1), v)

    assert (steps(net) == ["FusedAttention"]) == is_fused
    engine.check(net)


@pytest.mark.parametrize("activation", [erf_gelu, tanh_gelu, swish, hard_swish])
def test_an_activation_in_pieces_joins_the_layer_before(
    engine: Engine, activation: Callable[[Net, str], str]
) -> None:
    net = Net()
    activation(net, net.add("Conv", net.input(1, 17, 5, 5), net.weights(19, 17, 1, 1)))
    assert steps(net) == ["Conv"]
    engine.check(net)


def classifier(net: Net, index: int | list[int], axis: int = 1) -> tuple[str, str]:
    """An encoder's last steps, and one token of their result. Also returns the first of them."""
    x = layer_norm(
        net, net.add("Add", dense(net, net.input(2, 11, 24), 24, 24), net.input(11, 1)), 24
    )
    fed = dense(net, erf_gelu(net, dense(net, x, 24, 50)), 50, 24)
    hidden = layer_norm(net, net.add("Add", fed, x), 24)
    return net.add("Gather", hidden, net.constant(index), axis=axis), x


def product_shapes(net: Net, *outputs: str) -> list[tuple[int, ...]]:
    graph = optimize(net.graph(*outputs))
    return [graph.shape(node.output)[:-1] for node in graph.nodes if node.op == "MatMul"]


@pytest.mark.parametrize("index", [0, -1, 4, [0]])
def test_only_the_token_that_is_kept_is_computed(engine: Engine, index: int | list[int]) -> None:
    net = Net()
    classifier(net, index)
    assert product_shapes(net) == [(2, 1)] * 3
    engine.check(net)


def test_tokens_that_something_else_reads_are_all_computed(engine: Engine) -> None:
    net = Net()
    _, x = classifier(net, 0)
    net.add("ReduceMax", x, axes=[1])
    assert product_shapes(net) == [(2, 11), (2, 1), (2, 1)]
    engine.check(net)


@pytest.mark.parametrize(("index", "axis"), [([0, 1], 1), (0, 2)])
def test_taking_several_tokens_or_one_feature_spares_nothing(
    engine: Engine, index: int | list[int], axis: int
) -> None:
    net = Net()
    classifier(net, index, axis)
    assert product_shapes(net) == [(2, 11)] * 3
    engine.check(net)


def test_rms_normalization_is_one_step(engine: Engine) -> None:
    net = Net()
    x = net.input(3, 19)
    mean_square = net.add("ReduceMean", net.add("Mul", x, x), axes=[-1])
    root = net.add("Sqrt", net.add("Add", mean_square, net.scalar(0.1)))
    net.add("Mul", net.weights(19), net.add("Mul", x, net.add("Div", net.scalar(1), root)))
    assert steps(net) == ["Normalize"]
    engine.check(net)


def test_a_chain_is_one_step_until_a_result_is_needed_elsewhere() -> None:
    net = Net()
    middle = net.add("Relu", net.batch_norm(net.input(1, 3, 5), 3))
    end = net.add("Sub", net.input(5), net.add("Tanh", middle))
    assert len(steps(net)) == 1
    assert len(steps(net, middle, end)) == 2


def test_look_alikes_keep_their_meaning(engine: Engine) -> None:
    net = Net()
    layer_norm(net, net.input(7, 7), 7, mean_axis=0)
    q, k, v = (net.input(2, 5, 5) for _ in range(3))
    net.add("MatMul", net.add("Softmax", net.add("MatMul", q, k), axis=1), v)
    inverted = net.add("Div", net.scalar(0.01), net.add("MatMul", q, k))
    net.add("MatMul", net.add("Softmax", inverted), v)
    shown = net.add("Softmax", net.add("MatMul", q, k))
    net.add("MatMul", shown, v)
    net.add("Neg", shown)
    assert "FusedAttention" not in steps(net)
    engine.check(net)


def test_a_long_recurrence_does_not_blow_up_the_source(engine: Engine) -> None:
    net = Net()
    x = net.input(19)
    for _ in range(40):
        x = net.add("Add", net.add("Mul", x, net.scalar(0.5)), net.add("Abs", net.add("Tanh", x)))
    assert (engine.check(net) / "program.cl").stat().st_size < 100_000
