"""Import and the passes: nothing here touches a device."""

from duolane.backends.graph.passes import optimize
from tests.backends.graphs import Net


def test_shape_arithmetic_is_done_at_compile_time() -> None:
    net = Net()
    x = net.input(2, 3, 4)
    batch = net.add("Gather", net.add("Shape", x), net.constant([0]))
    y = net.add("Reshape", x, net.add("Concat", batch, net.constant([-1]), axis=0))
    graph = net.graph()
    assert [node.op for node in graph.nodes] == ["Reshape"]
    assert graph.shape(y) == (2, 12)


def test_batch_norm_residual_and_activation_become_part_of_the_convolution() -> None:
    net = Net()
    x = net.input(1, 8, 5, 5)
    y = net.batch_norm(net.add("Conv", x, net.weights(8, 8, 1, 1)), 8)
    net.add("Relu", net.add("Add", x, y))
    (node,) = optimize(net.graph()).nodes
    assert (node.op, node.origins) == ("Conv", (0, 1, 2, 3))
    assert [step.operand for step in node.epilogue] == [x, None]


def test_a_result_that_is_also_an_output_is_not_fused_away() -> None:
    net = Net()
    y = net.add("Conv", net.input(1, 8, 5, 5), net.weights(8, 8, 1, 1))
    graph = optimize(net.graph(y, net.add("Relu", y)))
    assert [node.op for node in graph.nodes] == ["Conv", "Relu"]
