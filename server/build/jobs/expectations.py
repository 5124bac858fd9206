"""Checks a built plan against ONNX Runtime, and leaves what its worker's check will need."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import onnx

from duolane.backends.base import Runner
from duolane.backends.catalog import OVERLAY, Catalog
from duolane.backends.graph.exporter import pinned_nodes
from duolane.backends.graph.importer import import_model
from duolane.backends.graph.partition import Part, Partition
from duolane.backends.graph.passes.simplify import prune
from duolane.backends.hybrid import Hybrid
from duolane.backends.inspection.layer_check import check_layers, is_informative
from duolane.backends.inspection.reference import Reference, has_low_precision, reference_for
from duolane.backends.ort.output_types import output_types
from duolane.models.errors import BadInput, UnsupportedModel
from duolane.models.onnx_file import describe_model
from duolane.models.processing.compare import difference
from duolane.models.processing.synthetic import is_mask
from duolane.models.processing.tensor_files import load_tensors, save_tensors
from duolane.models.spec import Tensor, Tensors
from duolane.server.build.jobs.sampling import made_up
from duolane.server.build.messages import Compile
from duolane.server.build.plan_check import TRIALS, Trial

# Inputs are also tried without their signs, for roots and logarithms, and at these sizes.
_MAGNITUDES = (1, 0.2, 100, -10)


def sample_for(job: Compile, model: onnx.ModelProto, reference: Runner) -> Tensors:
    if job.sample:
        return load_tensors(Path(job.sample))
    return made_up(describe_model(model), reference, [job.shapes])(0)


def check_outputs(
    model: onnx.ModelProto, reference: Runner, plan: Runner, inputs: Tensors, threads: int
) -> None:
    """Raises UnsupportedModel unless the plan agrees on these inputs, or the model refuses them."""
    try:
        expected = _expected(model, inputs, reference.run(inputs), threads)
    except BadInput:
        return
    if problem := difference(expected.outputs, plan.run(inputs), expected.slack):
        shapes = [list(tensor.shape) for tensor in inputs.values()]
        raise UnsupportedModel(
            f"The OpenCL plan disagrees with ONNX Runtime at {shapes}: {problem}."
        )


def _expected(model: onnx.ModelProto, inputs: Tensors, outputs: Tensors, threads: int) -> Reference:
    return (
        reference_for(model, inputs, threads)
        if has_low_precision(model)
        else Reference(outputs, {})
    )


def write_expectations(
    job: Compile,
    model: onnx.ModelProto,
    reference: Runner,
    sample: Tensors,
    source: Path,
    folder: Path,
    catalog: Catalog,
    is_packed: bool = False,
) -> Tensors:
    """Check the plan in `source`, and leave in `folder` what `check_plan` reads.

    Returns inputs to time the plan with.

    Raises UnsupportedModel if a layer is wrong, or if no input would show that it is.
    """
    trials = _CheckInputs(reference, sample)
    inputs, outputs = trials.first
    expected = _expected(model, inputs, outputs, catalog.threads)
    save_tensors(folder / "outputs.npz", expected.outputs)

    compiler = catalog.compiler(job.device)
    assert isinstance(compiler, Hybrid)
    graph = import_model(
        model, {name: tensor.shape for name, tensor in sample.items()}, output_types
    )
    if is_packed:
        divided = Partition((Part(True, prune(graph)),), {})
    else:
        divided = compiler.engine.divide(graph, pinned_nodes(model, job.host_nodes))
    with closing(compiler.tracer(divided, source)) as plan:
        check_layers(model, graph, divided, plan, trials)
        listed, unproved = [], set(outputs)
        for number, (given, right) in enumerate(trials.with_outputs()):
            informative = {name for name in unproved if is_informative(right[name])}
            if informative or not number:
                listed.append(trial := Trial(f"inputs{number or ''}.npz", f"checked{number}.npz"))
                save_tensors(folder / trial.inputs, given)
                save_tensors(folder / trial.checked, plan.trace(given, ()))
            if not (unproved := unproved - informative):
                break
    # The builder only simulates the overlay, so nothing but the outputs vouches for the board.
    if job.device.backend == OVERLAY and (unproved := unproved - graph.constants.keys()):
        raise UnsupportedModel(
            f"The overlay cannot be checked: on every input that was tried, {min(unproved)!r} is "
            "empty, all one value or not finite. Upload `samples` on which it varies."
        )
    listed[0] = msgspec.structs.replace(listed[0], reference="outputs.npz", slack=expected.slack)
    (folder / TRIALS).write_bytes(msgspec.json.encode(listed))
    return inputs


class _CheckInputs:
    """The sample and its variations, except those that the model fails on or answers with a NaN.

    If that leaves none, the sample alone. Each is run on ONNX Runtime only when it is needed.
    """

    def __init__(self, reference: Runner, sample: Tensors) -> None:
        self._pending = usable_variations(reference, sample)
        self.first = next(self._pending, None) or (sample, reference.run(sample))
        self._found = [self.first]

    def __iter__(self) -> Iterator[Tensors]:
        return (inputs for inputs, _ in self.with_outputs())

    def with_outputs(self) -> Iterator[tuple[Tensors, Tensors]]:
        yield from self._found.copy()
        for found in self._pending:
            self._found.append(found)
            yield found


def usable_variations(reference: Runner, sample: Tensors) -> Iterator[tuple[Tensors, Tensors]]:
    for inputs in _variations(sample):
        try:
            outputs = reference.run(inputs)
        except BadInput:
            continue
        if not any(np.isnan(x).any() for x in outputs.values() if x.dtype.kind == "f"):
            yield inputs, outputs


def _variations(sample: Tensors) -> Iterator[Tensors]:
    yield sample
    has_floats = any(x.dtype.kind == "f" and not is_mask(name) for name, x in sample.items())
    for magnitude in _MAGNITUDES if has_floats else _MAGNITUDES[: any(map(is_mask, sample))]:
        yield {name: _varied(name, x, magnitude) for name, x in sample.items()}


def _varied(name: str, x: Tensor, magnitude: float) -> Tensor:
    if is_mask(name) and x.ndim and x.dtype.kind != "O":  # a made-up mask hides nothing
        return np.where(np.arange(x.shape[-1]) <= x.shape[-1] * 2 // 3, x, np.zeros_like(x))
    return np.asarray(np.abs(x) * magnitude, x.dtype) if x.dtype.kind == "f" else x
