"""A worker's loop, on a real socket."""

import socket
from contextlib import closing

import msgspec
import pytest

from duolane.backends.catalog import Catalog
from duolane.server.execution.workers.arena import Arena
from duolane.server.execution.workers.messages import Look
from duolane.server.execution.workers.worker_main import Footprint, WorkerLoop


@pytest.mark.parametrize("left", ["an unread reply", "an unanswered command"])
def test_the_loop_ends_without_an_error_when_the_server_has_died(tmp_path, left):
    server, worker = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if left == "an unread reply":
        worker.send(b"reply")
    else:
        server.send(msgspec.msgpack.encode(Look(1, "onnxruntime", "cpu")))
    server.close()
    with worker, closing(Arena()) as arena:
        assert WorkerLoop(worker, arena, Catalog(1, tmp_path), Footprint(0)).serve() is None
