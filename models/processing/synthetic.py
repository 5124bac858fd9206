"""Made-up inputs, for checking and timing a model that came without samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from duolane.models.spec import VARIABLE, ModelSpec, Shape, Shapes, Tensor, Tensors, TensorSpec

# Integers are often indices, and nothing says into what. These ranges are tried in turn.
INTEGER_RANGES = ((1, 100), (0, 2), (1, 2), (0, 1))

HOW_TO_EXPORT = (
    "Export it with `optimum-cli export onnx --task text-generation-with-past`, and push that "
    "folder."
)


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def is_past(tensor: TensorSpec) -> bool:
    """Whether it is a decoder's cache, or the flag that says that the cache holds something."""
    is_cache = tensor.name.startswith("past_key_values") and VARIABLE in (tensor.shape or ())[1:]
    return is_cache or tensor.name == "use_cache_branch"


def why_no_decoder(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> str | None:
    """What keeps a graph from generating, or None if it takes and gives what a decoder does."""
    names = [tensor.name for tensor in inputs if not is_past(tensor)]
    if "input_ids" not in names or all(tensor.name != "logits" for tensor in outputs):
        return "it has no input `input_ids`, or no output `logits`"
    if all(tensor.name != "past_key_values.0.key" or not is_past(tensor) for tensor in inputs):
        return "it has no KV cache among its inputs (`past_key_values.0.key`, of any length)"
    if all(tensor.name != "present.0.key" for tensor in outputs):
        return "it has no KV cache among its outputs (`present.0.key`)"
    if others := set(names) - {"input_ids", "attention_mask", "position_ids"}:
        return f"it needs the inputs {sorted(others)!r:.200}"
    [shape, *_] = (tensor.shape for tensor in inputs if tensor.name == "input_ids")
    if shape and shape[1:] != (VARIABLE,):
        return "it takes a fixed number of tokens"
    return None


def empty_past(tensor: TensorSpec) -> Shape:
    """The shape of a cache with one row and no tokens."""
    sides = enumerate(tensor.shape or ())
    return tuple(side if side != VARIABLE else 0 if axis else 1 for axis, side in sides)


def guess_shapes(spec: ModelSpec, given: Shapes) -> Iterator[Shapes]:
    """Shapes for all inputs that agree with those `given`, likeliest first."""
    has_pictures = any(len(tensor.shape or ()) == 4 for tensor in spec.inputs)
    seen = []
    for size in (224, 256, 64, 1) if has_pictures else (16, 64, 3, 1):
        shapes = {tensor.name: _fill(tensor, given, size) for tensor in spec.inputs}
        if shapes not in seen:
            seen.append(shapes)
            yield shapes


def _fill(tensor: TensorSpec, given: Shapes, size: int) -> Shape:
    if tensor.name in given:
        return given[tensor.name]
    if is_past(tensor):
        return empty_past(tensor)
    for shape in given.values():
        if tensor.accepts(shape):
            return shape  # as a mask follows its tokens
    declared = (VARIABLE, VARIABLE) if tensor.shape is None else tensor.shape
    return tuple(
        side if side != VARIABLE else size if axis else 1 for axis, side in enumerate(declared)
    )


def synthesise(spec: ModelSpec, shapes: Shapes, integers: tuple[int, int], seed: int) -> Tensors:
    random = np.random.default_rng(seed)

    def make(tensor: TensorSpec) -> Tensor:
        shape, kind = shapes[tensor.name], tensor.dtype.kind
        if kind == "O":
            return np.asarray(random.choice(["red", "green", "blue"], shape)).astype(object)
        if is_mask(tensor.name):
            return np.ones(shape, tensor.dtype)
        if is_past(tensor) and kind == "b":
            return np.zeros(shape, tensor.dtype)
        if kind == "f":
            return np.asarray(random.standard_normal(shape), tensor.dtype)
        is_flag = kind == "b" or "type" in tensor.name or "segment" in tensor.name
        low, high = (0, min(2, integers[1])) if is_flag else integers
        return np.asarray(random.integers(low, high, shape)).astype(tensor.dtype)

    return {tensor.name: make(tensor) for tensor in spec.inputs}
