"""`duolane quantize`: gives a served model a variant, or writes one for a local file."""

import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import quote

from typer import Argument, Option

from duolane.models.errors import BadInput
from duolane.models.names import check_name
from duolane.server.cli.remote import LOCAL, CaFile, Key, Remote, Url

if TYPE_CHECKING:
    from duolane.models.quantize.report import Order, Report
    from duolane.server.build.messages import Tell

POLL_S = 0.25


def quantize(
    model: Annotated[str, Argument(help="A model's name on the server, or a local .onnx file.")],
    samples: Annotated[
        list[Path] | None,
        Argument(
            help="Images, files with a text on each line, a zip or folder, or a .npz or .npy. A "
            "language model needs none."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Where to write the variant. A local file needs it."),
    ] = None,
    precision: Annotated[Literal["int8", "fp16"], Option(help="Of the variant.")] = "int8",
    min_agreement: Annotated[
        float | None, Option(min=0, max=1, help="The least top-1 agreement with FP32.")
    ] = None,
    min_cosine: Annotated[
        float | None, Option(min=0, max=1, help="The least mean cosine with FP32's embeddings.")
    ] = None,
    max_error: Annotated[
        float | None, Option(min=0, help="The largest relative error of an output.")
    ] = None,
    version: Annotated[str | None, Option(help="A version or alias on the server.")] = None,
    config: Annotated[Path | None, Option(help="For a local file: its JSON config.")] = None,
    image: Annotated[
        str | None, Option(help="For a local file: how it takes pictures, such as imagenet.")
    ] = None,
    tokenizer: Annotated[Path | None, Option(help="For a local file: its tokenizer.json.")] = None,
    url: Url = LOCAL,
    key: Key = None,
    ca_file: CaFile = None,
) -> None:
    """Make an INT8 or FP16 variant from 8 to 1,000 unlabelled samples, and tell what it costs."""
    from pydantic import ValidationError

    from duolane.models.quantize.report import Floor, Order

    try:
        floor = Floor(min_agreement=min_agreement, min_cosine=min_cosine, max_error=max_error)
    except ValidationError as error:
        raise BadInput(
            "--min-agreement, --min-cosine and --max-error must be finite numbers."
        ) from error
    is_local = "/" in model or (model.lower().endswith(".onnx") and Path(model).exists())
    if is_local and (version or not output):
        raise BadInput("For a local file, give -o FILE, and leave --version out.")
    if not is_local and (config or image or tokenizer):
        raise BadInput(
            f"--config, --image and --tokenizer are for a local file, and there is none at {model}."
        )
    if output and not output.parent.is_dir():  # before minutes are spent
        raise BadInput(f"There is no folder {output.parent} to write {output.name} in.")
    if output and is_local and output.resolve() == Path(model).resolve():
        raise BadInput("-o names the original. Choose another file.")

    try:
        with tempfile.TemporaryDirectory() as scratch, _progress_bar() as tell:
            paths = enumerate(samples or ())
            files = [_as_file(path, Path(scratch, f"{i}.zip")) for i, path in paths]
            order = Order(precision, floor, Path(scratch), files)
            if is_local:
                from duolane.server.cli.quantize_file import quantize_file, read_config

                assert output
                settings = read_config(config, image)
                report = quantize_file(Path(model), settings, tokenizer, order, output, tell)
            else:
                with Remote(url, key, ca_file) as remote:
                    report = _quantize_served(remote, model, version, order, output, tell)
    except OSError as error:
        raise BadInput(f"{error.filename or model}: {error.strerror}.") from error
    _print_report(report)
    if output:
        print(f"Wrote {output}.")
    if not is_local:
        auto = ", or with ?precision=auto when a deadline needs it" if report.suits_auto else ""
        how = f"?precision={report.precision}{auto}"
        if report.tokens:
            how = f'"precision": "{report.precision}" in a request'
        print(f"{model} serves it with {how}.")


def _as_file(path: Path, archive: Path) -> tuple[str, Path]:
    if not path.is_dir():
        return path.name, path
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
        for file in path.rglob("*"):
            if file.is_file():
                zipped.write(file, file.relative_to(path))
    return path.resolve().name, archive


def _quantize_served(
    remote: Remote,
    name: str,
    version: str | None,
    order: "Order",
    output: Path | None,
    tell: "Tell",
) -> "Report":
    from duolane.models.quantize.report import Report
    from duolane.server.build.messages import Progress

    check_name(name)
    path = f"/models/{name}" + (f"/versions/{quote(version, safe='')}" if version else "")
    which = {"precision": order.precision}
    options = which | {"wait": "none"} | order.floor.model_dump(exclude_none=True)
    remote.check_upload(name)
    with ExitStack() as stack:
        tell(Progress("sending the samples", 0))
        files = [("samples", (n, stack.enter_context(p.open("rb")))) for n, p in order.samples]
        variant = remote.ask("POST", f"{path}/quantize", files=files, params=options).json()
        path = f"/models/{name}/versions/{variant['version']}"
        while progress := variant.get("progress"):
            tell(Progress(progress["step"], progress["share"]))
            time.sleep(POLL_S)
            variant = remote.ask("GET", f"{path}/quantize", params=which).json()
        if variant["state"] != "ready":
            raise BadInput(variant.get("reason") or f"The version is {variant['state']}.")
        if output:
            output.write_bytes(remote.ask("GET", f"{path}/file", params=which).content)
    return Report.model_validate(variant["report"])


@contextmanager
def _progress_bar() -> Iterator["Tell"]:
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    with bars.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda progress: bar.update(task, description=progress.step, completed=progress.share)


def _print_report(report: "Report") -> None:
    quantized = report.layers - len(report.float_layers)
    rows = {"Layers": f"{quantized} of {report.layers} in {report.precision}"}
    rows["Samples"] = f"{report.samples}, of which {report.held_out} were held out to judge by"
    if report.tokens:
        whose = "Duolane's built-in English text" if report.built_in_text else "your texts"
        rows["Samples"] = f"{report.tokens} tokens of {whose}"
    if report.perplexity and report.original_perplexity:
        before, change = report.original_perplexity, report.perplexity / report.original_perplexity
        rows["Perplexity"] = f"{report.perplexity:.5g}, from {before:.5g} ({change - 1:+.2%})"
    if report.skipped_count:
        rows["Passed over"] = f"{report.skipped_count} of the files: {report.skipped_files!r:.200}"
    # These are what the floor's own measure ranked, and a cosine moves by far less than an error.
    measure, form = ("error", "6.2%") if report.min_cosine is None else ("1 - cosine", ".6f")
    if report.method:
        errors = report.error_by_method.items()
        tried = (f"{method}: {format(error, form).strip()}" for method, error in errors)
        rows["Ranges"] = f"by {report.method} ({measure} by {', '.join(tried)})"
    if report.cosine is not None:
        floor = "" if report.min_cosine is None else f" (floor {report.min_cosine:g})"
        rows["Cosine"] = f"{report.cosine:.4f}{floor}"
    if report.top1_agreement is not None:
        floor = "" if report.min_agreement is None else f" (floor {report.min_agreement:.1%})"
        label = "Next-token agreement" if report.tokens else "Top-1 agreement"
        rows[label] = f"{report.top1_agreement:.1%}{floor}"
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
        print(f"When only this layer is quantized ({measure}):")
    for layer in report.worst_layers:
        kept = ", left in float" if layer.in_float else ""
        print(f"  {layer.error:{form}}  {layer.name!r} ({layer.op}{kept})")
    for warning in report.warnings:
        print(f"Warning: {warning}")
