"""Compressed bodies. Both directions run in a thread, as zlib leaves the event loop free."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Callable

from duolane.models.errors import BadInput, TooLarge
from duolane.server.transport.buffers import Collector, cut
from duolane.server.transport.status import Reply

# Each with zlib's `wbits`. An answer is compressed only when Accept-Encoding is exactly one of
# them: libraries send a list unasked, and their callers should not lose time to it.
ENCODINGS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
STEP_BYTES = 1 << 20


async def expand(
    body: bytes, content_encoding: bytes, max_bytes: int, claim: Callable[[int], object]
) -> bytes:
    """Decompress a body, up to `max_bytes`. `claim` gets each step's size, and may raise."""
    encoding = content_encoding.decode("latin-1").lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise BadInput(f"Content-Encoding {encoding!r:.40} is not supported. Use gzip or deflate.")
    read = (
        _inflater(body) if encoding == "deflate" else gzip.GzipFile(fileobj=io.BytesIO(body)).read
    )
    expanded = Collector(max_bytes)
    while True:
        try:
            piece = await asyncio.to_thread(read, STEP_BYTES)
        except (zlib.error, gzip.BadGzipFile, EOFError) as error:
            problem = f"Content-Encoding is {encoding}, but the body is not: {error}."
            raise BadInput(problem) from error
        if expanded.size_bytes + len(piece) > max_bytes:
            raise TooLarge(f"The body expands past {max_bytes >> 20} MiB (--max-body-mib).")
        claim(len(piece))
        expanded.write(piece)
        if len(piece) < STEP_BYTES:
            return expanded.take()


async def compress(reply: Reply, encoding: bytes, claim: Callable[[int], object]) -> Reply:
    stream = zlib.compressobj(1, wbits=ENCODINGS[encoding])
    packed = Collector(reply.size_bytes + STEP_BYTES)
    for piece in cut(reply.pieces, STEP_BYTES):
        claim(len(text := await asyncio.to_thread(stream.compress, piece)))
        packed.write(text)
    packed.write(stream.flush())
    return Reply(
        reply.status, reply.headers + b"content-encoding: %b\r\n" % encoding, packed.take()
    )


def _inflater(body: bytes) -> Callable[[int], bytes]:
    """Reads as a file does: it gives less than it is asked for only at the end."""
    stream, source = zlib.decompressobj(), io.BytesIO(body)

    def read(size: int) -> bytes:
        piece = b""
        while len(piece) < size and not stream.eof:
            given = stream.unconsumed_tail or source.read(STEP_BYTES)
            piece += (more := stream.decompress(given, size - len(piece)))
            if not (given or more):
                raise EOFError("it is cut short")
        if stream.eof and (stream.unused_data or source.read(1)):
            raise EOFError("other bytes follow it")
        return piece

    return read
