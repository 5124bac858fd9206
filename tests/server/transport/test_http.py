import asyncio
import socket
from collections import Counter
from types import SimpleNamespace

import uvicorn
from uvicorn.server import ServerState

from duolane.server.config import read_settings
from duolane.server.transport.http import CONNECTION, Connection
from duolane.server.transport.pace import CHECK_EVERY_S
from duolane.server.transport.server import KEEP_ALIVE_S
from duolane.server.transport.status import OK, Reply
from tests.wire import head


async def say_hello(scope, receive, send):
    await scope[CONNECTION].answer(scope, Reply(OK, [], b"hello"), send)


def test_an_idle_connection_outlasts_the_client_timeout_and_is_closed_at_its_own():
    async def idle_s():
        context = SimpleNamespace(
            settings=read_settings(), metrics=SimpleNamespace(api_errors=Counter())
        )
        config = uvicorn.Config(say_hello, timeout_keep_alive=KEEP_ALIVE_S, log_config=None)
        connection = Connection(context, config=config, server_state=ServerState(), app_state={})
        ours, theirs = socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(head("/", 0))
        await reader.readuntil(b"hello")
        writer.close()
        for checks in range(1000):
            connection.check_pace()
            if connection.transport.is_closing():
                return checks * CHECK_EVERY_S
        return None

    assert asyncio.run(idle_s()) == KEEP_ALIVE_S
