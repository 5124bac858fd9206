"""A quantization's progress and report, for a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from duolane.models.quantize.report import Report
from duolane.server.build.messages import Tell


@contextmanager
def showing_progress() -> Iterator[Tell]:
    console = Console(stderr=True)
    with bars.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda progress: bar.update(task, description=progress.step, completed=progress.share)


def print_report(report: Report) -> None:
    quantized = report.layers - len(report.float_layers)
    rows = {"Layers": f"{quantized} of {report.layers} in {report.precision}"}
    rows["Samples"] = f"{report.samples}, of which {report.held_out} were held out to judge by"
    if report.method:
        tried = (f"{method} {error:.2%}" for method, error in report.error_by_method.items())
        rows["Ranges"] = f"by {report.method} (error: {', '.join(tried)})"
    if report.top1_agreement is not None:
        floor = "" if report.min_agreement is None else f" (floor {report.min_agreement:.1%})"
        rows["Top-1 agreement"] = f"{report.top1_agreement:.1%}{floor}"
    limit = "" if report.max_error is None else f" (limit {report.max_error:.2%})"
    rows["Output error"] = f"{report.output_error:.2%}{limit}"
    rows["Size"] = f"{report.size_bytes / 1e6:.3g} MB, from {report.original_size_bytes / 1e6:.3g}"
    for lane, speed in report.speed.items():
        times = f"{speed.ms:.3g} ms, from {speed.original_ms:.3g}"
        rows[f"Speed, {lane}"] = f"{speed.speedup:.2f}x: {times}"
    width = max(map(len, rows))
    for label, text in rows.items():
        print(f"{label:{width}}  {text}")
    if report.worst_layers:
        print("The output error when only this layer is quantized:")
    for layer in report.worst_layers:
        kept = ", left in float" if layer.in_float else ""
        print(f"  {layer.error:6.2%}  {layer.name!r} ({layer.op}{kept})")
    for warning in report.warnings:
        print(f"Warning: {warning}")
