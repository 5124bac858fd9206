"""What the control plane's routes work with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request

from duolane.models.registry.registry import Registry
from duolane.server.admin.description import Description, describe
from duolane.server.admin.variant_description import describe_variants
from duolane.server.build.builder import Builder
from duolane.server.config import Settings
from duolane.server.deployments.faults.quarantine import Quarantine
from duolane.server.deployments.faults.recovery import Recovery
from duolane.server.deployments.faults.supervisor import Supervisor
from duolane.server.deployments.maintenance import Upkeep
from duolane.server.deployments.residency import Residency
from duolane.server.deployments.versions.control import Lifecycle
from duolane.server.deployments.versions.index import ServedVersion
from duolane.server.deployments.versions.variants import Variants
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import Stations
from duolane.server.inference.door import Service
from duolane.server.telemetry.metrics import Metrics
from duolane.server.telemetry.recorder import Reporter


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
