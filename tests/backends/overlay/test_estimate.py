"""The cycle model, on networks whose cycles can be counted by hand."""

import pytest

from benchmarks import fpga
from duolane.backends.overlay.compiler.pipeline import compile_network
from duolane.backends.overlay.design import Board, Design
from duolane.backends.overlay.estimate import estimate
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


@pytest.mark.slow
@pytest.mark.parametrize("name", fpga.PUBLISHED)
def test_the_default_board_is_within_15_percent_of_the_figures_it_was_fitted_to(name):
    assert max(map(abs, fpga.errors({name: fpga.compiled(name)}, Board()))) < 0.15
