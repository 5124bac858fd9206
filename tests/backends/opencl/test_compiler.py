"""The compiler alone: nothing here touches a driver."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duolane.backends.graph.arena import Buffer, Layout
from duolane.backends.graph.formulas import COMPOSED
from duolane.backends.graph.ir import FLOAT, REINTERPRET
from duolane.backends.graph.passes import optimize
from duolane.backends.graph.tiling import halos
from duolane.backends.opencl.compiler.liveness import prerequisites
from duolane.backends.opencl.compiler.lowering import KernelCall
from duolane.backends.opencl.compiler.operators import elementwise, reductions
from duolane.backends.opencl.compiler.pipeline import CompiledPlan, compile_graph
from duolane.backends.opencl.compiler.source import Kernel
from duolane.backends.opencl.compiler.view import View, dense_strides
from duolane.backends.opencl.plan import Target
from duolane.models.errors import UnsupportedModel
from tests.backends.graphs import Net

AVX2 = Target("cpu", lanes=8, registers=16, threads=2, max_buffer_bytes=1 << 30)


def compiled(net: Net) -> CompiledPlan:
    return compile_graph(optimize(net.graph()), AVX2)


def test_a_deep_chain_needs_memory_for_two_layers_and_code_for_one() -> None:
    net = Net()
    x = net.input(64, 64)
    for _ in range(10):
        x = net.add("MatMul", x, net.weights(64, 64))
    result = compiled(net)
    assert result.plan.arena_bytes < 3 * 64 * 64 * 4
    assert result.source.count("DEPTH = 64") == 1


def test_a_step_waits_for_its_inputs_and_its_memory_but_not_for_other_branches() -> None:
    x, left, right, late = (View(Buffer(128), FLOAT, (32,), (1,)) for _ in range(4))
    arena = Layout({x.buffer: 0, left.buffer: 128, right.buffer: 256, late.buffer: 0}, 384)
    calls = [
        KernelCall(Kernel("", "", ()), (source,), (result,), (1,), None, "", 0)
        for source, result in ((x, left), (x, right), (left, late))
    ]
    # The last needs only the first one's result, but it overwrites what the second reads.
    assert prerequisites(calls, arena) == [0, 0, 2]
    apart = Layout({**arena.offsets, late.buffer: 384}, 512)
    assert prerequisites(calls, apart) == [0, 0, 1]


def test_tiling_can_see_through_every_elementwise_operator_and_reduction() -> None:
    assert elementwise.OPERATORS.keys() - halos.ELEMENTWISE == {COMPOSED, REINTERPRET}  # not ONNX's
    assert reductions.OPERATORS.keys() == halos.REDUCTIONS


def test_names_from_the_model_never_reach_the_source() -> None:
    net = Net()
    x = net.feed(np.ones((1, 4), np.float32), name="first_user_name")
    net.add("Add", net.add("MatMul", x, net.weights(4, 4)), x, output="second_user_name")
    assert "user_name" not in compiled(net).source


def test_every_operator_that_cannot_run_is_named() -> None:
    net = Net()
    x = net.input(3, 3)
    net.add("Det", x)
    net.add("NonZero", x)
    with pytest.raises(UnsupportedModel, match=r"Det.*NonZero"):
        compiled(net)


@given(st.data())
def test_a_view_reshapes_exactly_when_numpy_can_without_a_copy(data: st.DataObject) -> None:
    shape = tuple(data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    axes = data.draw(st.permutations(range(len(shape))))
    factors = data.draw(st.permutations(shape))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(shape)), max_size=3)))
    wanted = tuple(int(np.prod(factors[a:b])) for a, b in pairwise([0, *cuts, len(shape)]))

    memory = np.arange(np.prod(shape), dtype=np.float32)
    expected = memory.reshape(shape).transpose(axes).reshape(wanted)
    view = View(Buffer(memory.nbytes), FLOAT, shape, dense_strides(shape))
    reshaped = view.transpose(axes).reshape(wanted)
    assert (reshaped is not None) == np.shares_memory(expected, memory)
    if reshaped:
        strides = [4 * stride for stride in reshaped.strides]
        assert np.array_equal(np.lib.stride_tricks.as_strided(memory, wanted, strides), expected)
