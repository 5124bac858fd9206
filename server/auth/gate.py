"""The one check of a caller, whatever the protocol."""

from collections.abc import Mapping
from time import monotonic_ns

from duolane.models.errors import Forbidden, SetupError
from duolane.server.auth.grant import Grant, Scope
from duolane.server.auth.keys import Keys
from duolane.server.auth.origins import Origins
from duolane.server.config import Settings

EVERYTHING = Grant()


class Gate:
    def __init__(self, settings: Settings, is_loopback: bool) -> None:
        if settings.api_keys and settings.no_auth:
            raise SetupError("--api-keys and --no-auth contradict each other. Give one.")
        if not (is_loopback or settings.api_keys or settings.no_auth):
            raise SetupError(
                f"On {settings.host}, anyone who can reach this machine could upload and delete "
                "models. Give --api-keys FILE, or --no-auth if something else keeps them out."
            )
        self.keys = Keys(settings.api_keys) if settings.api_keys else None
        hosts = f"{settings.allowed_hosts},{settings.host}"
        is_local = settings.strict_hosts or not settings.no_auth
        self.origins = Origins(hosts, settings.allowed_origins, is_local)
        self._is_read_only = settings.read_only

    def identify(self, headers: Mapping[bytes, bytes]) -> Grant:
        if self.keys:  # a browser never sends a key by itself, so any page may try
            return self.keys.identify(headers)
        self.origins.check(headers)
        return EVERYTHING

    def admit(
        self,
        headers: Mapping[bytes, bytes],
        scope: Scope,
        model: str | None = None,
        changes: bool = False,
        spends: bool = True,
    ) -> Grant:
        """For one request, which counts against the key's rate."""
        grant = self.identify(headers)
        if grant is not EVERYTHING:
            grant.require(scope, model)
        if changes and self._is_read_only:
            raise Forbidden("This server takes no changes (--read-only).")
        if spends and grant.rate:
            grant.rate.take(monotonic_ns())
        return grant
