"""A server whose event loop keeps the longest gaps between its own heartbeats.

Its arguments are a port, and then flags of `duolane serve`. Whoever connects to that port is told
the gaps as JSON, and they start afresh.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import orjson

from duolane.server import app
from duolane.server.cli.main import app as command_line
from duolane.server.config import Settings

BEAT_S = 0.001
CLOCKS = {
    "stall, ms": time.monotonic,
    "of the loop's CPU, ms": time.thread_time,
    "of all threads' CPU, ms": time.process_time,
}


async def beating(
    serve: Callable[[Settings], Awaitable[None]], port: int, settings: Settings
) -> None:
    loop, longest_ms = asyncio.get_running_loop(), dict.fromkeys(CLOCKS, 0.0)

    def beat(before_s: dict[str, float]) -> None:
        now_s = {name: clock() for name, clock in CLOCKS.items()}
        for name, then_s in before_s.items():
            longest_ms[name] = max(longest_ms[name], 1000 * (now_s[name] - then_s))
        loop.call_later(BEAT_S, beat, now_s)

    def tell(_: asyncio.StreamReader, asker: asyncio.StreamWriter) -> None:
        asker.write(orjson.dumps(longest_ms))
        asker.close()
        longest_ms.update(dict.fromkeys(CLOCKS, 0.0))

    beat({})
    async with await asyncio.start_server(tell, "127.0.0.1", port):
        await serve(settings)


if __name__ == "__main__":
    app.serve = partial(beating, app.serve, int(sys.argv[1]))
    command_line(["serve", *sys.argv[2:]])
