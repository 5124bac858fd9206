"""What each route of the control plane asks of its caller.

Unless a route says otherwise, reading needs `infer` and anything else `admin`. A path parameter
called `name` is a model, and must be one of the key's.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, Field

from duolane.models.errors import Unauthenticated
from duolane.server.auth.grant import Grant, Scope
from duolane.server.protocols.dependencies import (
    TheGate,
    TheSettings,
)

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
Need = Scope | Literal["public"]

NOTHING = Grant("metrics", models=())

router = APIRouter(tags=["Operations"])


@dataclass(frozen=True, slots=True)
class Rule:
    scope: Need
    changes: bool = True
    spends: bool = True


_rules: dict[object, Rule] = {}


def needs(scope: Need, changes: bool = True, spends: bool = True) -> Callable[[Endpoint], Endpoint]:
    """Goes under the router's decorator. `changes=False` lets an admin's POST past --read-only.

    With `spends=False`, a request does not count against its key's rate.
    """

    def mark(endpoint: Endpoint) -> Endpoint:
        _rules[endpoint] = Rule(scope, changes, spends)
        return endpoint

    return mark


def rule_of(endpoint: object, method: str) -> Rule:
    reads = method in ("GET", "HEAD")
    rule = _rules.get(endpoint) or Rule("infer" if reads else "admin")
    return Rule(rule.scope, rule.changes and rule.scope == "admin" and not reads, rule.spends)


async def authorize(request: Request, gate: TheGate) -> Grant:
    """Runs before every route. On a public one, the grant is for nothing."""
    rule = rule_of(request.scope["endpoint"], request.method)
    if rule.scope == "public":
        return NOTHING
    model = request.path_params.get("name")
    return gate.admit(dict(request.headers.raw), rule.scope, model, rule.changes, rule.spends)


Caller = Annotated[Grant, Depends(authorize)]


class Access(BaseModel):
    keys: bool = Field(description="Whether the server asks for a key.")
    scope: Scope | None = Field(description="That of the key sent, if it is valid.")
    models: list[str] | None = Field(description="Those that the key is for. null is all.")
    read_only: bool


@router.get("/access")
@needs("public")
async def what_the_caller_may_do(
    request: Request,
    response: Response,
    gate: TheGate,
    settings: TheSettings,
    upload: str | None = None,
) -> Access:
    """Answers 200 without a valid key too, so that a page can tell when to ask for one.

    With `upload`, the name of a model, it refuses the caller as an upload of that model would.
    """
    headers = dict(request.headers.raw)
    if upload is not None:
        gate.admit(headers, "admin", upload, changes=True, spends=False)
    response.headers["cache-control"] = "no-store"
    access = Access(keys=gate.keys is not None, scope=None, models=[], read_only=settings.read_only)
    with suppress(Unauthenticated):
        grant = gate.identify(headers)
        access.scope = grant.scope
        access.models = None if grant.models is None else list(grant.models)
    return access
