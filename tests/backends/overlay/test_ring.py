"""Engines in a ring, bit for bit against one engine and the NumPy reference.

The ring runs on the driver if that has Intel's channels, and otherwise as coroutines.
"""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec import structs

from duolane.backends.overlay.compiler.pipeline import compile_network, compile_ring
from duolane.backends.overlay.design import RING_WORDS, Design
from duolane.backends.overlay.isa import Clamp, Reduction, Unit
from duolane.backends.overlay.reference import evaluate
from duolane.backends.overlay.ring_check import RingCheck, sample_layer
from duolane.backends.overlay.runtime.engine import OverlayEngine, WrongBinary
from duolane.backends.overlay.runtime.ring import OverlayRing
from duolane.backends.overlay.source import engine_source
from duolane.models.errors import UnsupportedModel
from tests.backends.overlay import coroutines
from tests.backends.overlay.networks import SAME, LayerStack, images_for, networks
from tests.backends.overlay.test_engine import CRAMPED, ROOMY, is_tiled, schedules


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    return cache(lambda *size: coroutines.build(*size, tmp_path_factory.mktemp("ring")))


@pytest.fixture(scope="module")
def ring_of(rig, request):
    @cache
    def ring_of(design, engines, depth=512):
        if "cl_intel_channels" not in rig.driver.device.extensions:
            library = request.getfixturevalue("library")
            return coroutines.CoroutineRing(library(design, engines), depth)
        binary = rig.driver.compile(engine_source(design, engines, depth))
        return OverlayRing(rig.driver, binary, design, engines)

    return ring_of


def one_layer(height, width, inputs, outputs, *window):
    stack = LayerStack(inputs, (height, width, inputs))
    stack.convolution("x", outputs, *window)
    return stack.network()


def check(ring, network, programs, inputs=None):
    """Assert that some layer is split, and that each engine ends with the reference's bytes."""
    assert any(each.is_split for each in programs[0].stream)
    inputs = inputs or images_for(network, programs[0].images)
    np.testing.assert_equal(ring.run(programs, inputs), [evaluate(network, inputs)] * len(programs))


@pytest.mark.parametrize(
    "shares", [[16, 16], [19, 18], [8, 8, 8, 8], [10, 9, 9, 9], [8, 8, 8, 7]], ids=str
)
def test_a_layer_split_by_input_channels_gives_one_engines_bytes(rig, ring_of, shares):
    engines = len(shares)
    checked = RingCheck(one_layer(5, 7, sum(shares), 10, SAME, SAME), ROOMY, engines)
    assert checked.shares() == {"t1": shares}
    found = checked.run(ring_of(ROOMY, engines), rig.engine(ROOMY))
    assert found.compared_bytes == engines * 5 * 7 * 10
    assert (found.unlike_reference, found.unlike_one_engine) == (0, 0)


def test_the_check_notices_when_one_engines_weights_are_wrong(rig, ring_of):
    checked = RingCheck(sample_layer(ROOMY, 2), ROOMY, 2)
    wrong = checked.programs[1]
    checked.programs[1] = structs.replace(wrong, weights=wrong.weights[:-64] + bytes(64))
    found = checked.run(ring_of(ROOMY, 2), rig.engine(ROOMY))
    assert found.unlike_reference == found.unlike_one_engine > 0


@pytest.mark.parametrize("words", [1, 3, RING_WORDS, RING_WORDS + 1])
def test_segments_may_be_empty_or_uneven(ring_of, words):
    network = one_layer(1, words, 17, ROOMY.columns)
    check(ring_of(ROOMY, 4), network, compile_ring(network, ROOMY, "latency", 1, 4))


@pytest.mark.parametrize("engines", [2, 4])
def test_segments_longer_than_the_channels_do_not_deadlock(ring_of, engines):
    network = one_layer(1, 3 * engines + 1, 9, 3)
    programs = compile_ring(network, ROOMY, "latency", 1, engines)
    check(ring_of(ROOMY, engines, depth=1), network, programs)


