"""What `duolane fpga` prints. A model's names are untrusted, so all go through `plain`."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType, group

from duolane.backends.graph.partition import Partition, summarize
from duolane.backends.overlay.design import Design, OverlaySetup, Schedule
from duolane.backends.overlay.estimate import Estimate
from duolane.backends.overlay.isa import Instruction, MapView, Unit, prerequisites
from duolane.backends.overlay.program import Program
from duolane.server.cli.inspect_text import new_table, plain, size_text

CAVEAT = (
    "This is an estimate, for one engine, without the host's layers or the transfers to the card. "
    "The overlay has never been synthesised or run on a board."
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
