"""`duolane fpga`: the overlay's source, a model's instructions, and their estimated speed."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option, Typer

from duolane.backends.overlay.design import MOST_ENGINES, Board, OverlaySetup
from duolane.models.errors import SetupError
from duolane.server.config import read_settings

if TYPE_CHECKING:
    from rich.console import RenderableType

    from duolane.backends.graph.ir import Graph
    from duolane.backends.graph.partition import Partition
    from duolane.backends.overlay.backend import OverlayBackend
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
Engines = Annotated[
    int, Option(min=1, max=MOST_ENGINES, help="Engines in a ring, which share convolutions.")
]


@fpga.command()
def export(
    folder: Annotated[Path, Argument(file_okay=False, help="Where to write.")] = Path("overlay"),
    vendor: Annotated[Literal["intel", "xilinx"], Option(help="Whose tools build it.")] = "intel",
    array: Array = None,
    memory_kib: Memory = None,
    engines: Engines = 1,
    build_on: Annotated[
        str | None,
        Option(help="Also build overlay.bin on this OpenCL device, such as 'emulation' or 'cpu'."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
) -> None:
    """Write the engine's OpenCL source, and the vendor's command that builds it."""
    from duolane.backends.overlay.export import SOURCE_FILE, build_script, check_flags
    from duolane.backends.overlay.source import engine_source

    if engines > 1 and vendor != "intel":
        raise SetupError("A ring needs Intel's channels, which Xilinx's tools lack.")
    setup = _setup(array, memory_kib, None)
    files = {
        SOURCE_FILE: engine_source(setup.design, engines).encode(),
        "build.sh": build_script(setup.design, vendor, engines).encode(),
    }
    for name, content in files.items():
        if not force and (path := folder / name).is_file() and path.read_bytes() != content:
            raise SetupError(f"{path} exists, with other content. Give --force to replace it.")
    if build_on:
        with _backend(setup, build_on) as (backend, _):
            files["overlay.bin"] = backend.compile_engine(engines)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (folder / "build.sh").chmod(0o755)
    except OSError as error:
        raise SetupError(
            f"{error.filename or folder} cannot be written: {error.strerror}."
        ) from error
    each = f"a ring of {engines} engines, each with " if engines > 1 else ""
    print(f"Wrote {', '.join(files)} in {folder}, for {each}{setup.design}.")
    print(f"To build for a board: {folder / 'build.sh'} BOARD. This has never been tried.")
    if build_on and engines > 1:
        where = shlex.join(("--device", build_on, "--binary", str(folder / "overlay.bin")))
        print(f"To check: duolane fpga check {where} {check_flags(setup.design, engines)}")
    elif build_on:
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
    divided, names = _divide(model, setup, shape or (), host_node or ())
    programs = _compile(divided, names, setup)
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
    engines: Engines = 1,
    link_gbits: Annotated[
        float, Option(help="Gigabits a second from each engine of a ring to the next.")
    ] = Board().link_gbits,
    link_latency_us: Annotated[float, Option(help="Of each such link.")] = Board().link_latency_us,
    shape: Shape = None,
    host_node: HostNode = None,
) -> None:
    """Estimate a model's cycles, latency, images/s and use of the array, layer by layer."""
    from duolane.backends.overlay import estimate as cycles
    from duolane.server.cli import fpga_text as text

    for flag, value, least in (
        ("--clock-mhz", clock_mhz, 0.001),
        ("--bandwidth-gbps", bandwidth_gbps, 0.001),
        ("--link-gbits", link_gbits, 0.001),
        ("--link-latency-us", link_latency_us, 0),
    ):
        if not least <= value <= 1e6:
            raise SetupError(f"{flag} is {value:g}. Give a number from {least} to 1000000.")
    board = Board(clock_mhz, bandwidth_gbps, link_gbits, link_latency_us)
    setup = _setup(array, memory_kib, schedule)
    divided, names = _divide(model, setup, shape or (), host_node or ())
    alone = cycles.estimate(_compile(divided, names, setup), setup.schedule, board)
    _show(text.heading(setup, divided))
    if engines == 1:
        _show(text.estimate(alone, setup.schedule))
    else:
        ring = (setup.design, setup.schedule, engines, board)
        programs = [cycles.ring_program(part, *ring).relabelled(names) for part in _parts(divided)]
        found = cycles.estimate(programs, setup.schedule, board)
        _show(text.estimate(found, setup.schedule))
        _show(text.ring(cycles.ring_cost(programs, board), found, alone))
    _show(text.host_nodes(divided), text.caveat(engines))


