"""A sharded model's parts, as the builder left them."""

from dataclasses import dataclass
from pathlib import Path

from duolane.server.build.messages import SHARDS_FOLDER, Sharded
from duolane.server.deployments.instance import ANY_ROWS, Instance
from duolane.server.execution.pool import WorkerHandle
from duolane.server.execution.workers.group import GroupProcess


@dataclass(frozen=True, slots=True)
class Parts:
    folder: Path
    built: Sharded

    def bytes_by_device(self, handle: WorkerHandle) -> dict[str, int]:
        return dict(zip(handle.places, self.built.rank_bytes, strict=True))

    async def load_in(self, handle: WorkerHandle) -> Instance:
        process, compiled = handle.process, self.built.compiled
        assert isinstance(process, GroupProcess)
        source = self.folder / SHARDS_FOLDER
        runner = await process.load_parts(source, self.built.rank_bytes, generates=not compiled)
        instance = Instance(handle, process.ranks[0].device, runner)
        if compiled:
            instance.report, instance.reach = compiled.report, compiled.reach
            instance.sizes = (ANY_ROWS if compiled.reach.any_rows else 1,)
        return instance
