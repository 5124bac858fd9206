"""The state that every view of the page follows: the models, their traffic and the uploads."""

import asyncio
from time import monotonic_ns, thread_time_ns
from typing import Any

import msgspec
from msgspec import Raw, Struct

from duolane.models.errors import BadInput, NotFound
from duolane.server.admin.description import Describer
from duolane.server.dashboard.offer import offer_of
from duolane.server.deployments.versions.states import VersionEntry

# Asking does not count against a key's rate, so this bounds its cost, for all pages together.
SHARE_OF_A_CORE = 0.05


class State(Struct, frozen=True, kw_only=True):
    access: dict[str, Any]
    models: list[Raw]  # the version of each that serves
    shown: Raw | None  # the version that the page asked about
    uploads: list[dict[str, Any]]
    max_upload_bytes: int
    max_body_bytes: int
    ask_again_ms: int


class Listing:
    """Describes the models once for all the pages that are waiting."""

    def __init__(self, describer: Describer) -> None:
        self._describer = describer
        self._index = describer.index
        self._turn = asyncio.Lock()
        self._models: dict[str, Raw] = {}
        self._described: dict[tuple[str, int], Raw] = {}  # by version, since the listing began
        self._begun_ns = 0
        self._rests_until_ns = 0

    async def models(self) -> dict[str, Raw]:
        """By name, in order, and never older than the call."""
        asked_ns = monotonic_ns()
        async with self._turn:
            if self._begun_ns <= asked_ns:
                await asyncio.sleep((self._rests_until_ns - monotonic_ns()) / 1e9)
                begun_ns, models = monotonic_ns(), {}
                self._described.clear()
                for name in sorted(self._index.models):
                    if described := self.version(name):
                        models[name] = described
                    await asyncio.sleep(0)  # requests go first
                self._begun_ns, self._models = begun_ns, models
            return self._models

    def version(self, name: str, version: str | None = None) -> Raw | None:
        """No older than the last listing."""
        try:
            entry = self._index.find(name, version)
        except (NotFound, BadInput):
            return None
        if (key := (name, entry.version.number)) not in self._described:
            started_ns = thread_time_ns()
            self._described[key] = self._describe(entry)
            rest_ns = round((thread_time_ns() - started_ns) / SHARE_OF_A_CORE)
            self._rests_until_ns = max(self._rests_until_ns, monotonic_ns()) + rest_ns
        return self._described[key]

    def _describe(self, entry: VersionEntry) -> Raw:
        description, deployment = self._describer.describe(entry), entry.deployment
        # The page does not show the config, which may hold thousands of labels.
        facts = description.model_dump(mode="json", exclude={"config", "files"})
        is_loaded = deployment and (
            description.lanes or description.steps or description.generation
        )
        offer = offer_of(deployment.current()) if deployment and is_loaded else None
        return Raw(msgspec.json.encode(facts | {"offer": offer}))
