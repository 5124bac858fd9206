"""The body of a native request, recognised by its content, whatever its Content-Type."""

import re
from typing import Any

from duolane.models.errors import BadInput
from duolane.models.json_text import decode_text, parse_json
from duolane.models.processing.image_files import FORMATS, is_meant_as_image
from duolane.models.processing.media import Images, Media, Pairs, Texts
from duolane.models.processing.tensors import (
    NPY_MAGIC,
    ZIP_MAGIC,
    check_names,
    check_shape,
    from_json,
    from_numpy_file,
    has_strings,
)
from duolane.models.spec import ModelSpec, Tensors
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.transport.multipart import boundary_of, split_parts

TEXT_KEYS = ("text", "texts")
IMAGE_KEYS = ("image", "images")
URL_KEYS = ("url", "image_url")  # read only to say that a URL is not fetched
FORM_START = b"--"
KEYS = ("inputs", "pairs", *TEXT_KEYS, *IMAGE_KEYS, *URL_KEYS)

_JSON_START = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)*+[\s\0]*+[{\[]")  # in UTF-16 too
_FILE_NAME = re.compile(rb"[^\n]{1,200}\.\w{3,4}")  # sent in place of the file
_HEAD_BYTES = 1 << 16  # all that is looked at to tell what a body is
_EXAMPLE = '{"inputs": {"name": [[1, 2, 3]]}}'


def read_form(
    content_type: bytes, spec: ModelSpec, body: bytes, limits: BodyLimits
) -> tuple[None, Media | bytes]:
    """A form's texts or images, or its one file, which is then read as a body."""
    first_line = body[2:200].splitlines()[0] if len(body) > 2 else b""
    parts = split_parts(boundary_of(content_type) or first_line, body)
    if texts := _texts_of(parts):
        return None, texts
    files = [data for _, data in parts]
    return None, Images(files) if len(files) > 1 else b"".join(files)


def needs_parsing(spec: ModelSpec, body: bytes) -> bool:
    """Whether the body must be parsed value by value, and not just copied or passed on."""
    return (
        has_strings(spec)
        if body.startswith(NPY_MAGIC)
        else bool(_JSON_START.match(body[:_HEAD_BYTES]))
    )


def read(spec: ModelSpec, body: bytes, limits: BodyLimits) -> tuple[None, Tensors | Media]:
    if _JSON_START.match(body[:_HEAD_BYTES]):
        limits.check_json(body)
        return None, _from_document(spec, parse_json(body))
    if body.startswith((NPY_MAGIC, ZIP_MAGIC)):
        arrays = from_numpy_file(spec, body, limits.body_bytes)
        given = check_names(spec, arrays)
        return None, {each.name: check_shape(each, arrays[each.name]) for each in given}
    if is_meant_as_image(body[:_HEAD_BYTES]):
        return None, Images([body])
    raise BadInput(
        f"The body {_beginning(body)}, so it is not an image ({', '.join(FORMATS)}), a .npy or "
        f'.npz file, or JSON such as {_EXAMPLE} or {{"text": "..."}}.'
        + (" With curl, send a file as --data-binary @FILE." if _FILE_NAME.fullmatch(body) else "")
    )


def _beginning(body: bytes) -> str:
    if not body:
        return "is empty"
    text = " ".join(body[:16].decode("latin-1").split())
    if text.isascii() and text.isprintable():
        return f'starts with "{text}"'
    return f"starts with the bytes {body[:8].hex(' ')}"


def _texts_of(parts: list[tuple[str, bytes]]) -> Texts | None:
    texts = [decode_text(data, "The text") for name, data in parts if name in TEXT_KEYS]
    if 0 < len(texts) < len(parts):
        raise BadInput("The form has other fields beside `text`. Options go in the query.")
    return Texts(texts) if texts else None


def _from_document(spec: ModelSpec, document: Any) -> Tensors | Media:
    key = next(filter(document.__contains__, KEYS), None) if type(document) is dict else None
    if key is None:
        raise BadInput(
            f'The JSON must be an object with the key "inputs", as in {_EXAMPLE}, or "text", '
            '"pairs" or "image".'
        )
    if len(document) > 1:
        other = next(other for other in document if other != key)
        raise BadInput(
            f'The JSON has the key {other!r:.40} beside "{key}". Options such as deadline_ms go '
            "in the query."
        )
    values = document[key]
    if key == "pairs":
        return _pairs(values)
    if key != "inputs":
        items = _strings(key, values)
        return Texts(items) if key in TEXT_KEYS else Images(items)
    if not isinstance(values, dict):
        if len(spec.inputs) != 1:
            raise BadInput(f'"inputs" must be an object with a key for each input: {_EXAMPLE}.')
        values = {spec.inputs[0].name: values}
    return {
        tensor.name: check_shape(tensor, from_json(tensor, values[tensor.name]))
        for tensor in check_names(spec, values)
    }


def _pairs(values: Any) -> Pairs:
    if not isinstance(values, list):
        raise BadInput('"pairs" must be a list, as in [["a query", "a passage"]].')
    for i, pair in enumerate(values):
        if not (isinstance(pair, list) and [*map(type, pair[:3])] == [str, str]):
            raise BadInput(f'"pairs"[{i}] must be a list of two strings, not {pair!r:.40}.')
    return Pairs([(first, second) for first, second in values])


def _strings(key: str, values: Any) -> list[str]:
    items = values if isinstance(values, list) else [values]
    for i, item in enumerate(items):
        if not isinstance(item, str):
            place = f'"{key}"[{i}]' if items is values else f'"{key}"'
            expected = "a string" if key in TEXT_KEYS else "a string of base64, or a data URL"
            raise BadInput(f"{place} must be {expected}, not {item!r:.40}.")
    return items
