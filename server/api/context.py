"""What the control plane's routes work with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request

from duolane.models.registry import Registry
from duolane.server.api.description import Description, describe
from duolane.server.api.variant_description import describe_variants
from duolane.server.config import Settings
from duolane.server.engine.builder import Builder
from duolane.server.engine.dispatcher import Dispatcher
from duolane.server.engine.quarantine import Quarantine
from duolane.server.engine.recovery import Recovery
from duolane.server.engine.residency import Residency
from duolane.server.engine.supervisor import Supervisor
from duolane.server.engine.upkeep import Upkeep
from duolane.server.engine.versions.lifecycle import Lifecycle
from duolane.server.engine.versions.roster import ServedVersion
from duolane.server.engine.versions.variants import Variants
from duolane.server.engine.workers.stations import Stations
from duolane.server.metrics import Metrics
from duolane.server.reporting import Reporter
from duolane.server.service import Service


@dataclass(slots=True)
class Context:
    settings: Settings
    staging: Path
    registry: Registry
    stations: Stations
    lifecycle: Lifecycle
    metrics: Metrics
    service: Service
    dispatcher: Dispatcher
    builder: Builder
    reporter: Reporter
    residency: Residency
    supervisor: Supervisor
    quarantine: Quarantine
    recovery: Recovery
    upkeep: Upkeep
    variants: Variants
    is_ready: bool = False
    is_stopping: bool = False

    def describe(self, served: ServedVersion) -> Description:
        described = describe(served, self.lifecycle, self.stations)
        described.variants = describe_variants(
            served, self.variants.attempts(served), self.stations
        )
        return described


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Server = Annotated[Context, Depends(_context)]
