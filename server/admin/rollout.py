"""How a model's traffic is described to callers: which version answers which share of it."""

from datetime import datetime
from typing import Self

from pydantic import BaseModel, Field

from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.states import Status, VersionEntry


class VersionSummary(BaseModel):
    """A version's state and its share of the traffic."""

    version: int = Field(description="Its number, which is never used again.")
    state: Status = Field(description="Only a version that is `ready` answers requests.")
    reason: str | None = Field(description="Why it failed, or why a pipeline cannot run.")
    progress: str | None = Field(description="The step that its loading has reached.")
    in_memory: bool | None = Field(
        description="Of a ready version. If not, the next request brings it back."
    )
    traffic: float = Field(
        description="The share that it now answers of the requests naming no version, from 0 to 1."
    )
    staged: bool = Field(description="Whether it serves only when it is named, or an alias is.")
    aliases: list[str] = Field(description="Those that name this version.")
    created: datetime = Field(description="When it was stored.")


class AliasTraffic(BaseModel):
    """An alias as it was set, and as it routes now."""

    weights: dict[int, float] = Field(description="As they were set, by version.")
    traffic: dict[int, float] = Field(
        description="The share of its requests that each version answers. Empty if none is ready."
    )


class Rollout(BaseModel):
    """All versions and aliases of a model, and where its requests go."""

    versions: list[VersionSummary] = Field(description="The oldest first.")
    aliases: dict[str, AliasTraffic] = Field(description="By name.")
    next_in_line: list[int] = Field(
        description="The versions that are ready and not staged, newest first. Without the alias "
        "`default`, the first takes all traffic."
    )

    @classmethod
    def of(cls, name: str, index: VersionIndex) -> Self:
        entries, traffic = index.models.get(name, {}).values(), index.traffic(name)
        aliases = index.aliases(name) if entries else {}
        return cls(
            versions=[summarize(entry, index, traffic) for entry in entries],
            aliases={
                alias: AliasTraffic(weights=weights, traffic=index.traffic(name, alias))
                for alias, weights in aliases.items()
            },
            next_in_line=index.next_in_line(name),
        )


def summarize(
    entry: VersionEntry, index: VersionIndex, traffic: dict[int, float]
) -> VersionSummary:
    version, routing = entry.version, index.routings.get(entry.version.name)
    return VersionSummary(
        version=version.number,
        state=entry.status,
        reason=entry.failure,
        progress=entry.progress if entry.status == "loading" else None,
        in_memory=entry.is_warm if entry.status == "ready" else None,
        traffic=traffic.get(version.number, 0),
        staged=entry.is_staged,
        aliases=routing.aliases_of(version.number) if routing else [],
        created=version.created,
    )