def test_a_network_is_exact_in_tiles_with_layers_that_are_not_split(ring_of):
    stack = LayerStack(0, (7, 7, 3))
    x = stack.convolution("x", 13, SAME, SAME)
    pooled = stack.pool(x, Reduction.MAX, SAME, SAME)
    narrow = stack.convolution(pooled, 2)
    stack.sum(x, stack.concat(stack.convolution(narrow, 6), stack.convolution(x, 7)))
    programs = compile_ring(network := stack.network(), CRAMPED, "latency", 1, 3)
    assert is_tiled(programs[0])
    assert {e.is_split for e in programs[0].stream if e.unit == Unit.CONVOLVE} == {True, False}
    check(ring_of(CRAMPED, 3), network, programs)


def test_sums_are_rounded_only_when_they_are_whole(ring_of):
    """The first share's sum is far above a byte's range, and the second's cancels it."""
    network = one_layer(1, 1, 16, 1)
    layer = replace(
        network.layers[0],
        zero=0,
        weights=np.repeat(np.int8([127, -127]), 8).reshape(1, 16, 1, 1),
        biases=np.array([5]),
        multipliers=np.array([1]),
        shifts=np.array([1]),
        clamp=Clamp(),
    )
    programs = compile_ring(replace(network, layers=(layer,)), ROOMY, "latency", 1, 2)
    got = ring_of(ROOMY, 2).run(programs, {"x": np.full((1, 1, 1, 16), 255, np.uint8)})
    assert [each["t1"].item() for each in got] == [2, 2]


@pytest.mark.slow
@settings(max_examples=60)
@given(networks(sides=(3, 8)), schedules, st.sampled_from([1, 2, 7, 512]), st.integers(0, 999))
def test_any_network_ends_at_any_depth_and_in_any_order(library, network, schedule, depth, seed):
    try:
        programs = compile_ring(network, CRAMPED, schedule, 2, 3)
    except UnsupportedModel:  # a single window is larger than the memory
        assume(False)
    assume(any(each.is_split for each in programs[0].stream))
    check(coroutines.CoroutineRing(library(CRAMPED, 3), depth, seed), network, programs)


def test_the_coroutines_do_find_a_deadlock(library):
    network = one_layer(2, 2, 17, 3)
    programs = compile_ring(network, CRAMPED, "latency", 1, 3)
    programs[1] = compile_network(network, CRAMPED, "latency", 1)
    with pytest.raises(coroutines.Stuck):
        coroutines.CoroutineRing(library(CRAMPED, 3), 512).run(programs, images_for(network, 1))


def test_each_engine_holds_only_its_own_weights():
    network = one_layer(4, 4, 384, 64, SAME, SAME)
    whole = len(compile_network(network, Design(), "latency", 1).weights)
    for program in compile_ring(network, Design(), "latency", 1, 4):
        assert len(program.weights) == pytest.approx(whole / 4, rel=0.01)


@pytest.mark.parametrize("inputs", [3, 64])
def test_a_layer_is_not_split_if_that_saves_no_pass_through_the_array(inputs):
    network = one_layer(4, 4, inputs, 8, SAME, SAME)
    alone = compile_network(network, Design(), "latency", 1)
    for program in compile_ring(network, Design(), "latency", 1, 2):
        assert (program.stream, program.weights) == (alone.stream, alone.weights)


def test_a_binary_for_another_number_of_engines_is_refused(rig):
    with pytest.raises(WrongBinary, match="--engines 1, not 2"):
        OverlayRing(rig.driver, rig.binary(ROOMY), ROOMY, 2)
    if rig.engine(ROOMY).has_channels:
        with pytest.raises(WrongBinary, match="--engines 2, not 1"):
            OverlayEngine(rig.driver, rig.driver.compile(engine_source(ROOMY, 2)), ROOMY)
