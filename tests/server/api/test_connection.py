import asyncio
import socket

import uvicorn
from uvicorn.server import ServerState

from duolane.server.api.connection import CONNECTION, Connection
from duolane.server.api.status import OK, Reply

REQUEST = b"POST /%b HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n%b\r\nhi"


async def name_the_path(scope, receive, send):
    await scope[CONNECTION].answer(scope, Reply(OK, [], scope["raw_path"]), send)


def until_closed(sent, keep_alive_s):
    async def talk():
        config = uvicorn.Config(name_the_path, timeout_keep_alive=keep_alive_s, log_config=None)
        ours, theirs = socket.socketpair()
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: Connection(config, ServerState(), {}), theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(sent)
        try:
            return await asyncio.wait_for(reader.read(), 30)
        finally:
            writer.close()

    return asyncio.run(talk())


def test_pipelined_requests_are_answered_in_order_and_an_idle_connection_is_closed():
    answers = until_closed(b"".join(REQUEST % (path, b"") for path in (b"a", b"b", b"c")), 0.05)
    assert [answer[-2:] for answer in answers.split(b"HTTP/1.1 200")[1:]] == [b"/a", b"/b", b"/c"]


def test_a_request_to_close_is_obeyed():
    assert until_closed(REQUEST % (b"a", b"Connection: close\r\n"), 600).endswith(b"\r\n\r\n/a")
