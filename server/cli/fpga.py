"""`duolane fpga`: the overlay's source, a model's instructions, and their estimated speed."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from duolane.backends.overlay.design import Board, OverlaySetup
from duolane.models.errors import SetupError
from duolane.server.config import read_settings

if TYPE_CHECKING:
    from rich.console import RenderableType

    from duolane.backends.graph.partition import Partition
    from duolane.backends.overlay.program import Program

fpga = Typer(help="Work with the overlay, the fixed INT8 engine for FPGAs.", no_args_is_help=True)

Model = Annotated[Path, Argument(exists=True, dir_okay=False, help="An INT8 ONNX file.")]
Array = Annotated[str | None, Option(help="Rows and columns.", show_default="96x32")]
Memory = Annotated[int | None, Option(help="On-chip memory.", show_default="9216")]
Schedule = Annotated[
    Literal["latency", "rate"] | None,
    Option(help="The lowest latency, or the highest rate.", show_default="latency"),
]
Shape = Annotated[
    list[str] | None, Option(help="For variable inputs: 1x3x224x224, or NAME=1x3x224x224 for one.")
]
HostNode = Annotated[
    list[str] | None, Option(help="A node to leave to the host. Repeat it for more.")
]


@fpga.command()
def export(
    folder: Annotated[Path, Argument(file_okay=False, help="Where to write.")] = Path("overlay"),
    vendor: Annotated[Literal["intel", "xilinx"], Option(help="Whose tools build it.")] = "intel",
    array: Array = None,
    memory_kib: Memory = None,
    build_on: Annotated[
        str | None,
        Option(help="Also build overlay.bin on this OpenCL device, such as 'emulation' or 'cpu'."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
) -> None:
    """Write the engine's OpenCL source, and the vendor's command that builds it."""
    from duolane.backends.overlay.export import SOURCE_FILE, build_script
    from duolane.backends.overlay.source import engine_source

    setup = _setup(array, memory_kib, None)
    files = {
        SOURCE_FILE: engine_source(setup.design).encode(),
        "build.sh": build_script(setup.design, vendor).encode(),
    }
    for name, content in files.items():
        if not force and (path := folder / name).is_file() and path.read_bytes() != content:
            raise SetupError(f"{path} exists, with other content. Give --force to replace it.")
    if build_on:
        files["overlay.bin"] = _build(setup, build_on)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (folder / "build.sh").chmod(0o755)
    except OSError as error:
        raise SetupError(
            f"{error.filename or folder} cannot be written: {error.strerror}."
        ) from error
    print(f"Wrote {', '.join(files)} in {folder}, for {setup.design}.")
    print(f"To build for a board: {folder / 'build.sh'} BOARD. This has never been tried.")
    if build_on:
        flags = ("--overlay-device", build_on, "--overlay-binary", str(folder / "overlay.bin"))
        print(f"To serve: duolane serve {shlex.join(flags)} {setup.design.flags}")


@fpga.command("compile")
def compile_(
    model: Model,
    array: Array = None,
    memory_kib: Memory = None,
    schedule: Schedule = None,
    shape: Shape = None,
    host_node: HostNode = None,
) -> None:
    """List a model's instructions, and the nodes that are left to the host."""
    from duolane.server.cli import fpga_text as text

    setup = _setup(array, memory_kib, schedule)
    divided, programs = _compile(model, setup, shape or (), host_node or ())
    _show(text.heading(setup, divided), text.listing(programs), text.host_nodes(divided))


@fpga.command()
def estimate(
    model: Model,
    array: Array = None,
    memory_kib: Memory = None,
    schedule: Schedule = None,
    clock_mhz: Annotated[float, Option(help="Of the whole engine.")] = Board().clock_mhz,
    bandwidth_gbps: Annotated[
        float, Option(help="Gigabytes a second from the card's memory. The default is fitted.")
    ] = Board().bandwidth_gbps,
    shape: Shape = None,
    host_node: HostNode = None,
) -> None:
    """Estimate a model's cycles, latency, images/s and use of the array, layer by layer."""
    from duolane.backends.overlay import estimate as cycles
    from duolane.server.cli import fpga_text as text

    for flag, value in (("--clock-mhz", clock_mhz), ("--bandwidth-gbps", bandwidth_gbps)):
        if not 0.001 <= value <= 1e6:
            raise SetupError(f"{flag} is {value:g}. Give a number from 0.001 to 1000000.")
    setup = _setup(array, memory_kib, schedule)
    divided, programs = _compile(model, setup, shape or (), host_node or ())
    found = cycles.estimate(programs, setup.schedule, Board(clock_mhz, bandwidth_gbps))
    _show(
        text.heading(setup, divided),
        text.estimate(found, setup.schedule),
        text.host_nodes(divided),
        text.CAVEAT,
    )


def _setup(array: str | None, memory_kib: int | None, schedule: str | None) -> OverlaySetup:
    """The overlay's setup. Options that are not given come from the environment, as for `serve`."""
    settings = read_settings()
    return OverlaySetup.of(
        settings.overlay_array if array is None else array,
        settings.overlay_memory_kib if memory_kib is None else memory_kib,
        schedule or settings.overlay_schedule,
    )


def _build(setup: OverlaySetup, wanted: str) -> bytes:
    import tempfile

    from duolane.backends.catalog import OVERLAY, Catalog

    with tempfile.TemporaryDirectory() as cache:
        survey = Catalog(1, Path(cache), setup).survey(OVERLAY, wanted)
        if not survey.chosen:
            raise SetupError(" ".join(survey.notes))
        from duolane.backends.overlay.backend import OverlayBackend

        return OverlayBackend(survey.chosen[0], setup, Path(cache)).compile_engine()


def _compile(
    file: Path, setup: OverlaySetup, shapes: Sequence[str], host_nodes: Sequence[str]
) -> tuple["Partition", list["Program"]]:
    import tempfile

    from duolane.backends.graph.exporter import pinned_nodes
    from duolane.backends.graph.importer import import_model
    from duolane.backends.overlay.compiler.partition import divide_graph
    from duolane.backends.overlay.compiler.pipeline import compile_part
    from duolane.models.onnx_file import describe_model, read_whole_model
    from duolane.models.processing.synthetic import guess_shapes
    from duolane.server.cli.inspect import as_served, parse_shapes

    with tempfile.TemporaryDirectory() as scratch:
        model = read_whole_model(as_served(file, Path(scratch)))
    spec = describe_model(model)
    graph = import_model(model, next(guess_shapes(spec, parse_shapes(shapes, spec))))
    divided = divide_graph(graph, setup.design, pinned_nodes(model, host_nodes))
    parts = (part.graph for part in divided.parts if part.on_device)
    programs = (compile_part(part, setup.design, setup.schedule).program for part in parts)
    names = {node.output[0]: node.name for node in model.graph.node if node.name}
    return divided, [program.relabelled(names) for program in programs]


def _show(*pieces: "RenderableType") -> None:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # so that each instruction stays on one line
    for piece in pieces:
        console.print(piece)
