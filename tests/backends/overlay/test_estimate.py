"""The cycle model, on networks whose cycles can be counted by hand."""

from dataclasses import replace

import pytest

from benchmarks import fpga
from duolane.backends.overlay.compiler.pipeline import compile_network, compile_ring
from duolane.backends.overlay.design import Board, Design
from duolane.backends.overlay.estimate import estimate, ring_cost
from duolane.backends.overlay.isa import Reduction, Sweep, Unit
from duolane.backends.overlay.timing import simulate
from tests.backends.overlay.networks import SAME, LayerStack

UNLIMITED = Board(clock_mhz=1000, bandwidth_gbps=1e6)


def one_convolution(side):
    stack = LayerStack(0, (side, side, 96))
    stack.convolution("x", 64, SAME, SAME)
    return stack.network()


def estimated(network, schedule, board):
    return estimate([compile_network(network, Design(), schedule, 1)], schedule, board)


def spans(network, unit, design, schedule="latency", images=1):
    stream = compile_network(network, design, schedule, images).stream
    timings = simulate(stream, design, Board().bytes_per_cycle)
    return [timing for timing, each in zip(timings, stream, strict=True) if each.unit == unit]


def overlap(a, b):
    return a.start < b.end and b.start < a.end


def test_a_convolution_takes_a_cycle_for_each_pixel_pass_and_block():
    found = estimated(one_convolution(40), "latency", UNLIMITED)
    first_weights, block = 9 + 9 * 96, 40 * 40 * 9 + 96 + 32 - 2
    download, convolution, upload = found.layers
    assert convolution.cycles == pytest.approx(first_weights + 2 * block)
    assert convolution.array_use == pytest.approx(2 * 40 * 40 * 9 / convolution.cycles)
    assert (download.cycles, upload.cycles) == pytest.approx((1600, 40 * 27))
    assert found.latency_cycles == pytest.approx(1600 + 2 * block + 40 * 27)
    assert found.images_per_s == pytest.approx(1000 / found.latency_ms)


def test_on_a_small_map_the_weights_set_the_pace_and_share_the_bandwidth():
    found = estimated(one_convolution(2), "latency", Board(1000, bandwidth_gbps=1))
    weight_bytes, last_block = 64 * (9 + 9 * 96), 2 * 2 * 9 + 126
    assert found.latency_cycles == pytest.approx(4 * 96 + weight_bytes + last_block + 4 * 64)


def test_a_pool_runs_beside_a_convolution():
    stack = LayerStack(0, (40, 40, 96))
    stack.concat(stack.convolution("x", 64), stack.pool("x", Reduction.MAX, SAME, SAME))
    pool, convolution = (spans(stack.network(), u, Design()) for u in (Unit.POOL, Unit.CONVOLVE))
    assert overlap(pool[0], convolution[0])


def test_one_tile_is_computed_while_its_neighbours_come_and_go():
    down, work, up = (
        spans(one_convolution(64), unit, Design(memory_kib=256))
        for unit in (Unit.DOWNLOAD, Unit.CONVOLVE, Unit.UPLOAD)
    )
    assert len(work) > 4
    for tile in range(1, len(work) - 1):
        assert up[tile - 1].end < work[tile].end
        assert down[tile + 1].end < work[tile].end
        assert work[tile].end - work[tile - 1].end == pytest.approx(work[tile].busy)


def small_classifier():
    stack = LayerStack(0, (64, 64, 3))
    x = stack.convolution("x", 64, *[Sweep(7, 2, before=3)] * 2)
    x = stack.pool(x, Reduction.MAX, Sweep(2, 2), Sweep(2, 2))
    for _ in range(4):
        x = stack.convolution(x, 192, SAME, SAME)
    return stack.network()


def test_the_stem_runs_the_next_image_while_the_main_array_finishes_this_one():
    stem, main = (
        spans(small_classifier(), unit, Design(), "rate", images=2)
        for unit in (Unit.STEM, Unit.CONVOLVE)
    )
    assert overlap(stem[1], main[0])
    assert stem[1].end < main[3].end


def test_each_schedule_is_the_better_at_what_it_is_named_for():
    latency, rate = (
        estimated(small_classifier(), schedule, Board()) for schedule in ("latency", "rate")
    )
    assert latency.latency_ms < rate.latency_ms
    assert rate.images_per_s > latency.images_per_s


def on_ring(side, engines, board):
    """A layer of 384 channels into one block. A 3x3 window takes 36 passes on one engine."""
    stack = LayerStack(0, (side, side, 384))
    stack.convolution("x", 32, SAME, SAME)
    first = compile_ring(stack.network(), Design(), "latency", 1, engines)[:1]
    return estimate(first, "latency", board).layers[1], ring_cost(first, board)


def test_a_ring_shares_the_passes_and_adds_two_rounds_of_its_links():
    board = replace(UNLIMITED, link_gbits=8, link_latency_us=0.5)  # a byte a cycle, 500 cycles
    convolution, cost = on_ring(20, 4, board)
    segment = 20 * 20 // 4
    assert cost.link_bytes == 3 * segment * 32 * (4 + 1)
    assert cost.cycles == pytest.approx(cost.link_bytes + 2 * 3 * 500 + segment + 20 * 20)
    assert convolution.cycles == pytest.approx(9 + 9 * 96 + 20 * 20 * 9 + 126 + cost.cycles)


def test_a_fast_link_hides_behind_the_array_and_a_slow_one_sets_the_pace():
    fast, slow = (replace(UNLIMITED, link_gbits=rate, link_latency_us=0) for rate in (400, 1))
    assert on_ring(64, 2, fast)[1].cycles == pytest.approx(on_ring(32, 2, fast)[1].cycles)
    convolution, cost = on_ring(64, 2, slow)
    assert convolution.cycles == pytest.approx(8 * cost.link_bytes, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", fpga.PUBLISHED)
def test_the_default_board_is_within_15_percent_of_the_figures_it_was_fitted_to(name):
    assert max(map(abs, fpga.errors({name: fpga.compiled(name)}, Board()))) < 0.15
