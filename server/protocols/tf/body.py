"""The body of a TensorFlow Serving request: rows (`instances`) or columns (`inputs`)."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypedDict, cast

from msgspec import Meta

from duolane.models.errors import BadInput
from duolane.models.json_text import parse_json
from duolane.models.processing.image_files import from_base64
from duolane.models.processing.media import Images
from duolane.models.processing.tensors import check_names, check_shape, from_json
from duolane.models.spec import ModelSpec, Tensors, TensorSpec
from duolane.server.inference.body_limits import BodyLimits

SIGNATURE = "serving_default"


class TfRequest(TypedDict, total=False):
    """A request in TensorFlow Serving's form. It has either `instances` or `inputs`."""

    instances: Annotated[
        list[Any],
        Meta(
            description='Rows: each a value, or an object with a value for each input. `{"b64": '
            "...}` "
            "is a string or a picture."
        ),
    ]
    inputs: Annotated[
        Any, Meta(description="Columns: one tensor, or an object with a tensor for each input.")
    ]
    signature_name: Annotated[str, Meta(description="Only `serving_default`.")]
    parameters: Annotated[dict[str, Any], Meta(description="Any of the query's parameters.")]


class PredictRequest(NamedTuple):
    is_rows: bool
    parameters: dict[str, Any]


def read(
    spec: ModelSpec, body: bytes, limits: BodyLimits
) -> tuple[PredictRequest, Tensors | Images]:
    limits.check_json(body)
    request = _parse(body)
    is_rows = "instances" in request
    columns = _stack(spec, request["instances"]) if is_rows else _by_name(spec, request["inputs"])
    return PredictRequest(is_rows, request.get("parameters") or {}), _read_inputs(spec, columns)


def _parse(body: bytes) -> TfRequest:
    request = parse_json(body)
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise BadInput('The JSON must be an object with either "instances" or "inputs".')
    if (name := request.get("signature_name")) not in (None, "", SIGNATURE):
        raise BadInput(f"There is no signature {name!r:.80}: a model has only {SIGNATURE!r}.")
    if not isinstance(request.get("parameters") or {}, dict):
        raise BadInput('"parameters" must be an object, as in {"deadline_ms": 60}.')
    return cast(TfRequest, request)


def _stack(spec: ModelSpec, instances: Any) -> Mapping[str, Any]:
    """From rows to columns."""
    if not isinstance(instances, list) or not instances:
        raise BadInput('"instances" must be a list of one row or more.')
    if len(spec.inputs) == 1 and not _is_named(instances[0]):
        return {spec.inputs[0].name: instances}
    rows = []
    for i, instance in enumerate(instances):
        try:
            rows.append(_by_name(spec, instance))
        except BadInput as error:
            raise BadInput(f"instances[{i}]: {error}") from error
        if odd := rows[i].keys() ^ rows[0].keys():
            raise BadInput(f"instances[{i}]: {min(odd)!r} must be in every row, or in none.")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _by_name(spec: ModelSpec, values: Any) -> Mapping[str, Any]:
    names = [tensor.name for tensor in spec.inputs]
    if not _is_named(values) and len(names) != 1:
        raise BadInput(f"The model has the inputs {names}. Send an object with a key for each.")
    named: Mapping[str, Any] = values if _is_named(values) else {names[0]: values}
    check_names(spec, named)
    return named


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_b64(value)


def _is_b64(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def _read_inputs(spec: ModelSpec, columns: Mapping[str, Any]) -> Tensors | Images:
    tensors = {}
    for tensor in check_names(spec, columns):
        values = columns[tensor.name]
        listed = values if isinstance(values, list) else [values]
        if tensor.datatype == "BYTES" and not tensor.holds_files:
            values = _with_text(tensor, values)
        elif listed and all(map(_is_b64, listed)):  # bytes, for numbers: they can only be pictures
            if len(columns) > len(spec.inputs):
                raise BadInput("A picture cannot come with other inputs. Send it as a tensor.")
            return Images([_digits(tensor, value) for value in listed])
        tensors[tensor.name] = check_shape(tensor, from_json(tensor, values))
    return tensors


def _with_text(tensor: TensorSpec, values: Any, depth: int = 0) -> Any:
    """With each {"b64": ...} replaced by the string that it stands for."""
    if isinstance(values, list) and depth <= 32:
        return [_with_text(tensor, value, depth + 1) for value in values]
    try:
        return from_base64(_digits(tensor, values)).decode() if _is_b64(values) else values
    except (BadInput, UnicodeDecodeError) as error:
        problem = "a b64 value that is not UTF-8 text in base64"
        raise BadInput(f"Input {tensor.name!r} has {problem}.") from error


def _digits(tensor: TensorSpec, value: Mapping[str, Any]) -> str:
    if not isinstance(digits := value["b64"], str):
        raise BadInput(f"Input {tensor.name!r} has the b64 value {digits!r:.40}, not a string.")
    return digits