@fpga.command()
def check(
    model: Annotated[
        Path | None,
        Argument(exists=True, dir_okay=False, help="An INT8 ONNX file. By default, one layer."),
    ] = None,
    engines: Annotated[int, Option(min=2, max=MOST_ENGINES, help="Engines in the ring.")] = 2,
    device: Annotated[
        str | None,
        Option(help="Part of an OpenCL device's name.", show_default="an accelerator"),
    ] = None,
    binary: Annotated[
        Path | None,
        Option(help="A prebuilt ring, which is compared only with the reference."),
    ] = None,
    array: Array = None,
    memory_kib: Memory = None,
    shape: Shape = None,
    host_node: HostNode = None,
) -> None:
    """Run a ring of engines, and compare its bytes with one engine's and the reference's."""
    from duolane.backends.overlay.compiler.lowering import lower
    from duolane.backends.overlay.ring_check import RingCheck, sample_layer
    from duolane.server.cli import fpga_text as text

    setup = replace(_setup(array, memory_kib, None), binary=binary)
    networks = [sample_layer(setup.design, engines)]
    names: Mapping[str, str] = {}
    if model:
        divided, names = _divide(model, setup, shape or (), host_node or ())
        networks = [lower(part, setup.design).network for part in _parts(divided)]
    checks = [RingCheck(network, setup.design, engines) for network in networks]
    shares = {names.get(k, k): counts for each in checks for k, counts in each.shares().items()}
    if not shares:
        raise SetupError(
            f"No convolution has enough input channels to split over {engines} arrays of "
            f"{setup.design.rows} rows, so the ring would do nothing. Give a smaller --array."
        )
    with _backend(setup, device) as (backend, device_name):
        ring, alone = backend.start_ring(engines)
        _show(text.shares(setup.design, engines, device_name, shares))
        found = [each.run(ring, alone) for each in checks]
    _show(text.comparisons(found))
    if any(each.unlike_reference or each.unlike_one_engine for each in found):
        raise Exit(1)


def _setup(array: str | None, memory_kib: int | None, schedule: str | None) -> OverlaySetup:
    """The overlay's setup. Options that are not given come from the environment, as for `serve`."""
    settings = read_settings()
    return OverlaySetup.of(
        settings.overlay_array if array is None else array,
        settings.overlay_memory_kib if memory_kib is None else memory_kib,
        schedule or settings.overlay_schedule,
    )


@contextmanager
def _backend(setup: OverlaySetup, wanted: str | None) -> Iterator[tuple["OverlayBackend", str]]:
    """The overlay on the wanted device, and that device's name."""
    import tempfile

    from duolane.backends.catalog import OVERLAY, Catalog
    from duolane.backends.overlay.survey import choose_overlay

    with tempfile.TemporaryDirectory() as cache:
        # Given a binary, the catalog would load it as one engine, and refuse a ring.
        survey = Catalog(1, Path(cache), replace(setup, binary=None)).survey(OVERLAY, wanted)
        if setup.binary:
            survey = choose_overlay(survey.found, (), wanted, has_binary=True)
        if not survey.chosen:
            raise SetupError(" ".join(survey.notes))
        from duolane.backends.overlay.backend import OverlayBackend

        yield OverlayBackend(survey.chosen[0], setup, Path(cache)), survey.chosen[0].name


def _divide(
    file: Path, setup: OverlaySetup, shapes: Sequence[str], host_nodes: Sequence[str]
) -> tuple["Partition", Mapping[str, str]]:
    """The model's parts, and the names of its nodes by their results."""
    import tempfile

    from duolane.backends.graph.exporter import pinned_nodes
    from duolane.backends.graph.importer import import_model
    from duolane.backends.overlay.compiler.partition import divide_graph
    from duolane.models.onnx_file import describe_model, read_whole_model
    from duolane.models.processing.synthetic import guess_shapes
    from duolane.server.cli.inspect import as_served, parse_shapes

    with tempfile.TemporaryDirectory() as scratch:
        model = read_whole_model(as_served(file, Path(scratch)))
    spec = describe_model(model)
    graph = import_model(model, next(guess_shapes(spec, parse_shapes(shapes, spec))))
    divided = divide_graph(graph, setup.design, pinned_nodes(model, host_nodes))
    return divided, {node.output[0]: node.name for node in model.graph.node if node.name}


def _parts(divided: "Partition") -> list["Graph"]:
    return [part.graph for part in divided.parts if part.on_device]


def _compile(
    divided: "Partition", names: Mapping[str, str], setup: OverlaySetup
) -> list["Program"]:
    from duolane.backends.overlay.compiler.pipeline import compile_part

    compiled = (compile_part(part, setup.design, setup.schedule) for part in _parts(divided))
    return [executable.program.relabelled(names) for executable in compiled]


def _show(*pieces: "RenderableType") -> None:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # so that each instruction stays on one line
    for piece in pieces:
        console.print(piece)
