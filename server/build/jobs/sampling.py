"""Finding inputs that a model really runs on."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeAlias

from duolane.backends.base import Runner
from duolane.models.errors import BadInput
from duolane.models.processing.synthetic import INTEGER_RANGES, synthesise
from duolane.models.processing.tensors import (
    NPY_MAGIC,
    ZIP_MAGIC,
    check_shape,
    from_numpy_file,
)
from duolane.models.spec import VARIABLE, ModelSpec, Shapes, Tensors

# Gives the i-th of as many inputs as one likes, all of the same shapes.
Sampler: TypeAlias = Callable[[int], Tensors]

LARGEST_SAMPLES = 2 << 30
SMALL_SIDE = 256  # a multiple of every usual network's total stride


def made_up(spec: ModelSpec, runner: Runner, candidates: Iterable[Shapes]) -> Sampler:
    """A sampler of synthetic inputs, in the first shapes that run. Raises BadInput if none do."""
    has_integers = any(tensor.dtype.kind in "iub" for tensor in spec.inputs)
    failures = []
    for shapes in candidates:
        for integers in INTEGER_RANGES if has_integers else INTEGER_RANGES[:1]:
            sampler = partial(synthesise, spec, shapes, integers)
            try:
                runner.run(sampler(0))
                return sampler
            except BadInput as error:
                failures.append(error)
    raise failures[0]


def with_small_pictures(spec: ModelSpec, runner: Runner, sampler: Sampler) -> Sampler:
    """Made-up inputs like the sampler's, with variable sides cut down if the model takes that."""
    shapes = {name: tensor.shape for name, tensor in sampler(0).items()}
    small = {}
    for tensor in spec.inputs:
        sides = zip(shapes[tensor.name], tensor.shape or shapes[tensor.name], strict=True)
        small[tensor.name] = tuple(
            min(side, SMALL_SIDE) if declared == VARIABLE else side for side, declared in sides
        )
    if small == shapes or not any(len(shape) == 4 for shape in shapes.values()):
        return sampler
    try:
        return made_up(spec, runner, [small])
    except BadInput:
        return sampler


def uploaded(spec: ModelSpec, runner: Runner, file: Path) -> Sampler:
    """A sampler of uploaded arrays. If the model has a batch axis, each row is one sample."""
    data = file.read_bytes()
    try:
        if not data.startswith((NPY_MAGIC, ZIP_MAGIC)):
            raise BadInput("Send a .npy file, or a .npz with an array for each input.")
        arrays = from_numpy_file(spec, data, LARGEST_SAMPLES)

        def sampler(i: int) -> Tensors:
            sample = {}
            for tensor in spec.inputs:
                array = arrays[tensor.name]
                has_rows = tensor.shape is None or tensor.shape[:1] in ((1,), (VARIABLE,))
                if has_rows and array.size and array.ndim >= max(1, len(tensor.shape or ())):
                    array = array[i % len(array)][None]
                sample[tensor.name] = check_shape(tensor, array)
            return sample

        runner.run(sampler(0))
    except BadInput as error:
        raise BadInput(f"The `samples` cannot be used. {error}") from error
    return sampler
