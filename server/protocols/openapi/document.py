"""Puts /openapi.json together from FastAPI's routes and the inference routes."""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import iter_route_contexts

from duolane.models.config import ModelConfig
from duolane.server.config import Settings
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.inference import door
from duolane.server.protocols.oip.metadata import VERSION
from duolane.server.protocols.openapi import tour
from duolane.server.protocols.openapi.errors import error_responses
from duolane.server.protocols.openapi.examples import demo_among
from duolane.server.protocols.openapi.inference import inference_operations
from duolane.server.protocols.openapi.parts import FORM, JSON, Json, ref
from duolane.server.protocols.openapi.schemas import config_table, own_schemas
from duolane.server.protocols.permissions import Rule, rule_of

_CHAPTER_OF = {name: title for title, each in tour.CHAPTERS.items() for name in each.operations}
_ORDER = list(_CHAPTER_OF)
_FASTAPIS_SUCCESS = "Successful Response"


@dataclass(frozen=True, slots=True)
class _Route:
    name: str  # which the same route for one version, or with another method, shares
    method: str
    path: str
    operation: Json
    rule: Rule
    infers: bool = False


class Documents:
    def __init__(self, app: FastAPI, settings: Settings, index: VersionIndex) -> None:
        self._app = app
        self._settings = settings
        self._index = index
        self._by_demo: dict[str, Json] = {}

    def current(self) -> Json:
        # Anyone may read the document, so it names no model of a user's.
        demo = demo_among(self._index.models if self._settings.demo else ())
        if demo not in self._by_demo:
            self._by_demo[demo] = _document(self._app, self._settings, demo)
        return self._by_demo[demo]


def _document(app: FastAPI, settings: Settings, demo: str) -> Json:
    document = get_openapi(
        title="Duolane",
        version=VERSION,
        summary=tour.SUMMARY,
        description=tour.INTRODUCTION,
        routes=app.routes,
        tags=[{"name": name, "description": c.description} for name, c in tour.CHAPTERS.items()],
    )
    schemas = document["components"]["schemas"] = _all_schemas(document["components"]["schemas"])
    routes = sorted(
        _routes(app, settings, document.pop("paths")),
        key=lambda route: (_ORDER.index(route.name), len(route.path), route.method),
    )
    paths: Json = {}
    for place, route in enumerate(routes):
        operation: Json = route.operation | {
            "tags": [_CHAPTER_OF[route.name]],
            "description": _description(route, schemas),
            "parameters": _parameters(route, demo),
            "responses": _responses(route, schemas),
            "x-scope": route.rule.scope,
            "x-order": place,  # for /docs, since the methods of one path are in several chapters
        }
        operation |= _names(route, next(each for each in routes if each.name == route.name))
        if body := operation.get("requestBody"):
            operation["requestBody"] = _with_a_named_form(body, schemas)
        if settings.api_keys and route.rule.scope != "public":
            operation["security"] = [{"key": []}]
        paths.setdefault(route.path, {})[route.method] = operation
    if settings.api_keys:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document | {"paths": paths}


def _all_schemas(inferred: Json) -> Json:
    own = own_schemas()
    assert not own.keys() & inferred.keys(), "Two types have one name."
    del inferred["HTTPValidationError"], inferred["ValidationError"]  # those are answered as 400
    # A description holds its config as a dict, so as to leave out the defaults.
    fields = inferred["Description"]["properties"]
    fields["config"] = ref(ModelConfig) | {"description": fields["config"]["description"]}
    return dict(sorted((inferred | own).items()))


def _routes(app: FastAPI, settings: Settings, inferred: Json) -> Iterator[_Route]:
    for route in iter_route_contexts(app.routes):
        for method, operation in inferred.get(route.path_format or "", {}).items():
            if route.name and route.path_format and method.upper() in (route.methods or ()):
                rule = rule_of(route.endpoint, method.upper(), settings)
                operation["summary"] = route.name.replace("_", " ").capitalize()
                operation["responses"].pop("422", None)
                yield _Route(route.name, method, route.path_format, operation, rule)
    for path, operation in inference_operations():
        rule = Rule(door.SCOPE, changes=False)
        yield _Route(operation["operationId"], "post", path, operation, rule, infers=True)


def _with_a_named_form(body: Json, schemas: Json) -> Json:
    """Move a form into `schemas`, so that a generated client has one class for it."""
    if not (form := body["content"].get(FORM, {}).get("schema")):
        return body
    schemas[form["title"]] = form
    return body | {"content": body["content"] | {FORM: {"schema": ref(form["title"])}}}


def _names(route: _Route, first: _Route) -> Json:
    """Tell a route from the first that has its name."""
    name, summary = route.name, route.operation["summary"]
    if route.path != first.path:
        name, summary = f"{name}_version", f"{summary} (one version)"
    elif route.method != first.method:
        name, summary = f"{name}_by_{route.method}", f"{summary} (by {route.method.upper()})"
    return {"operationId": name, "summary": summary}


def _description(route: _Route, schemas: Json) -> str:
    scope = route.rule.scope
    needs = "Needs no key." if scope == "public" else f"Needs the scope `{scope}`."
    parts = [route.operation["description"], f"**{needs}**"]
    body = route.operation.get("requestBody", {}).get("content", {}).get(JSON, {})
    if body.get("schema") == ref(ModelConfig):
        parts.append(config_table(schemas))
    return "\n\n".join(parts)


def _parameters(route: _Route, demo: str) -> list[Json]:
    examples = {
        "name": demo,
        "version": "1",
        "alias": "stable",
        **tour.EXAMPLES.get(route.name, {}),
    }
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        | ({"example": examples[name]} if name in examples else {})
        for name in re.findall(r"\{(\w+)\}", route.path)
    ]
    others = [each for each in route.operation.get("parameters", ()) if each["in"] != "path"]
    return [
        each if "description" in each else each | {"description": tour.PARAMETERS[each["name"]]}
        for each in (*in_path, *others)
    ]


def _responses(route: _Route, schemas: Json) -> Json:
    own: Json = deepcopy(route.operation["responses"])
    for response in own.values():
        if response.get("description", _FASTAPIS_SUCCESS) == _FASTAPIS_SUCCESS:
            named = response["content"].get(JSON, {}).get("schema", {}).get("$ref")
            about = schemas[named.rpartition("/")[2]]["description"] if named else "It succeeded."
            response["description"] = about
    is_openai = route.name in tour.OPENAI.operations
    errors = error_responses(route.path, route.operation, route.rule, route.infers, is_openai)
    return dict(sorted((errors | own).items()))
