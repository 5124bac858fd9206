"""GET /v1/models. TensorFlow Serving has the route for one model, and adds OpenAI's keys."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from duolane.server.deployments.versions.states import VersionEntry
from duolane.server.protocols.dependencies import TheIndex
from duolane.server.protocols.permissions import Caller

router = APIRouter()


class ModelCard(BaseModel):
    """A model, in OpenAI's form."""

    id: str = Field(description="What to send as `model`.")
    object: Literal["model"] = Field(default="model", description="What this is.")
    created: int = Field(description="When its version was uploaded, in seconds since 1970.")
    owned_by: Literal["duolane"] = Field(default="duolane", description="Always the same.")

    @classmethod
    def of(cls, id: str, entry: VersionEntry) -> "ModelCard":
        return cls(id=id, created=int(entry.version.created.timestamp()))


class ModelCards(BaseModel):
    """The models, in OpenAI's form."""

    object: Literal["list"] = Field(default="list", description="What this is.")
    data: list[ModelCard] = Field(description="Sorted by name.")


@router.get("/v1/models")
async def list_model_cards(index: TheIndex, caller: Caller) -> ModelCards:
    """The models that the caller's key is for."""
    names = sorted(name for name, versions in index.models.items() if versions)
    return ModelCards(data=[ModelCard.of(n, index.find(n)) for n in filter(caller.sees, names)])
