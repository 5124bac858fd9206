"""Compressed bodies. Both directions run in a thread, as zlib leaves the event loop free."""

import asyncio
import gzip
import io
import zlib

from duolane.models.errors import BadInput, TooLarge
from duolane.server.api.status import Reply

# Each with zlib's `wbits`. An answer is compressed only when Accept-Encoding is exactly one of
# them: libraries send a list unasked, and their callers should not lose time to it.
ENCODINGS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


async def expand(body: bytes, content_encoding: bytes, max_bytes: int) -> bytes:
    """Stops at the limit, however much more the body would give."""
    encoding = content_encoding.decode("latin-1").lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise BadInput(f"Content-Encoding {encoding!r:.40} is not supported. Use gzip or deflate.")
    read = _inflate if encoding == "deflate" else _gunzip
    try:
        expanded = await asyncio.to_thread(read, body, max_bytes + 1)
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise BadInput(f"Content-Encoding is {encoding}, but the body is not: {error}.") from error
    if len(expanded) > max_bytes:
        raise TooLarge(f"The body expands past {max_bytes >> 20} MiB (--max-body-mib).")
    return expanded


async def compress(reply: Reply, encoding: bytes) -> Reply:
    body = await asyncio.to_thread(zlib.compress, reply.body, 1, ENCODINGS[encoding])
    return Reply(reply.status, [*reply.headers, (b"content-encoding", encoding)], body)


def _gunzip(body: bytes, most_bytes: int) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(body)) as file:
        return file.read(most_bytes)


def _inflate(body: bytes, most_bytes: int) -> bytes:
    stream = zlib.decompressobj()
    expanded = stream.decompress(body, most_bytes)
    if len(expanded) < most_bytes and (stream.unused_data or not stream.eof):
        raise EOFError("other bytes follow it" if stream.eof else "it is cut short")
    return expanded
