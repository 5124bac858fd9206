"""What `duolane fpga` prints. A model's names are untrusted, so all go through `plain`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType, group

from duolane.backends.graph.partition import Partition, summarize
from duolane.backends.overlay.design import Design, OverlaySetup, Schedule
from duolane.backends.overlay.estimate import Estimate, RingCost
from duolane.backends.overlay.isa import Instruction, MapView, Unit, prerequisites
from duolane.backends.overlay.program import Program
from duolane.server.cli.inspect_text import new_table, plain, size_text

if TYPE_CHECKING:
    from duolane.backends.overlay.ring_check import Comparison


def caveat(engines: int) -> str:
    subject = "one engine" if engines == 1 else "engines that each have their own card memory"
    return (
        f"This is an estimate, for {subject}, without the host's layers or the transfers to the "
        "card. The overlay has never been synthesised or run on a board."
    )


@group()
def heading(setup: OverlaySetup, divided: Partition) -> Iterator[RenderableType]:
    yield f"Overlay: {setup.design}, scheduled for {setup.schedule}"
    first = divided.parts[0].graph
    for name in first.inputs:
        yield plain(f"Input: {name}, {'x'.join(map(str, first.shape(name)))}")


@group()
def listing(programs: Sequence[Program]) -> Iterator[RenderableType]:
    for number, program in enumerate(programs, start=1):
        table = new_table("#", "Unit", "Waits for", "Reads", "Writes", "Window", "Layer")
        for index, needed in enumerate(prerequisites(program.stream)):
            instruction, step = program.stream[index], program.steps[index % len(program.steps)]
            unit = instruction.unit
            operands = (view for view in (instruction.source, instruction.other) if view.size)
            table.add_row(
                str(index),
                unit.name.lower(),
                " ".join(map(str, needed)),
                " + ".join(_place(view, unit == Unit.DOWNLOAD) for view in operands),
                _place(instruction.target, unit == Unit.UPLOAD),
                _window(instruction, program.design),
                plain(step.layer),
            )
        yield ""
        yield plain(
            f"Program {number} of {len(programs)}: {len(program.stream)} instructions, "
            f"{size_text(len(program.weights))} of weights, "
            f"{size_text(program.chip_bytes)} on chip",
            "bold",
        )
        yield table


@group()
def estimate(found: Estimate, schedule: Schedule) -> Iterator[RenderableType]:
    board = found.board
    table = new_table("Layer", "Unit", numbers=["Instructions", "Cycles", "us", "Array use"])
    for cost in found.layers:
        table.add_row(
            plain(cost.layer),
            cost.unit.name.lower(),
            str(cost.instructions),
            f"{cost.cycles:,.0f}",
            f"{cost.cycles / board.clock_mhz:,.1f}",
            "" if cost.array_use is None else f"{cost.array_use:.0%}",
        )
    yield f"Board: {board.clock_mhz:g} MHz, {board.bandwidth_gbps:g} GB/s"
    yield ""
    yield table
    yield ""
    yield f"Latency: {found.latency_ms:,.3f} ms, {found.latency_cycles:,.0f} cycles"
    yield f"Rate: {found.images_per_s:,.1f} images/s, one every {found.period_cycles:,.0f} cycles"
    if schedule == "rate":
        yield "  That takes several images in each run. A server runs a single one as for latency."
    yield f"Array use: {found.array_use:.0%}"


@group()
def ring(cost: RingCost, found: Estimate, alone: Estimate) -> Iterator[RenderableType]:
    board = found.board
    convolutions = len({each.layer for each in found.layers if each.array_use is not None})
    yield ""
    yield (
        f"Ring, estimated: {cost.engines} engines, with links of {board.link_gbits:g} Gbit/s "
        f"and {board.link_latency_us:g} us. The figures above are for the whole ring."
    )
    yield (
        f"Split: {cost.split_layers} of {convolutions} convolutions, those that gain from it. "
        "Every engine runs the other layers whole."
    )
    yield f"Traffic: {size_text(round(cost.link_bytes))} on each link, for each image"
    yield f"Waiting for the ring: {cost.cycles / board.clock_mhz / 1000:,.3f} ms for each image"
    yield (
        f"Speed-up: {alone.latency_cycles / found.latency_cycles:.2f}, "
        f"over one engine's latency of {alone.latency_ms:,.3f} ms"
    )


@group()
def shares(
    design: Design, engines: int, device: str, channels: Mapping[str, Sequence[int]]
) -> Iterator[RenderableType]:
    yield plain(f"Ring: {engines} engines, each with {design}, on {device}")
    table = new_table("Split layer", "Input channels of each engine")
    for layer, counts in channels.items():
        table.add_row(plain(layer), " + ".join(map(str, counts)))
    yield table


@group()
def comparisons(found: Sequence["Comparison"]) -> Iterator[RenderableType]:
    total = sum(each.compared_bytes for each in found)
    differences = {
        "the reference": [each.unlike_reference for each in found],
        "one engine": [e.unlike_one_engine for e in found if e.unlike_one_engine is not None],
    }
    for other, counts in differences.items():
        if counts:
            yield f"Against {other}: {sum(counts):,} of {total:,} bytes differ"


@group()
def host_nodes(divided: Partition) -> Iterator[RenderableType]:
    yield ""
    yield "On the host:" if divided.reasons else "No node is left to the host."
    for line in summarize(divided.reasons):
        yield plain(f"  {line}")


def _place(view: MapView, on_card: bool) -> str:
    return f"{'x'.join(map(str, view.shape))}@{'card:' * on_card}{view.address:x}"


def _window(instruction: Instruction, design: Design) -> str:
    y, x = instruction.y, instruction.x
    columns = x.taps * instruction.run // instruction.source.channels
    strides = f"/{y.stride}" if y.stride == x.stride else f"/{y.stride}x{x.stride}"
    window = f"{y.taps}x{columns}{strides.removesuffix('/1')}"
    if array := instruction.array(design):
        return f"{window} in {instruction.words_per_window(array.rows)}"
    return f"{window} {instruction.reduction.name.lower()}" if instruction.unit == Unit.POOL else ""
