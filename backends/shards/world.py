"""The ranks of a group, joined by MPI. Importing this starts MPI, so only a rank does.

Rank 0 leads: it sends the others its orders. Nothing that crosses is ever unpickled.
"""

import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

from duolane.backends.opencl.decoder.table import LOGITS
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.backends.shards.parts import Manifest
from duolane.models.spec import Tensors

LEADER = 0
WorldFailed = MPI.Exception


class World:
    def __init__(self) -> None:
        self._all = MPI.COMM_WORLD
        self.rank, self.size = self._all.rank, self._all.size
        self.all_reduce_ns = 0  # so far, with the waits for slower ranks
        self._status = MPI.Status()
        self._all.Barrier()
        _unlink_shared_memory()

    def send(self, message: bytes, rank: int) -> None:
        self._all.Send(message, rank)

    def receive(self) -> bytearray | None:
        """A message that is waiting. MPI's own ways to wait would keep a core busy."""
        if not self._all.Iprobe(status=self._status):
            return None
        message = bytearray(self._status.count)
        self._all.Recv(message, self._status.source)
        return message

    def run(self, part: PlanRunner, manifest: Manifest, inputs: Tensors) -> Tensors:
        """Every rank calls this with the same inputs. The leader's outputs are the model's."""
        running = part.run_part(inputs)
        try:
            while True:
                partial_sum = next(running)
                started_ns = time.monotonic_ns()
                self._all.Allreduce(MPI.IN_PLACE, partial_sum)
                self.all_reduce_ns += time.monotonic_ns() - started_ns
        except StopIteration as ended:
            outputs: Tensors = ended.value
        if not manifest.logits:
            return outputs
        own = np.ascontiguousarray(outputs[LOGITS][:, : manifest.logits[self.rank]])
        if self.rank != LEADER:
            self._all.Gatherv(own, None)
            return outputs
        counts = len(own) * np.array(manifest.logits)
        self._all.Gatherv(own, (flat := np.empty(counts.sum(), own.dtype), counts))
        pieces = zip(np.split(flat, counts.cumsum()[:-1]), manifest.logits, strict=True)
        return {LOGITS: np.hstack([piece.reshape(len(own), width) for piece, width in pieces])}


def _unlink_shared_memory() -> None:
    """MPICH removes its file in /dev/shm only when it is finalized, and ranks are killed."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if (name := line.split()[-1]).startswith("/dev/shm/mpich_shm_"):
            Path(name).unlink(missing_ok=True)
