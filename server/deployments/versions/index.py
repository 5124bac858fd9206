"""Which versions exist, and which of them a request gets."""

import asyncio
import random
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from duolane.models.errors import DuolaneError, NotFound, NotReady
from duolane.models.names import check_name
from duolane.models.registry.routing import DEFAULT_ALIAS, Routing, Weights
from duolane.models.registry.versions import Variant, Version
from duolane.server.background import Backoff
from duolane.server.deployments.deployment import Deployment
from duolane.server.deployments.loaded_model import LoadedModel

State = Literal["loading", "ready", "unloaded", "failed"]

QUEUED = "waiting for its turn"

FIRST_RETRY_S, LONGEST_RETRY_S = 2, 600


@dataclass(slots=True, eq=False)
class ServedVersion:
    version: Version
    deployment: Deployment | None = None
    failure: str | None = None
    progress: str = QUEUED
    is_arriving: bool = False  # an upload that loads while an older version serves
    # It has taken no traffic since the start, and is loaded when it is first asked for. Its
    # deployment, if it has one, may be cold and has no variants yet.
    is_dormant: bool = False
    opening: asyncio.Task[None] | None = None
    waking: asyncio.Task[DuolaneError | None] | None = None
    failures: int = 0  # of those that are tried again
    retry: Backoff = field(default_factory=lambda: Backoff(FIRST_RETRY_S, LONGEST_RETRY_S))
    is_staged: bool = False
    is_unloaded: bool = False
    variants: dict[str, Variant] = field(default_factory=dict)  # those stored, by precision
    variant_failures: dict[str, str] = field(default_factory=dict)
    variants_tried: dict[str, Variant] = field(default_factory=dict)  # loaded, or failed

    @property
    def state(self) -> State:
        if self.deployment:
            return "ready"
        if self.is_unloaded:
            return "unloaded"
        return "failed" if self.failure else "ready" if self.is_dormant else "loading"

    @property
    def is_warm(self) -> bool:
        return not self.is_dormant and bool(self.deployment and self.deployment.model.is_in_memory)

    @property
    def label(self) -> str:
        return f"{self.version.name} version {self.version.number}"

    def follow(self, routing: Routing) -> None:
        self.is_staged = self.version.staged and self.version.number not in routing.activated
        was_unloaded, self.is_unloaded = self.is_unloaded, self.version.number in routing.unloaded
        if was_unloaded and not self.is_unloaded and not self.deployment:
            self.queue()

    def queue(self) -> None:
        """It is to be loaded again, while any older version serves on."""
        self.is_arriving, self.is_dormant, self.failure, self.progress = True, False, None, QUEUED

    def not_ready(self) -> NotReady:
        why = {
            "failed": f"failed to load: {self.failure}",
            "unloaded": f"is unloaded. POST /models/{self.version.name}/load loads it.",
        }.get(self.state, "is still loading.")
        return NotReady(f"Version {self.version.number} of {self.version.name!r} {why}")


