"""The small pieces that an OpenAPI document is written in."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import msgspec

Json: TypeAlias = dict[str, Any]

SCHEMA_REF = "#/components/schemas/{name}"
JSON, BYTES, FORM = "application/json", "application/octet-stream", "multipart/form-data"
FILE = {"type": "string", "format": "binary"}


def ref(kind: type | str) -> Json:
    return {"$ref": SCHEMA_REF.format(name=kind if isinstance(kind, str) else kind.__name__)}


def schemas_of(kinds: Sequence[type]) -> Json:
    """The schemas of Structs and TypedDicts, and of those that they hold, by name."""
    _, schemas = msgspec.json.schema_components(kinds, ref_template=SCHEMA_REF)
    for kind in kinds:  # msgspec sorts a TypedDict's keys
        fields = schemas[kind.__name__]["properties"]
        schemas[kind.__name__]["properties"] = dict.fromkeys(kind.__annotations__) | fields
    for schema in schemas.values():
        for field in schema["properties"].values():
            for form in field.get("anyOf", [field]):
                if form.get("type") == "array":
                    form.setdefault("items", {})  # generators refuse a list without it
                if "enum" in form and all(isinstance(each, str) for each in form["enum"]):
                    form["type"] = "string"
    return schemas


def example(summary: str, value: object, description: str | None = None) -> Json:
    return {"summary": summary, "value": value} | (
        {"description": description} if description else {}
    )


def json_content(kind: type | str, **examples: Json) -> Json:
    return {JSON: {"schema": ref(kind)} | ({"examples": examples} if examples else {})}


def file_field(description: str) -> Json:
    return {**FILE, "description": description}


def form_or_file(title: str, description: str, **fields: Json) -> Json:
    """A form whose first field is required, or that field's file as the whole body."""
    first = next(iter(fields))
    form = {"type": "object", "title": title, "description": description}
    return {
        FORM: {"schema": form | {"required": [first], "properties": fields}},
        BYTES: {"schema": fields[first]},
    }


def request_body(content: Json, required: bool = True) -> Json:
    return {"requestBody": {"required": required, "content": content}}


def header(description: str) -> Json:
    return {"description": description, "schema": {"type": "string"}}
