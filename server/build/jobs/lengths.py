"""Finds out, by running a model, whether its inputs are sequences and how long they may be."""

from bisect import bisect_left

from duolane.backends.base import Runner
from duolane.backends.sequences import Packing, at_length
from duolane.models.errors import BadInput
from duolane.models.spec import VARIABLE, ModelSpec, Shape, Tensors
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

    def fails(length: int) -> bool:
        try:
            runner.run(at_length(row, names, length))
        except BadInput:
            return True
        return False

    try:
        runs = [runner.run(at_length(row, names, length)) for length in TRIED]
    except BadInput:
        return None
    outputs = {}
    for name, first in runs[0].items():
        template = _template([run[name].shape for run in runs])
        if template is None or first.dtype.hasobject:
            return None
        outputs[name] = template
    packing = Packing(names, outputs)
    # A run that is too long fails at its first nodes, so these are tried first.
    probe = min(longest, LONGEST_PROBE)
    if not fails(probe + 1):
        return Sequences(packing, longest, is_limit=False)
    if fails(probe):
        probe = bisect_left(range(probe), True, TRIED[-1], key=fails) - 1
    return Sequences(packing, probe, is_limit=fails(2 * probe))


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


def _template(shapes: list[Shape]) -> Shape | None:
    """An output's shape, if each of its sizes is either fixed or the length."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    axes = list(zip(*shapes, strict=True))
    if any(sizes != TRIED and len({*sizes}) > 1 for sizes in axes):
        return None
    return tuple(VARIABLE if sizes == TRIED else sizes[0] for sizes in axes)
