"""What one caller may do."""

import math
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import structs

from duolane.models.errors import Forbidden, RateLimited
from duolane.server.scheduling.messages import Sla

Scope = Literal["metrics", "infer", "admin"]
SCOPES: tuple[Scope, ...] = ("metrics", "infer", "admin")  # each includes those before it


@dataclass(slots=True)
class Rate:
    """A token bucket, kept as the time at which it will be full again."""

    per_s: float
    burst: int
    _full_ns: int = field(default=0, compare=False)

    def take(self, now_ns: int) -> None:
        cost_ns = round(1e9 / self.per_s)
        full_ns = max(self._full_ns, now_ns) + cost_ns
        if (wait_ns := full_ns - now_ns - self.burst * cost_ns) > 0:
            raise RateLimited(
                f"This key is limited to {self.per_s:g} requests/s. Retry later.",
                retry_after_ms=math.ceil(wait_ns / 1e6),
            )
        self._full_ns = full_ns


@dataclass(frozen=True, slots=True)
class Grant:
    scope: Scope = "admin"
    models: tuple[str, ...] | None = None  # names, in which * stands for any text; None is all
    rate: Rate | None = None
    priority: int = 1  # the most urgent that it may ask for; 0 always ranks last
    key_id: str = ""  # tells keys apart while the server runs, and says nothing of the key

    def sees(self, model: str) -> bool:
        return self.models is None or any(fnmatchcase(model, name) for name in self.models)

    def require(self, scope: Scope, model: str | None = None) -> None:
        """Raise Forbidden if not allowed, without revealing whether the model exists."""
        if scope != self.scope and SCOPES.index(scope) > SCOPES.index(self.scope):
            raise Forbidden(f"This needs a key with the scope {scope}, not {self.scope}.")
        if self.models is not None and model is not None and not self.sees(model):
            raise Forbidden(f"This key is not for the model {model!r:.150}.")

    def capped(self, sla: Sla) -> Sla:
        if sla.priority and (sla.priority < self.priority or not self.priority):
            return structs.replace(sla, priority=self.priority)
        return sla
