"""The compiler and the engine together, bit for bit against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec import structs

from duolane.backends.overlay.compiler.pipeline import compile_network
from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import Clamp, Reduction, Sweep, Term, Unit, prerequisites
from duolane.backends.overlay.layers import LayerList, SumLayer
from duolane.backends.overlay.reference import evaluate
from duolane.models.errors import UnsupportedModel
from tests.backends.overlay.networks import KINDS, SAME, LayerStack, images_for, networks
from tests.backends.overlay.rig import Rig

EXAMPLES = settings().max_examples
ROOMY = Design(8, 4, memory_kib=256)
CRAMPED = Design(5, 3, memory_kib=1)

schedules = st.sampled_from(["latency", "rate"])


def is_tiled(program):
    computed = [
        (step.layer, instruction.weights)
        for step, instruction in zip(program.steps, program.stream, strict=False)
        if instruction.unit not in (Unit.DOWNLOAD, Unit.UPLOAD)
    ]
    transfers = len(program.steps) - len(computed)
    return len(set(computed)) < len(computed) and transfers > 1 + len(program.outputs)


def compiled_in_tiles(network, schedule="latency", images=1):
    try:
        program = compile_network(network, CRAMPED, schedule, images)
    except UnsupportedModel:  # a single window is larger than the memory
        assume(False)
    assume(is_tiled(program) and len(program.stream) < 400)
    return program


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=EXAMPLES // 4)
@given(data=st.data())
def test_a_layer_is_exact_whole_and_in_tiles(rig, kind, data):
    network = data.draw(networks(most_layers=1, sides=(12, 24), kinds=[kind]))
    compiled_in_tiles(network)
    assert not is_tiled(rig.check(network, ROOMY))
    rig.check(network, CRAMPED)


@settings(max_examples=EXAMPLES // 2)
@given(networks(), schedules, st.integers(1, 3))
def test_a_network_is_exact(rig, network, schedule, images):
    rig.check(network, ROOMY, schedule, images)


@settings(max_examples=EXAMPLES // 3)
@given(networks(sides=(6, 14)), schedules, st.integers(1, 2))
def test_a_network_is_exact_in_tiles(rig, network, schedule, images):
    compiled_in_tiles(network, schedule, images)
    rig.check(network, CRAMPED, schedule, images)


def one_at_a_time(program, ranks):
    """An order that the flags allow, in which the best-ranked unit that can go always does."""
    stream, needed, order = program.stream, prerequisites(program.stream), {}
    queues = [[n for n, each in enumerate(stream) if each.unit == unit] for unit in ranks]
    while len(order) < len(stream):
        queue = next(q for q in queues if q and all(n in order for n in needed[q[0]]))
        number = queue.pop(0)
        order[number] = stream[number]
    units = [each.unit for each in order.values()]
    bits = [0, *(1 << unit for unit in units), 0]
    chained = (
        structs.replace(each, waits=bits[n] & ~bits[n + 1], signals=bits[n + 2] & ~bits[n + 1])
        for n, each in enumerate(order.values())
    )
    return structs.replace(program, stream=tuple(chained))


@settings(max_examples=EXAMPLES // 3)
@given(networks(sides=(6, 14)), schedules, st.booleans(), st.permutations(Unit))
def test_every_order_that_the_flags_allow_gives_the_same(rig, network, schedule, tiled, ranks):
    if tiled:
        program = compiled_in_tiles(network, schedule, images=2)
    else:
        program = compile_network(network, ROOMY, schedule, images=2)
    inputs = images_for(network, 2, seed=1)
    got = rig.run(one_at_a_time(program, ranks), inputs)
    np.testing.assert_equal(got, evaluate(network, inputs))


def test_without_the_flags_such_an_order_goes_wrong(rig):
    stack = LayerStack(0, (6, 6, 3))
    stack.pool(stack.convolution("x", 8, SAME, SAME), Reduction.MAX, SAME, SAME)
    program = compile_network(network := stack.network(), ROOMY, "latency", images=2)
    bare = tuple(structs.replace(each, waits=0, signals=0) for each in program.stream)
    inputs = images_for(network, 2)
    got = rig.run(one_at_a_time(structs.replace(program, stream=bare), Unit), inputs)
    assert not np.array_equal(got["t2"], evaluate(network, inputs)["t2"])


def inception(side, channels):
    stack = LayerStack(0, (side, side, 3))
    x = stack.convolution("x", channels, *[Sweep(7, 2, before=3)] * 2)
    pooled = stack.pool(x, Reduction.MAX, SAME, SAME)
    branches = [stack.convolution(x, channels - 1, SAME, SAME), stack.convolution(pooled, 1)]
    total = stack.sum(stack.concat(*branches), x)
    stack.pool(total, Reduction.MEAN_INSIDE, SAME, SAME)
    return stack.network()


@pytest.mark.parametrize("schedule", ["latency", "rate"])
@pytest.mark.slow
def test_the_full_size_array_is_exact(rig, schedule):
    program = rig.check(inception(12, 130), Design(), schedule, images=2)
    unused = {Unit.STEM} if schedule == "latency" else set()
    assert {each.unit for each in program.stream} == set(Unit) - unused


@pytest.mark.slow
def test_the_source_is_exact_with_its_loops_unrolled_as_for_a_chip(rig):
    Rig(rig.driver, "#define SYNTHESIS\n").check(inception(9, 6), Design(4, 2, 4), "rate")


@pytest.mark.parametrize("weight", [-128, 127])
def test_the_deepest_window_of_the_largest_values_does_not_overflow(rig, weight):
    depth = ROOMY.rows * ROOMY.main.depth
    stack = LayerStack(0, (1, 1, depth))
    stack.convolution("x", 2)
    stack.layers[0] = replace(
        stack.layers[0],
        zero=0,
        weights=np.full((2, depth, 1, 1), weight, np.int8),
        biases=np.array([0, np.sign(weight) * (2**31 - 1)]),
        multipliers=np.full(2, 1 << 30),
        shifts=np.full(2, 55),
        clamp=Clamp(128),
    )
    inputs = {"x": np.full((1, 1, 1, depth), 255, np.uint8)}
    rig.check(stack.network(), ROOMY, inputs=inputs)
    expected = [128 + 16 * np.sign(weight), 128 + 80 * np.sign(weight)]
    assert evaluate(stack.network(), inputs)["t1"].ravel().tolist() == expected


def test_a_tie_goes_to_the_even_side(rig):
    halve = SumLayer(("x",), "y", (Term(zero=4, multiplier=1),), 1, Clamp(zero=10))
    network = LayerList(("x",), ("y",), (halve,), {"x": (1, 1, 4), "y": (1, 1, 4)})
    inputs = {"x": np.array([[[[1, 3, 5, 7]]]], np.uint8)}  # -1.5, -0.5, 0.5 and 1.5
    rig.check(network, ROOMY, inputs=inputs)
    assert evaluate(network, inputs)["y"].ravel().tolist() == [8, 10, 10, 12]


def test_a_window_over_the_whole_map_is_tiled_by_channels(rig):
    stack = LayerStack(0, (12, 12, 20))
    stack.pool("x", Reduction.MEAN, Sweep(12), Sweep(12))
    assert is_tiled(rig.check(stack.network(), CRAMPED))


def test_the_units_are_joined_by_channels_where_the_platform_has_them(rig):
    assert rig.engine(ROOMY).has_channels == ("cl_intel_channels" in rig.driver.device.extensions)
