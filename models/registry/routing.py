"""A model's mutable state: its aliases, and the versions that are activated or unloaded."""

from collections.abc import Collection
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

DEFAULT_ALIAS = "default"  # steers the requests that name no version

Weights = dict[int, Annotated[float, Field(ge=0, le=1e9)]]  # shares of traffic, by version


class Routing(BaseModel):
    model_config = ConfigDict(frozen=True)

    aliases: dict[str, Weights] = {}
    activated: frozenset[int] = frozenset()  # staged at first, and given traffic since
    unloaded: frozenset[int] = frozenset()
    # In a shared store, deleting begins here, so that it and an alias cannot both get in first.
    # These versions count as gone, and whoever writes the next record first removes them.
    deleted: frozenset[int] = frozenset()
    # Why its record cannot be read. Any change starts afresh.
    fault: str | None = Field(default=None, exclude=True)

    def changed(self, **fields: object) -> Self:
        return self.model_copy(update=fields | {"fault": None})

    def with_alias(self, alias: str, weights: Weights | None, staged: Collection[int]) -> Self:
        """Set an alias, or remove it. A version that has had all of the traffic is activated."""
        aliases = {key: each for key, each in self.aliases.items() if key != alias}
        aliases |= {alias: weights} if weights else {}
        activated = self.activated
        # The old one too, since earlier releases left a promoted version staged.
        for default in (self.aliases.get(DEFAULT_ALIAS, {}), aliases.get(DEFAULT_ALIAS, {})):
            serving = {number for number, weight in default.items() if weight}
            if len(serving) == 1 and alias == DEFAULT_ALIAS:
                activated |= serving.intersection(staged)
        return self.changed(aliases=aliases, activated=activated)

    def settled(self) -> Self:
        """The routing without the deleted versions. An alias with no traffic left is removed."""
        if not (gone := self.deleted):
            return self
        aliases = {
            alias: {number: share for number, share in weights.items() if number not in gone}
            for alias, weights in self.aliases.items()
        }
        return self.changed(
            aliases={alias: weights for alias, weights in aliases.items() if any(weights.values())},
            activated=self.activated - gone,
            unloaded=self.unloaded - gone,
            deleted=frozenset(),
        )

    def aliases_of(self, number: int) -> list[str]:
        return sorted(alias for alias, weights in self.aliases.items() if number in weights)
