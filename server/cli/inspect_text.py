"""What `duolane inspect` prints. A model's names are untrusted, so all go through `plain`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import RenderableType, group
from rich.table import Column, Table
from rich.text import Text

from duolane.backends.base import BuildReport, Device
from duolane.backends.inspection.stages import DeviceStage, HostStage, KernelRun
from duolane.backends.inspection.verification import Check
from duolane.models.spec import Shape, Tensors

_NAMES_FOR_A_REASON = 8


@group()
def heading(device: Device, inputs: Tensors) -> Iterator[RenderableType]:
    yield plain(f"Device: {device.name} ({device.driver})")
    for name, tensor in inputs.items():
        yield plain(f"Input: {name}, {tensor.dtype} {_shape(tensor.shape)}")


def all_on_host(reason: str) -> Text:
    return plain(f"ONNX Runtime would run the whole model. {reason}")


@group()
def plan(
    report: BuildReport, stages: Sequence[DeviceStage | HostStage]
) -> Iterator[RenderableType]:
    for number, stage in enumerate(stages, start=1):
        yield ""
        title, table = _on_device(stage) if isinstance(stage, DeviceStage) else _on_host(stage)
        yield plain(f"Stage {number} of {len(stages)}, {title}", "bold")
        yield table
    on_device = [stage for stage in stages if isinstance(stage, DeviceStage)]
    flops = sum(stage.tiles * run.flops for stage in on_device for run in stage.kernels)
    yield ""
    yield f"Nodes: {report.nodes_on_device} on the device, {report.nodes_on_host} on the host"
    yield f"Kernels: {report.kernels}, performing {flops / 1e6:,.2f} MFLOP"
    for dot in dict.fromkeys(stage.dot for stage in on_device if stage.dot):
        yield f"INT8 dot products: {dot}"
    weights = size_text(sum(stage.weight_bytes for stage in on_device))
    yield f"Memory: {size_text(report.activation_bytes)} of activations, {weights} of weights"
    if total_ns := sum(map(_time_ns, stages)):
        yield f"Time: {total_ns / 1e6:,.3f} ms, without copying inputs and outputs"


@group()
def verification(checks: Sequence[Check]) -> Iterator[RenderableType]:
    table = new_table("Tensor", "Operators", numbers=["Error"])
    for check in checks:
        operators = _chain(check.operators) or "(output, as served)"
        table.add_row(plain(check.tensor), plain(operators), f"{check.error:.1e}")
    yield ""
    yield Text("Against ONNX Runtime, as a share of each tensor's largest value", "bold")
    yield table
    yield ""
    last = checks[-1]
    if not last.difference:
        yield "Every layer and output agrees with ONNX Runtime."
    elif last.operators:
        layer = f"{last.tensor} ({_chain(last.operators)})"
        yield plain(f"The first layer that differs is {layer}: {last.difference}.", "bold red")
    else:
        yield plain(f"Each layer agrees, but as served, {last.difference}.", "bold red")


def _on_device(stage: DeviceStage) -> tuple[str, Table]:
    timed = any(run.time_ns is not None for run in stage.kernels)
    numbers = ["MFLOP", "ms", "GFLOP/s"] if timed else ["MFLOP"]
    low = any("int8" in run.types or "float16" in run.types for run in stage.kernels)
    headings = ("Layer", "Operators", "Type") if low else ("Layer", "Operators")
    table, layer = new_table(*headings, "Kernel", numbers=numbers), None
    for run in stage.kernels:
        labels = (
            ("", "", "") if run.layer == layer else (run.layer, _chain(run.operators), run.types)
        )
        layer, template = run.layer, run.kernel.rpartition("_")[0]
        table.add_row(*map(plain, labels[: len(headings)]), template, *_figures(run))
    tiles = (
        f", for each of {stage.tiles} tiles of {_shape(stage.tile_shape)}"
        if stage.tile_shape
        else ""
    )
    return f"on the device in {size_text(stage.activation_bytes)}{tiles}", table


def _figures(run: KernelRun) -> list[str]:
    work = f"{run.flops / 1e6:,.2f}" if run.flops else ""
    if run.time_ns is None:
        return [work]
    speed = f"{run.flops / run.time_ns:,.1f}" if run.flops and run.time_ns else ""
    return [work, f"{run.time_ns / 1e6:,.3f}", speed]


def _on_host(stage: HostStage) -> tuple[str, Table]:
    names = defaultdict(list)
    for node in stage.nodes:
        names[node.reason].append(node.name)
    table = new_table("Why", "Nodes")
    for reason, nodes in names.items():
        hidden = len(nodes) - _NAMES_FOR_A_REASON
        shown = ", ".join(nodes[:_NAMES_FOR_A_REASON]) + (
            f" and {hidden} more" if hidden > 0 else ""
        )
        table.add_row(plain(reason), plain(shown))
    time = "" if stage.time_ns is None else f", in {stage.time_ns / 1e6:,.3f} ms"
    return f"on the host with ONNX Runtime{time}", table


def _time_ns(stage: DeviceStage | HostStage) -> float:
    if isinstance(stage, HostStage):
        return stage.time_ns or 0
    return stage.tiles * sum(run.time_ns or 0 for run in stage.kernels)


def new_table(*labels: str, numbers: Sequence[str] = ()) -> Table:
    return Table(
        *(Column(label, overflow="fold") for label in labels),
        *(Column(label, justify="right", no_wrap=True) for label in numbers),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )


def plain(text: str, style: str = "") -> Text:
    """Text that is not read as markup, with control characters escaped for the terminal."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def _chain(operators: Sequence[str]) -> str:
    # The type says what a layer's Q and DQ nodes would.
    named = [op for op in operators if op not in ("QuantizeLinear", "DequantizeLinear")]
    return "+".join(named or operators).replace("Normalization", "Norm")


def _shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def size_text(size_bytes: int) -> str:
    return (
        f"{size_bytes / 2**20:,.1f} MiB" if size_bytes >> 20 else f"{size_bytes / 2**10:,.1f} KiB"
    )
