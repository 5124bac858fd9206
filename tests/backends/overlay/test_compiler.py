"""What the compiler makes of a network. No driver is needed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.backends.overlay.compiler.pipeline import compile_network
from duolane.backends.overlay.design import Array, Design
from duolane.backends.overlay.isa import Reduction, Sweep, Unit
from duolane.backends.overlay.reference import evaluate
from duolane.backends.overlay.source import revision
from duolane.models.errors import UnsupportedModel
from tests.backends.overlay.networks import (
    SAME,
    LayerStack,
    images_for,
    networks,
    random_network,
)


def units(program):
    return [instruction.unit for instruction in program.stream]


@pytest.mark.parametrize(
    ("channels", "side", "passes"), [(3, 7, 7), (16, 5, 5), (32, 3, 3), (64, 3, 6), (192, 1, 2)]
)
def test_the_pixels_of_a_thin_layer_share_the_rows(channels, side, passes):
    stack = LayerStack(0, (8, 8, channels))
    stack.convolution("x", 32, Sweep(side), Sweep(side))
    _, convolution, _ = compile_network(stack.network(), Design(), "latency", 1).stream
    assert convolution.words_per_window(96) == passes


def test_a_depthwise_layer_fills_the_columns():
    stack = LayerStack(0, (8, 8, 64))
    stack.convolution("x", 64, SAME, SAME, groups=64)
    assert units(compile_network(stack.network(), Design(), "latency", 1)).count(Unit.CONVOLVE) == 2


def test_the_parts_of_a_concat_are_written_in_place_and_at_once():
    stack = LayerStack(0, (8, 8, 4))
    stack.concat(stack.convolution("x", 5), stack.pool("x", Reduction.MAX, SAME, SAME))
    program = compile_network(stack.network(), Design(), "latency", 1)
    assert units(program) == [Unit.DOWNLOAD, Unit.POOL, Unit.CONVOLVE, Unit.UPLOAD]
    assert [each.waits for each in program.stream[1:3]] == [1 << Unit.DOWNLOAD] * 2


def test_a_chain_of_layers_takes_turns_on_two_buffers():
    stack, x = LayerStack(0, (8, 8, 8)), "x"
    for _ in range(6):
        x = stack.convolution(x, 8)
    program = compile_network(stack.network(), Design(8, 4, memory_kib=1), "latency", 1)
    assert (program.chip_bytes, len(program.stream)) == (2 * 8 * 8 * 8, 8)


def test_only_the_maps_that_do_not_fit_leave_the_chip():
    stack = LayerStack(0, (32, 32, 8))
    x = stack.pool("x", Reduction.MAX, Sweep(4, 4), Sweep(4, 4))
    stack.convolution(stack.convolution(x, 8), 8)
    program = compile_network(stack.network(), Design(8, 4, memory_kib=2), "latency", 1)
    assert units(program).count(Unit.DOWNLOAD) == units(program).count(Unit.POOL) > 1
    assert units(program)[-4:] == [Unit.POOL, Unit.CONVOLVE, Unit.CONVOLVE, Unit.UPLOAD]


def test_a_window_that_is_larger_than_the_memory_is_refused():
    stack = LayerStack(0, (4, 4, 200))
    stack.convolution("x", 4, SAME, SAME)
    with pytest.raises(UnsupportedModel, match=r"smallest tiles, 't1' needs 3\.\d KiB"):
        compile_network(stack.network(), Design(8, 4, memory_kib=1), "latency", 1)


def test_a_model_that_needs_too_many_tiles_is_refused():
    stack = LayerStack(0, (256, 256, 8))
    stack.sum("x")
    with pytest.raises(UnsupportedModel, match="over 65,536 instructions"):
        compile_network(stack.network(), Design(8, 4, memory_kib=1), "latency", images=64)


@pytest.mark.parametrize(("channels", "on_stem"), [(1, True), (3, True), (4, False)])
def test_the_stem_takes_a_first_layer_of_up_to_three_channels(channels, on_stem):
    stack = LayerStack(0, (8, 8, channels))
    stack.convolution(stack.convolution("x", 3, SAME, SAME), 8)
    first = Unit.STEM if on_stem else Unit.CONVOLVE
    assert units(compile_network(stack.network(), Design(), "rate", 1))[1:3] == [
        first,
        Unit.CONVOLVE,
    ]


@settings(max_examples=100)
@given(networks(), st.sampled_from([2, 3, 64]), st.sampled_from(["latency", "rate"]))
def test_every_access_is_within_its_memory(network, memory_kib, schedule):
    program = compile_network(network, Design(8, 4, memory_kib), schedule, images=2)
    assert program.chip_bytes <= memory_kib * 1024
    for each in program.stream:
        for view, on_card in (
            (each.source, each.unit == Unit.DOWNLOAD),
            (each.other, False),
            (each.target, each.unit == Unit.UPLOAD),
        ):
            limit = 2 * program.frame_bytes if on_card else program.chip_bytes
            assert 0 <= view.address <= view.end <= limit


def test_a_size_that_a_binary_does_not_report_is_part_of_its_revision(monkeypatch):
    before = revision()
    monkeypatch.setattr(Design, "stem", Array(3, 48, 128))
    assert revision.__wrapped__() != before


def test_the_random_networks_do_not_hide_faults_by_saturating():
    outputs = [
        values.ravel()
        for network in (random_network(seed, 6) for seed in range(30))
        for values in evaluate(network, images_for(network, 1)).values()
    ]
    assert np.isin(np.concatenate(outputs), (0, 90, 200, 255)).mean() < 0.2
