"""What the codecs share in writing answers. Large ones go in slices, within the budget."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson
from msgspec import Raw, structs

from duolane.models.errors import BadInput
from duolane.models.processing.raw_tensors import to_raw
from duolane.models.processing.tensors import check_count, to_json
from duolane.models.spec import ModelSpec, Tensor, Tensors, TensorSpec
from duolane.server.telemetry.record import Served
from duolane.server.transport.budget import Hold
from duolane.server.transport.buffers import Collector, Piece, in_slices

STEP_VALUES = 2048  # about a slice, for the slowest of them, such as NaN
VALUE_CHARS = 32  # so many characters of a string are as much work as a value
STEP_CHARS = STEP_VALUES * VALUE_CHARS
BLOCK_BYTES = 64 << 20

# Stands in a document for a part that was written in slices. JSON never has this byte.
GAP = Raw(b"\0")

to_json_text = msgspec.json.Encoder().encode


class Notation(NamedTuple):
    """One way to write tensors as JSON."""

    small: Callable[[Tensor], bytes]
    long_string: Callable[[str], Iterator[bytes]]


def select_outputs(spec: ModelSpec, names: Sequence[Any]) -> Sequence[TensorSpec]:
    """No names means all outputs."""
    if not names:
        return spec.outputs
    known = {tensor.name: tensor for tensor in spec.outputs}
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise BadInput(f"The model has no output {name!r:.150}. Its outputs are {list(known)}.")
    return [known[name] for name in dict.fromkeys(names)]


def as_parameters(served: Served) -> Served:
    """For the Open Inference Protocol, whose parameters hold no lists: `steps` becomes its JSON."""
    return structs.replace(served, steps=to_json_text(served.steps).decode())


def served_headers(served: Served) -> bytes:
    return (
        f"x-duolane-mode: {served.mode}\r\nx-duolane-backend: {served.backend}\r\n"
        f"x-duolane-precision: {served.precision}\r\n"
        f"server-timing: preprocess;dur={served.preprocess_ms:.3f}, "
        f"queue;dur={served.queue_ms:.3f}, run;dur={served.run_ms:.3f}, "
        f"total;dur={served.total_ms:.3f}\r\n"
    ).encode()


def is_small(outputs: Tensors, most_values: int = STEP_VALUES) -> bool:
    """Whether the outputs are small enough to encode without yielding to the event loop."""
    for tensor in outputs.values():
        most_values -= _weight(tensor) if tensor.dtype.hasobject else tensor.size or _weight(tensor)
    return most_values >= 0


async def written(hold: Hold, texts: Iterable[Piece]) -> list[Piece]:
    """Collect `texts` within the budget, yielding to the event loop. Each must be quick."""
    blocks: list[Piece] = []
    block = Collector(BLOCK_BYTES)
    async for text in in_slices(texts):
        hold.add_answer(len(text))
        if block.size_bytes + len(text) > BLOCK_BYTES:
            blocks.append(block.take())
            block = Collector(BLOCK_BYTES)
        block.write(text)
    return [*blocks, block.take()]


def hold_outputs(hold: Hold, outputs: Iterable[Tensor]) -> None:
    """Charge the outputs to the budget: they stay in memory while the answer is encoded."""
    hold.add_answer(sum(tensor.nbytes for tensor in outputs))


def filled(document: bytes, parts: Iterable[Sequence[Piece]]) -> list[Piece]:
    """The document, with a part in place of each GAP."""
    first, *others = document.split(b"\0")
    pieces: list[Piece] = [first]
    for part, text in zip(parts, others, strict=True):
        pieces += *part, text
    return pieces


async def raw_pieces(hold: Hold, tensor: Tensor) -> list[Piece]:
    """`to_raw` for large tensors. Numeric ones are not copied."""
    if tensor.dtype.hasobject:
        return await written(hold, _raw_strings(tensor.ravel()))
    return [tensor.ravel().view(np.uint8).data]


def json_array(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield b"["
    for number, item in enumerate(items):
        if number:
            yield b","
        yield from item
    yield b"]"


def json_object(members: Iterable[tuple[str, Iterable[bytes]]]) -> Iterator[bytes]:
    yield b"{"
    for number, (name, value) in enumerate(members):
        yield b"%b%b:" % (b"," if number else b"", orjson.dumps(name))
        yield from value
    yield b"}"


def json_tensor(tensor: Tensor, notation: Notation) -> Iterator[bytes]:
    if _weight(tensor) <= STEP_VALUES:
        yield notation.small(tensor)
    elif tensor.ndim:
        if not tensor.size:
            check_count(_weight(tensor), "An output has", "empty rows")
        yield from json_array(
            json_tensor(rows[0, ...], notation) if len(rows) == 1 else [notation.small(rows)[1:-1]]
            for rows in _steps(tensor)
            if len(rows)
        )
    else:
        yield from notation.long_string(tensor.item())


def plain_json(tensor: Tensor) -> bytes:
    if tensor.dtype.kind == "f" and tensor.ndim and tensor.flags.c_contiguous:
        # Looking for NaN in the text, where it is null, is quicker than looking in the tensor.
        text = orjson.dumps(tensor, option=orjson.OPT_SERIALIZE_NUMPY)
        if b"n" not in text:
            return text
    return orjson.dumps(to_json(tensor), option=orjson.OPT_SERIALIZE_NUMPY)


def _weight(tensor: Tensor) -> int:
    """The cost of encoding a tensor, in values. Only approximate above STEP_VALUES."""
    if not tensor.size:
        return prod(filter(None, tensor.shape))
    if tensor.dtype.hasobject and tensor.size <= STEP_VALUES:
        return tensor.size + sum(map(len, tensor.flat)) // VALUE_CHARS
    return tensor.size


def _steps(tensor: Tensor) -> Iterator[Tensor]:
    """Split a tensor by rows into parts of about STEP_VALUES. A larger row comes alone."""
    weight = _weight(tensor)
    if len(tensor) <= 1 or weight <= STEP_VALUES:
        yield tensor
        return
    rows = max(1, len(tensor) * STEP_VALUES // weight)
    for start in range(0, len(tensor), rows):
        yield from _steps(tensor[start : start + rows])


def _raw_strings(flat: Tensor) -> Iterator[Piece]:
    for strings in _steps(flat):
        if _weight(strings) <= STEP_VALUES:
            yield to_raw(strings)
            continue
        size_bytes = 0
        for text in _utf8(strings[0]):
            size_bytes += len(text)
            yield b""  # only a chance to pause
        yield size_bytes.to_bytes(4, "little")
        yield from _utf8(strings[0])


def _parts(text: str) -> Iterator[str]:
    return (text[start : start + STEP_CHARS] for start in range(0, len(text), STEP_CHARS))


def _utf8(text: str) -> Iterator[bytes]:
    return map(str.encode, _parts(text))


def _quoted(text: str) -> Iterator[bytes]:
    yield b'"'
    yield from (orjson.dumps(part)[1:-1] for part in _parts(text))
    yield b'"'


def _in_base64(text: str) -> Iterator[bytes]:
    yield b'{"b64":"'
    left = b""
    for data in _utf8(text):
        left += data
        whole = len(left) // 3 * 3
        yield base64.b64encode(left[:whole])
        left = left[whole:]
    yield base64.b64encode(left) + b'"}'


def _each_as(value: Callable[[str], object]) -> Callable[[Tensor], bytes]:
    wrap = np.frompyfunc(value, 1, 1)
    return lambda tensor: orjson.dumps(np.asarray(wrap(tensor), dtype=object).tolist())


PLAIN = Notation(plain_json, _quoted)
STRUCTURED = Notation(_each_as(orjson.Fragment), _utf8)  # strings that are JSON already
BASE64 = Notation(
    _each_as(lambda text: {"b64": base64.b64encode(text.encode()).decode()}), _in_base64
)
