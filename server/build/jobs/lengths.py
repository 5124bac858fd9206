"""Finds out, by running a model, whether its inputs are sequences and how long they may be."""

from bisect import bisect_left

from duolane.backends.base import Runner
from duolane.backends.sequences import Packing, at_length
from duolane.models.errors import BadInput
from duolane.models.spec import VARIABLE, ModelSpec, Shape, Shapes, Tensors
from duolane.server.build.messages import MOST_TOKENS, Sequences

TRIED = (4, 7, 18)
USUAL_LONGEST = 512  # planned for even if the config and the samples are all shorter
LONGEST_PROBE = 1024  # tokens: past the usual limit on positions, yet quick to run


def find_sequences(spec: ModelSpec, runner: Runner, row: Tensors, wanted: int) -> Sequences | None:
    """`row` is a sample with one row, and `wanted` the length that the config asks for."""
    if not (names := _varying_inputs(spec, row)):
        return None
    longest = max(USUAL_LONGEST, min(wanted, MOST_TOKENS), row[names[0]].shape[1])
    if longest > MOST_TOKENS:
        return None

    shapes: dict[int, Shapes] = {}  # of the outputs, at each length that has run

    def fails(length: int) -> bool:
        try:
            outputs = runner.run(at_length(row, names, length))
        except BadInput:
            return True
        shapes[length] = {name: output.shape for name, output in outputs.items()}
        return False

    if any(map(fails, TRIED)) or any(output.datatype == "BYTES" for output in spec.outputs):
        return None
    fails(1)  # it may, but otherwise its outputs must have their usual shapes
    # A run that is too long fails at its first nodes, so those are tried first.
    probe, is_limit = min(longest, LONGEST_PROBE), False
    if fails(probe + 1):
        longest = (
            bisect_left(range(probe), True, TRIED[-1], key=fails) - 1 if fails(probe) else probe
        )
        is_limit = fails(2 * longest)
    templates = {
        name: _template({length: each[name] for length, each in shapes.items()})
        for name in shapes[TRIED[0]]
    }
    outputs = {name: template for name, template in templates.items() if template is not None}
    return Sequences(Packing(names, outputs), longest, is_limit) if outputs == templates else None


def _varying_inputs(spec: ModelSpec, row: Tensors) -> tuple[str, ...]:
    """Those with a variable axis 1, if no other axis but the first is, and all are equally long."""
    names = []
    for tensor in spec.inputs:
        shape = tensor.shape or (VARIABLE,) * row[tensor.name].ndim
        if (
            row[tensor.name].shape[:1] != (1,)
            or VARIABLE in shape[2:]
            or tensor.datatype == "BYTES"
        ):
            return ()
        if shape[1:2] == (VARIABLE,):
            names.append(tensor.name)
    lengths = {row[name].shape[1] for name in names}
    return tuple(names) if len(lengths) == 1 and 0 not in lengths else ()


def _template(by_length: dict[int, Shape]) -> Shape | None:
    """An output's shape, if each of its sizes is either fixed or the length."""
    if len({len(shape) for shape in by_length.values()}) > 1:
        return None
    axes, lengths = list(zip(*by_length.values(), strict=True)), tuple(by_length)
    if any(sizes != lengths and len({*sizes}) > 1 for sizes in axes):
        return None
    return tuple(VARIABLE if sizes == lengths else sizes[0] for sizes in axes)
