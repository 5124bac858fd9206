"""The named schemas that FastAPI does not infer, made from the types that the server uses."""

import json
from collections.abc import Iterator
from typing import Any

from duolane.models.config import MERGED_SECTIONS, PRESETS, ModelConfig
from duolane.models.processing.tasks import TASKS
from duolane.models.processing.tasks.base import Result
from duolane.server.protocols.native.codec import Prediction
from duolane.server.protocols.oip.load_body import RepositoryRequest
from duolane.server.protocols.openai.errors import OpenAiError
from duolane.server.protocols.openapi import inference
from duolane.server.protocols.openapi.errors import error_schemas
from duolane.server.protocols.openapi.parts import SCHEMA_REF, Json, ref, schemas_of
from duolane.server.transport.status import Error

_NULL = {"type": "null"}


def own_schemas() -> Json:
    results = [task.result_type for task in TASKS]
    kinds = (*inference.TYPES, *results, RepositoryRequest, Error, OpenAiError)
    schemas = schemas_of(kinds)
    # msgspec has no unions of TypedDicts, so Prediction can name only what the results share.
    del schemas[Result.__name__]
    schemas[Prediction.__name__]["properties"]["results"]["items"] = {
        "oneOf": [ref(result) for result in results]
    }
    errors = error_schemas(schemas.pop(Error.__name__))
    return schemas | errors | _config_schemas()


def config_table(schemas: Json) -> str:
    """Every key of the config in Markdown, which is quicker to read than its folded schema."""
    rows = _rows(schemas, schemas[ModelConfig.__name__], "")
    return "\n".join(["| Key | Meaning |", "|---|---|", *rows])


def _config_schemas() -> Json:
    config = ModelConfig.model_json_schema(ref_template=SCHEMA_REF.format(name="{model}"))
    schemas: Json = config.pop("$defs") | {ModelConfig.__name__: config}
    for name, presets in PRESETS.items():
        config["properties"][name]["anyOf"].append({"type": "string", "enum": list(presets)})
    resettable = [config, *(_section(schemas, config["properties"][n]) for n in MERGED_SECTIONS)]
    for schema in schemas.values():
        for key, field in schema["properties"].items():
            # In words, or a generated client would send every default with each change.
            default, description = field.pop("default", None), field.pop("description")
            field.pop("title", None)
            forms = field.pop("anyOf", None) or [field]
            if choices := [f"`{choice}`" for form in forms for choice in form.get("enum", ())]:
                is_section = any("$ref" in form for form in forms)
                description += (
                    f" {'Or a preset' if is_section else 'Choices'}: {', '.join(choices)}."
                )
            if isinstance(default, bool | int | float | str) and default != "":
                description += f" Default: `{_shown(default)}`."
            if any(schema is each for each in resettable) and _NULL not in forms:
                forms.append(_NULL)
            union = {"anyOf": forms} if len(forms) > 1 else forms[0]
            schema["properties"][key] = union | {"description": description}
    return schemas


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value).strip('"')


def _section(schemas: Json, field: Json) -> Json | None:
    """The schema of the object that a key takes, or that each of its entries does."""
    for form in field.get("anyOf", [field]):
        if target := form.get("additionalProperties", form).get("$ref"):
            section: Json = schemas[target.rpartition("/")[2]]
            return section
    return None


def _rows(schemas: Json, schema: Json, prefix: str) -> Iterator[str]:
    for key, field in schema["properties"].items():
        yield f"| `{prefix}{key}` | {field['description']} |"
        if section := _section(schemas, field):
            is_by_name = any("additionalProperties" in form for form in field.get("anyOf", ()))
            yield from _rows(schemas, section, f"{key}.NAME." if is_by_name else f"{key}.")
