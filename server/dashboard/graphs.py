"""Has the builder outline a version's graph, and keeps the last few."""

import asyncio
import tempfile
from pathlib import Path

from duolane.backends.inspection.layers import Outlined
from duolane.models.errors import NotReady
from duolane.server.build.builder import Builder, Urgency
from duolane.server.build.messages import Outline
from duolane.server.deployments.loaded_model import Deployment

KEPT_GRAPHS = 8

Key = tuple[int, bool]  # a deployment, and whether it is tuned


class Graphs:
    def __init__(self, builder: Builder, staging: Path, activation_mib: int | None) -> None:
        self._builder = builder
        self._staging = staging
        self._budget_bytes = activation_mib << 20 if activation_mib else None
        self._kept: dict[Key, Outlined] = {}
        self._making: dict[Key, asyncio.Task[None]] = {}

    async def get(self, deployment: Deployment, again: bool) -> Outlined:
        """Callers that come while it is being made share the one job."""
        key = deployment.id, any(instance.is_tuned for instance in deployment.model.instances)
        if again or key not in self._kept:
            if key not in self._making:
                # Not the request's own task: this must end when the version is unloaded.
                self._making[key] = deployment.background.start(self._make(deployment, key))
                self._making[key].add_done_callback(lambda _: self._making.pop(key))
            await asyncio.wait([task := self._making[key]])
            if task.cancelled():
                raise NotReady("The version was unloaded while its layers were being timed.")
            task.result()
        return self._kept[key]

    async def _make(self, deployment: Deployment, key: Key) -> None:
        signature, sample = next(iter(deployment.model.facts.samples.items()), ((), None))
        plan = deployment.model.plans.compiled.get(signature)
        job = Outline(
            model=str(deployment.model.facts.file),
            device=plan.instances[0].device if plan else None,
            sample=str(sample) if sample else None,
            host_nodes=deployment.config.host_nodes,
            memory_budget_bytes=self._budget_bytes,
        )
        with tempfile.TemporaryDirectory(dir=self._staging) as scratch:
            graph = await self._builder.run(job, Path(scratch, "job"), Outlined, Urgency.SHAPE)
        self._kept[key] = graph
        if len(self._kept) > KEPT_GRAPHS:
            del self._kept[next(iter(self._kept))]