class Roster:
    def __init__(self) -> None:
        self.models: dict[str, dict[int, ServedVersion]] = {}  # versions in ascending order
        self.routings: dict[str, Routing] = {}

    def find(self, name: str, version: str | None = None) -> ServedVersion:
        """By number or alias, or the default. Of a weighted alias, the one with most traffic."""
        return self._resolve(name, version, draws=False)

    def draw(self, name: str, version: str | None = None) -> ServedVersion:
        """The version that one request is to run on."""
        return self._resolve(name, version, draws=True)

    def with_traffic(
        self, name: str, routing: Routing | None = None, without: Collection[int] = ()
    ) -> list[ServedVersion]:
        """The versions that a request can get without giving a number.

        With `routing`, or `without` some versions, those that it would get after that change.
        """
        versions = {n: each for n, each in self.models.get(name, {}).items() if n not in without}
        if not versions:
            return []
        numbers = {
            alias: [number for number, weight in weights.items() if weight and number in versions]
            for alias, weights in (routing or self.routings[name]).aliases.items()
        }
        if not numbers.get(DEFAULT_ALIAS):
            default = _default(versions, must_serve=False)
            numbers[DEFAULT_ALIAS] = [] if default.is_staged else [default.version.number]
        return [versions[n] for n in sorted({n for each in numbers.values() for n in each})][::-1]

    def models_with_traffic(self) -> set[LoadedModel]:
        return {
            deployment.model
            for name in self.models
            for served in self.with_traffic(name)
            if served.deployment
            for deployment in served.deployment.with_variants
        }

    def files_of_dormant_versions(self) -> set[str]:
        """The hashes under which the cache keeps what was built for them."""
        files = set()
        for versions in self.models.values():
            for served in (each for each in versions.values() if each.is_dormant):
                base = served.version.contents
                for contents in (base, *(each.contents(base) for each in served.variants.values())):
                    files |= {contents.file, contents.digest}
        return files

    def newest(self, name: str) -> ServedVersion | None:
        """The version that the next one builds on. An upload that never loaded does not count."""
        versions = reversed(self.models.get(name, {}).values())
        sound = (
            v for v in versions if not (v.version.fault or (v.failure and v.version.unchecked))
        )
        return next(sound, None)

    def aliases(self, name: str) -> dict[str, Weights]:
        self._versions(name)
        return self.routings[name].aliases

    def _enrol(self, served: ServedVersion, routing: Routing) -> ServedVersion:
        """`routing` counts only for a name that is new."""
        name, number = served.version.name, served.version.number
        served.follow(self.routings.setdefault(name, routing))
        self.models[name] = dict(sorted({**self.models.get(name, {}), number: served}.items()))
        return served

    def _is_enrolled(self, served: ServedVersion) -> bool:
        return self.models.get(served.version.name, {}).get(served.version.number) is served

    def _steer(self, name: str, routing: Routing) -> None:
        if name in self.models:
            self.routings[name] = routing
            for served in self.models[name].values():
                served.follow(routing)

    def _chosen(self, name: str, version: str | None) -> list[ServedVersion]:
        """All versions, or one by its number: an alias may stand for several."""
        if version is None:
            return list(self._versions(name).values())
        if not version.isdecimal():
            raise NotFound(f"Name the version by its number, not as {version!r:.40}.")
        return [self.find(name, version)]

    def _versions(self, name: str) -> dict[int, ServedVersion]:
        versions = self.models.get(name)
        if not versions:
            check_name(name)
            raise NotFound(f"There is no model {name!r}. Upload it, or see GET /models.")
        return versions

    def _resolve(self, name: str, version: str | None, draws: bool) -> ServedVersion:
        versions = self.models.get(name) or self._versions(name)
        routing = self.routings[name]
        if routing.fault and draws and not (version and version.isdecimal()):
            raise NotReady(
                f"The aliases of {name!r} are unknown, so requests must give a version's number. "
                f"{routing.fault}"
            )
        aliases = routing.aliases
        if aliases and (weights := aliases.get(version or DEFAULT_ALIAS)):
            named = [versions[n] for n, weight in weights.items() if weight and n in versions]
            if named := [served for served in named if served.state == "ready"] or named:
                shares = [weights[served.version.number] for served in named]
                if draws and len(named) > 1:
                    return random.choices(named, shares)[0]
                return named[shares.index(max(shares))]
        if version is None or version == DEFAULT_ALIAS:
            return _default(versions, draws)
        if version in aliases:
            raise NotFound(dangling(name, version, aliases[version]))
        if not (version.isdecimal() and len(version) < 20 and int(version) in versions):
            known = [*versions, *aliases]
            raise NotFound(f"Model {name!r} has no version {version!r:.40}, only {known}.")
        return versions[int(version)]


def dangling(name: str, alias: str, weights: Weights) -> str:
    numbers = " and ".join(str(number) for number, weight in weights.items() if weight)
    return f"The alias {alias!r} of {name!r} names version {numbers}, which no longer exists."


def _default(versions: dict[int, ServedVersion], must_serve: bool) -> ServedVersion:
    for served in reversed(versions.values()):
        # One that a restart is loading is not passed over: no older one may answer for it.
        # Nor is one that another replica has unloaded, until it is withdrawn here.
        is_down = not served.deployment and (served.is_unloaded or served.failure)
        if not (served.is_staged or served.is_arriving or is_down):
            return served
    newest = ([v for v in versions.values() if not v.is_staged] or list(versions.values()))[-1]
    if must_serve and newest.is_staged:
        raise NotReady(
            f"Every version of {newest.version.name!r} is staged. Name one, or set the alias "
            f"`{DEFAULT_ALIAS}`."
        )
    return newest
