"""Which versions exist, and which of them a request gets."""

import random
from collections.abc import Collection

from duolane.models.errors import NotFound, NotReady
from duolane.models.names import check_name
from duolane.models.registry.routing import DEFAULT_ALIAS, Routing, Weights
from duolane.server.background import Signal
from duolane.server.deployments.loaded_model import Deployment, LoadedModel
from duolane.server.deployments.versions.states import (
    DORMANT,
    FAILED,
    LOADING,
    UNLOADED,
    VersionEntry,
)

_PASSED_OVER = (LOADING, FAILED, UNLOADED)  # skipped when choosing the default version


class VersionIndex:
    def __init__(self) -> None:
        self.models: dict[str, dict[int, VersionEntry]] = {}  # versions in ascending order
        self.routings: dict[str, Routing] = {}
        self.model_deleted: Signal[[str]] = Signal()  # once its last requests have ended
        self.wanted: Signal[[VersionEntry]] = Signal()  # a dormant version, by a pipeline

    def find(self, name: str, version: str | None = None) -> VersionEntry:
        """Look up a version by number, alias or default. A split alias gives its heaviest."""
        return self._resolve(name, version, draws=False)

    def draw(self, name: str, version: str | None = None) -> VersionEntry:
        """Pick the version for one request, at random by weight if an alias is split."""
        return self._resolve(name, version, draws=True)

    def traffic(
        self,
        name: str,
        alias: str = DEFAULT_ALIAS,
        routing: Routing | None = None,
        without: Collection[int] = (),
    ) -> dict[int, float]:
        """The share of an alias's requests that each version answers. Empty if they all fail.

        With `routing`, or `without` some versions, the shares after that change.
        """
        versions = {n: each for n, each in self.models.get(name, {}).items() if n not in without}
        if not versions or (routing := routing or self.routings[name]).fault:
            return {}
        weights = _choices(versions, routing.aliases.get(alias, {}))
        if not weights and alias == DEFAULT_ALIAS:
            default = _default(versions, must_serve=False)
            weights = {} if default.is_staged else {default.version.number: 1}
        total = sum(weights.values())
        return {n: weight / total for n, weight in weights.items() if versions[n].status == "ready"}

    def next_in_line(self, name: str) -> list[int]:
        """The ready versions, in the order in which they take the traffic that no alias steers."""
        entries = reversed(self.models.get(name, {}).items())
        return [n for n, entry in entries if entry.status == "ready" and not entry.is_staged]

    def with_traffic(
        self, name: str, routing: Routing | None = None, without: Collection[int] = ()
    ) -> list[VersionEntry]:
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
            model
            for name in self.models
            for entry in self.with_traffic(name)
            if entry.deployment
            for model in entry.deployment.models
        }

    def files_of_dormant_versions(self) -> set[str]:
        """The build cache's keys for the files of dormant versions."""
        files = set()
        for versions in self.models.values():
            for entry in (each for each in versions.values() if each.state is DORMANT):
                base = entry.version.contents
                for contents in (base, *(each.contents(base) for each in entry.variants.values())):
                    files |= {contents.file, contents.digest}
        return files

    def newest(self, name: str) -> VersionEntry | None:
        """The version that the next one builds on. An upload that never loaded does not count."""
        versions = reversed(self.models.get(name, {}).values())
        sound = (
            v for v in versions if not (v.version.fault or (v.failure and v.version.unchecked))
        )
        return next(sound, None)

    def aliases(self, name: str) -> dict[str, Weights]:
        self.versions(name)
        return self.routings[name].aliases

    def add(self, entry: VersionEntry, routing: Routing) -> VersionEntry:
        """`routing` counts only for a name that is new."""
        name, number = entry.version.name, entry.version.number
        entry.follow(self.routings.setdefault(name, routing))
        self.models[name] = dict(sorted({**self.models.get(name, {}), number: entry}.items()))
        return entry

    def remove(self, name: str, number: int) -> Deployment | None:
        entry = self.models.get(name, {}).pop(number, None)
        return entry.delete() if entry else None

    def remove_if_empty(self, name: str) -> None:
        if self.models.get(name) == {}:
            del self.models[name], self.routings[name]

    def has(self, entry: VersionEntry) -> bool:
        return self.models.get(entry.version.name, {}).get(entry.version.number) is entry

    def set_routing(self, name: str, routing: Routing) -> None:
        if name in self.models:
            self.routings[name] = routing
            for entry in self.models[name].values():
                entry.follow(routing)

    def chosen(self, name: str, version: str | None) -> list[VersionEntry]:
        """All versions, or one by its number: an alias may stand for several."""
        if version is None:
            return list(self.versions(name).values())
        if not version.isdecimal():
            raise NotFound(f"Name the version by its number, not as {version!r:.40}.")
        return [self.find(name, version)]

    def versions(self, name: str) -> dict[int, VersionEntry]:
        versions = self.models.get(name)
        if not versions:
            check_name(name)
            raise NotFound(f"There is no model {name!r}. Upload it, or see GET /models.")
        return versions

    def _resolve(self, name: str, version: str | None, draws: bool) -> VersionEntry:
        versions = self.models.get(name) or self.versions(name)
        routing = self.routings[name]
        if routing.fault and draws and not (version and version.isdecimal()):
            raise NotReady(
                f"The aliases of {name!r} are unknown, so requests must give a version's number. "
                f"{routing.fault}"
            )
        aliases = routing.aliases
        if aliases and (choices := _choices(versions, aliases.get(version or DEFAULT_ALIAS, {}))):
            if draws and len(choices) > 1:
                return versions[random.choices(list(choices), list(choices.values()))[0]]
            return versions[max(choices, key=choices.__getitem__)]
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


def _choices(versions: dict[int, VersionEntry], weights: Weights) -> Weights:
    """An alias's ready versions or, if none is, the others, so that the error can say why."""
    named = {n: weight for n, weight in weights.items() if weight and n in versions}
    return {n: weight for n, weight in named.items() if versions[n].status == "ready"} or named


def _default(versions: dict[int, VersionEntry], must_serve: bool) -> VersionEntry:
    for entry in reversed(versions.values()):
        if not entry.is_staged and entry.state not in _PASSED_OVER:
            return entry
    newest = ([v for v in versions.values() if not v.is_staged] or list(versions.values()))[-1]
    if must_serve and newest.is_staged:
        raise NotReady(
            f"Every version of {newest.version.name!r} is staged. Name one, or set the alias "
            f"`{DEFAULT_ALIAS}`."
        )
    return newest
