"""`duolane inspect`: what the OpenCL engine makes of a model."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from duolane.models.errors import BadInput, SetupError, UnsupportedModel
from duolane.models.spec import ModelSpec, Shapes, Tensors
from duolane.server.config import read_settings

_SHAPE = re.compile(r"(?:(?P<name>.+)=)?(?P<sizes>[1-9]\d{0,8}(?:[x,][1-9]\d{0,8})*)")


def inspect(
    file: Annotated[Path, Argument(exists=True, dir_okay=False, help="An ONNX file.")],
    profile: Annotated[bool, Option("--profile", help="Times each kernel.")] = False,
    verify: Annotated[
        bool, Option("--verify", help="Names the first layer that differs from ONNX Runtime.")
    ] = False,
    shape: Annotated[
        list[str] | None, Option(help="For variable inputs: 1x128, or NAME=1x128 for one.")
    ] = None,
    samples: Annotated[
        Path | None,
        Option("--input", exists=True, dir_okay=False, help="A .npy or .npz. Default: random."),
    ] = None,
    host_node: Annotated[
        list[str] | None, Option(help="A node to leave to ONNX Runtime. Repeat it for more.")
    ] = None,
    opencl_device: Annotated[str | None, Option(help="As for `duolane serve`.")] = None,
    activation_mib: Annotated[int | None, Option(help="As for `duolane serve`.")] = None,
    tune_s: Annotated[float, Option(min=0, help="Time to tune the kernels first.")] = 0,
) -> None:
    """Show a model's compiled plan: what runs where and why, and in how much memory."""
    # Imported here so that the other commands start fast.
    import tempfile

    from rich.console import Console

    from duolane.backends.base import BuildRequest
    from duolane.backends.catalog import OPENCL, Catalog
    from duolane.backends.hybrid import HybridBackend
    from duolane.backends.inspection import built_model, stages, verification
    from duolane.models.onnx_file import describe_model, read_whole_model
    from duolane.server.cli import inspect_text as text

    settings = read_settings(opencl_device=opencl_device, activation_mib=activation_mib)
    budget_bytes = settings.activation_mib and settings.activation_mib << 20
    console = Console(markup=False, emoji=False, highlight=False)

    with tempfile.TemporaryDirectory() as cache:
        file = as_served(file, Path(cache))
        model = read_whole_model(file)
        inputs = _inputs(file, describe_model(model), shape or (), samples, settings.threads)
        shapes = {name: tensor.shape for name, tensor in inputs.items()}
        request = BuildRequest(file, shapes, tuple(host_node or ()), budget_bytes, tune_s)
        survey = Catalog(settings.threads, Path(cache)).survey(OPENCL, settings.opencl_device)
        if not survey.chosen:
            raise SetupError(" ".join(survey.notes))
        backend = HybridBackend(survey.chosen[0], threads=settings.threads, cache_dir=Path(cache))
        console.print(text.heading(survey.chosen[0], inputs))
        try:
            built = built_model.build(backend, request, model)
        except UnsupportedModel as reason:
            console.print(text.all_on_host(str(reason)))
            return
        with closing(built.runner):
            times = stages.profile(built, inputs) if profile else {}
            console.print(text.plan(built.report, list(stages.outline(built, times))))
            if verify:
                checks = verification.verify(built, inputs)
                console.print(text.verification(checks))
                if any(check.difference for check in checks):
                    raise Exit(1)


def as_served(file: Path, scratch: Path) -> Path:
    """The model's file, linked and adapted as the server would do before an engine gets it."""
    from duolane.backends.ort.adapt import adapt
    from duolane.models.config import ModelConfig
    from duolane.models.onnx_file import read_model

    linked = _linked(file, scratch)
    (folder := scratch / "adapted").mkdir()
    return adapt(read_model(linked), linked, ModelConfig(), folder)


def _linked(file: Path, scratch: Path) -> Path:
    """The model with its external data laid out in `scratch`, the only form that engines read."""
    from duolane.models.importers.local import from_onnx
    from duolane.server.build.jobs.link import link
    from duolane.server.build.messages import Link

    companions = {}
    for number, (name, data) in enumerate(from_onnx(file).data.items()):
        alias = scratch / f"{number:064x}"  # named as the store would name it
        alias.symlink_to(data.resolve())
        companions[name] = str(alias)
    if not companions:
        return file
    link(Link(model=str(file), companions=companions, digest="model.onnx"), scratch)
    return scratch / "model.onnx"


def _inputs(
    file: Path, spec: ModelSpec, shapes: Sequence[str], samples: Path | None, threads: int
) -> Tensors:
    """Inputs on which ONNX Runtime has run the model, so that any failure after is the engine's."""
    from duolane.backends.base import load_now
    from duolane.backends.ort.cpu import CpuBackend
    from duolane.models.processing.synthetic import guess_shapes
    from duolane.server.build.jobs.sampling import made_up, uploaded

    if shapes and samples:
        raise BadInput("Give --shape or --input, not both: a file has its own shapes.")
    given = parse_shapes(shapes, spec)
    with closing(load_now(CpuBackend(threads), file)) as runner:
        if samples:
            return uploaded(spec, runner, samples)(0)
        return made_up(spec, runner, guess_shapes(spec, given))(0)


def parse_shapes(texts: Sequence[str], spec: ModelSpec) -> Shapes:
    """Parse the --shape options. A shape without a name is for the first input."""
    inputs, shapes = {tensor.name: tensor for tensor in spec.inputs}, {}
    for text in texts:
        if not (match := _SHAPE.fullmatch(text)):
            raise BadInput(f"The shape {text!r} is not like 1x128 or input_ids=1x128.")
        name = match["name"] or next(iter(inputs), "")
        if name not in inputs:
            raise BadInput(f"The model has no input {name!r}. It has {list(inputs)}.")
        shapes[name] = tuple(map(int, re.split("[x,]", match["sizes"])))
        if not inputs[name].accepts(shapes[name]):
            declared = list(inputs[name].shape or ())
            raise BadInput(f"The input {name!r} has the shape {declared}, so not {match['sizes']}.")
    return shapes
