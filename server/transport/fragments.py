"""A WebSocket client's bytes, handed to the parser a little at a time.

The parser would wait for the whole of a frame, and then copy it three times over in one step. So a
large frame is cut into fragments of the same message, as RFC 6455 (5.4) lets any go-between do.
"""

import struct

FRAGMENT_BYTES = 32 << 10  # a multiple of four, so that each can keep the frame's mask
MOST_FRAMES = 64  # in one turn of the event loop

_FIN = _MASKED = 0x80  # in the first byte, and in the second
_LENGTH_BYTES = {126: 2, 127: 8}
_FRAGMENT_HEAD = struct.Struct("!BBH4s")


class Fragmenter:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._waiting = bytearray()
        self._left_bytes = 0  # of the large frame that is being cut
        self._first = 0  # its next fragment's first byte, were that the last
        self._mask = b""
        self.was_busy = False  # the last `take` was a full turn's work

    @property
    def waiting_bytes(self) -> int:
        """Above 0 for as long as a frame is unfinished."""
        return len(self._waiting) or min(self._left_bytes, 1)

    def feed(self, data: bytes) -> None:
        self._waiting += data

    def take(self) -> bytes:
        """Whole frames, none of them large."""
        frames: list[bytes | bytearray] = []
        while self._waiting and len(frames) < MOST_FRAMES:
            if not (frame := self._fragment() if self._left_bytes else self._frame()):
                break
            frames.append(frame)
        taken = b"".join(frames)
        self.was_busy = len(frames) == MOST_FRAMES or len(taken) > 4 * FRAGMENT_BYTES
        return taken

    def _frame(self) -> bytes | bytearray:
        waiting = self._waiting
        if len(waiting) < 2:
            return b""
        length, mask_at = waiting[1] & ~_MASKED, 2
        if length in _LENGTH_BYTES:
            mask_at += _LENGTH_BYTES[length]
            length = int.from_bytes(waiting[2:mask_at])
        is_masked, start = waiting[1] & _MASKED, mask_at + 4
        if is_masked and len(waiting) < start:
            return b""
        if not is_masked or length > self._most_bytes:
            return self._pop(len(waiting))  # the parser refuses it on sight
        if length <= FRAGMENT_BYTES:
            return self._pop(start + length)
        self._first, self._mask, self._left_bytes = (
            waiting[0],
            bytes(waiting[mask_at:start]),
            length,
        )
        del waiting[:start]
        return self._fragment()

    def _fragment(self) -> bytes:
        if not (data := self._pop(min(self._left_bytes, FRAGMENT_BYTES))):
            return b""
        self._left_bytes -= len(data)
        first = self._first & ~_FIN if self._left_bytes else self._first
        self._first &= _FIN  # those that follow are continuations
        return _FRAGMENT_HEAD.pack(first, _MASKED | 126, len(data), self._mask) + data

    def _pop(self, size_bytes: int) -> bytearray:
        """Take exactly `size_bytes`, or nothing if fewer have arrived."""
        if len(self._waiting) < size_bytes:
            return bytearray()
        data = self._waiting[:size_bytes]
        del self._waiting[:size_bytes]
        return data
