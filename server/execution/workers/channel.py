"""The server's end of the packet socket to a worker. It never blocks the event loop."""

import asyncio
import os
import select
import socket
from collections import deque
from collections.abc import Callable
from time import monotonic_ns

import msgspec

from duolane.server.execution.workers.messages import LARGEST_PACKET, Command, Reply

_encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(Reply)


class Channel:
    def __init__(
        self, ours: socket.socket, on_reply: Callable[[Reply], None], on_end: Callable[[], None]
    ) -> None:
        self._socket = ours
        self._on_reply = on_reply
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._packet = memoryview(bytearray(LARGEST_PACKET))
        self._outbox: deque[bytes] = deque()
        self._poller = select.poll()
        self._poller.register(ours, select.POLLIN)
        ours.setblocking(False)
        self._loop.add_reader(ours.fileno(), self._receive)

    def send(self, command: Command) -> None:
        self._outbox.append(_encode(command))
        if len(self._outbox) == 1 and not self._flush():
            self._loop.add_writer(self._socket.fileno(), self._on_writable)

    def spin(self, until_ns: int) -> None:
        """Wait for a reply without sleeping, since waking takes as long as a tiny model's run."""
        while not self._poller.poll(0):
            if monotonic_ns() > until_ns:
                return
            os.sched_yield()  # the worker may need this core
        self._receive()

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()

    def _flush(self) -> bool:
        while self._outbox:
            try:
                self._socket.send(self._outbox[0])
            except BlockingIOError:
                return False
            except ConnectionError:
                pass  # `_receive` is about to learn of the end
            self._outbox.popleft()
        return True

    def _on_writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._socket.fileno())

    def _receive(self) -> None:
        try:
            reply = _decoder.decode(self._packet[: self._socket.recv_into(self._packet)])
        except BlockingIOError:
            return
        except (ConnectionError, msgspec.DecodeError):  # an empty packet is the end of the stream
            self._on_end()
        else:
            self._on_reply(reply)
