"""Large requests, taken apart so that their tensors and files stay where they arrived."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from duolane.models.bundle import LARGEST_CONFIG
from duolane.models.errors import BadInput, TooLarge
from duolane.models.processing.tensors import has_strings
from duolane.models.spec import ModelSpec, Tensors
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.inference.body_process import LARGEST_REST
from duolane.server.inference.body_reader import QUICK_BYTES
from duolane.server.protocols.oip.body import InferRequest, take_inputs
from duolane.server.protocols.oip.grpc import messages
from duolane.server.protocols.oip.grpc.fields import Field, fields
from duolane.server.protocols.oip.grpc.schema import MESSAGES, values_of
from duolane.server.transport.slices import in_slices

MOST_FIELDS = 1 << 14
QUICK_FIELDS = 1 << 10


def _number(message: str, field: str) -> int:
    return int(MESSAGES[message].DESCRIPTOR.fields_by_name[field].number)


ID = _number("InferRequest", "id")
_NAMES = {ID, _number("InferRequest", "model_name"), _number("InferRequest", "model_version")}
_RAW = _number("InferRequest", "raw_input_contents")
_PARAMETERS = _number("RepositoryRequest", "parameters")
_FILE = _number("RepositoryParameter", "bytes_param")
_KEY, _VALUE = 1, 2  # in a map's entry


@dataclass(frozen=True, slots=True)
class Inference:
    outline: Any  # the model's name and version, and the request's id
    raw: list[memoryview]
    rest: list[memoryview]

    def is_parsed(self, spec: ModelSpec) -> bool:
        """Whether much of it must be read value by value."""
        is_long = len(self.rest) > QUICK_FIELDS or sum(map(len, self.rest)) > 2 * QUICK_BYTES
        return is_long or has_strings(spec)

    def read(self, spec: ModelSpec, _: bytes, limits: BodyLimits) -> tuple[InferRequest, Tensors]:
        """As `messages.read`."""
        rest = messages.parse("InferRequest", b"".join(self.rest))
        whole = {name: getattr(rest, name) for name in rest.DESCRIPTOR.fields_by_name}
        request = messages.as_request(SimpleNamespace(**whole | {"raw_input_contents": self.raw}))
        return request, take_inputs(spec, request)


async def split_inference(data: bytes) -> Inference:
    found = await _fields(data)
    outline = _parse("InferOutline", [field for field in found if field.number in _NAMES])
    raw = [field.value for field in found if field.number == _RAW]
    return Inference(outline, raw, [field.whole for field in found if field.number != _RAW])


async def split_load(data: bytes) -> tuple[Any, dict[str, object]]:
    """A RepositoryRequest without its parameters, and those."""
    found = await _fields(data)
    parameters: dict[str, object] = {}
    async for entry in in_slices(field for field in found if field.number == _PARAMETERS):
        parts = {field.number: field.value for field in await _fields(entry.value)}
        value = await _fields(parts.get(_VALUE, b""))
        if [field.number for field in value] == [_FILE] and 0 < len(
            parts.get(_KEY, b"")
        ) < QUICK_BYTES:
            parameters[str(parts[_KEY], errors="replace")] = value[0].value
        elif len(entry.value) > LARGEST_CONFIG:
            raise TooLarge(f"A parameter that is not a file is over {LARGEST_CONFIG >> 20} MiB.")
        else:
            parameters |= values_of(
                messages.parse("RepositoryRequest", bytes(entry.whole)).parameters
            )
    others = [field for field in found if field.number != _PARAMETERS]
    return _parse("RepositoryRequest", others), parameters


async def _fields(data: bytes | memoryview) -> list[Field]:
    found = []
    async for field in in_slices(fields(data)):
        found.append(field)
        if len(found) > MOST_FIELDS:
            raise BadInput(f"Beside its inputs, the request has over {MOST_FIELDS} fields.")
    return found


def _parse(kind: str, found: list[Field]) -> Any:
    if sum(len(field.whole) for field in found) > LARGEST_REST:
        raise BadInput(f"Beside its inputs, the request has over {LARGEST_REST >> 20} MiB.")
    return messages.parse(kind, b"".join(field.whole for field in found))
