"""Aliases: names for a version, or for a weighted choice among several."""

from typing import Annotated, Self

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from duolane.models.config.problems import explain
from duolane.models.errors import BadInput, NotFound
from duolane.models.json_text import parse_json
from duolane.models.registry.routing import Weights
from duolane.server.protocols import openapi
from duolane.server.protocols.dependencies import (
    TheControl,
    TheIndex,
)
from duolane.server.protocols.permissions import Caller
from duolane.server.transport.upload_body import receive_text

router = APIRouter()

ONE_ALIAS = "/models/{name}/aliases/{alias}"


class Alias(BaseModel):
    """A name for one version, or a weighted choice among several. It has one of the two keys."""

    model_config = ConfigDict(extra="forbid")

    version: int | None = Field(
        default=None, description="The version that gets all of its requests."
    )
    weights: Weights | None = Field(
        default=None,
        description="By version. Each request goes to one of the ready versions, at random in "
        "these proportions.",
    )

    @classmethod
    def of(cls, weights: Weights) -> Self:
        return cls(version=next(iter(weights))) if len(weights) == 1 else cls(weights=weights)

    @field_validator("version", mode="before")
    @classmethod
    def _refuse_a_flag(cls, value: object) -> object:
        if isinstance(value, bool):  # which would be read as 1
            raise ValueError("it takes a number, not true or false")
        return value

    @model_validator(mode="after")
    def _check_one_is_given(self) -> Self:
        if (self.version is None) == (self.weights is None):
            raise ValueError("it needs either `version` or `weights`")
        return self


@router.put(ONE_ALIAS, response_model_exclude_none=True, openapi_extra=openapi.ALIAS)
async def set_an_alias(
    name: str,
    alias: str,
    request: Request,
    control: TheControl,
    replace: Annotated[
        bool, Query(description="With `false`, an alias that exists gives 409.")
    ] = True,
) -> Alias:
    """A request can give an alias in place of a version's number.

    The alias `default` steers the requests that name no version, so setting it promotes or rolls
    back. A version that gets all of those is no longer staged.
    """
    wanted = _parse(await receive_text(request, "alias"))
    weights = {wanted.version or 0: 1.0} if wanted.weights is None else wanted.weights
    if not any(weights.values()):
        raise BadInput("No version would get any traffic. Give at least one a weight above 0.")
    await control.set_alias(name, alias, weights, replace)
    return Alias.of(weights)


@router.get("/models/{name}/aliases", response_model_exclude_none=True)
async def list_aliases(name: str, index: TheIndex) -> dict[str, Alias]:
    """By name."""
    return {alias: Alias.of(weights) for alias, weights in index.aliases(name).items()}


@router.get(ONE_ALIAS, response_model_exclude_none=True)
async def describe_an_alias(name: str, alias: str, index: TheIndex) -> Alias:
    """As it was set. A model's `rollout` tells how it routes now."""
    aliases = index.aliases(name)
    if alias not in aliases:
        raise NotFound(f"Model {name!r} has no alias {alias!r:.150}, only {list(aliases)}.")
    return Alias.of(aliases[alias])


@router.delete(ONE_ALIAS, response_model_exclude_none=True)
async def delete_an_alias(
    name: str, alias: str, index: TheIndex, control: TheControl, caller: Caller
) -> Alias:
    """Answers with what it was, or with 409 if a pipeline names it."""
    old = await describe_an_alias(name, alias, index)
    await control.set_alias(name, alias, None, sees=caller.sees)
    return old


def _parse(body: bytes) -> Alias:
    """Parse the body as JSON whatever its Content-Type, which `curl -d` gets wrong."""
    document = parse_json(body)
    try:
        return Alias.model_validate(document)
    except ValidationError as error:
        place, complaint = explain(error.errors(), document)
        raise BadInput(
            f"{f'`{place:.80}`' if place else 'The body'} {complaint}. "
            'Send {"version": 3} or {"weights": {"3": 9, "4": 1}}.'
        ) from error
