"""Our HTTP/1.1, with clients that are unusual but within their rights."""

import asyncio
import json
import socket
from collections import Counter
from contextlib import suppress

import pytest

from duolane.server.config import read_settings
from duolane.server.telemetry.readiness import Readiness
from duolane.server.transport.budget import Budget
from duolane.server.transport.http import KEEP_ALIVE_S, HttpConnection
from duolane.server.transport.port import CHECK_EVERY_S, PortState
from duolane.server.transport.status import OK, Reply
from tests.wire import ROW, connected, head, reply

TWOS = {"y": [[2, 2, 2]]}


def posted(model, *lines, body=ROW, version="1.1"):
    lines = f"POST /models/{model}/predict HTTP/{version}", "Host: localhost", *lines
    return "\r\n".join([*lines, "", ""]).encode() + body


def answers(data):
    """The status and the body of each answer in these bytes."""
    return [
        (int(part[:3]), part.partition(b"\r\n\r\n")[2]) for part in data.split(b"HTTP/1.1 ")[1:]
    ]


def test_an_idle_connection_outlasts_the_client_timeout_and_is_closed_at_its_own():
    async def idle_s():
        port = PortState(read_settings(), Budget(1 << 20), Counter(), Readiness())
        connection = HttpConnection(port, lambda request: request.respond(Reply(OK, b"", b"hello")))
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


def test_an_offer_of_http2_is_ignored_and_the_body_is_read(server, double):
    """Java's HttpClient makes it by default."""
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
    request = posted(double, *offer, f"Content-Length: {len(ROW)}")
    with connected(server) as connection:
        for _ in range(2):
            connection.sendall(request)
            assert reply(connection)[1]["outputs"] == TWOS


def test_pipelined_requests_of_both_planes_are_answered_in_order(server, double):
    sized = f"Content-Length: {len(ROW)}"
    requests = [
        posted(double, sized),
        b"HEAD /dashboard/static/logo.svg HTTP/1.1\r\nHost: localhost\r\n\r\n",
        posted("nobody", sized),
        b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n",
        posted(double, sized, "Connection: close"),
    ]
    with connected(server, b"".join(requests)) as connection:
        found = answers(connection.makefile("rb").read())
    assert [status for status, _ in found] == [200, 200, 404, 200, 200]
    assert found[1][1] == b"" and json.loads(found[4][1])["outputs"] == TWOS


def test_a_request_may_come_a_byte_at_a_time(server, double):
    with connected(server) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in posted(double, f"Content-Length: {len(ROW)}"):
            connection.sendall(bytes([byte]))
        assert reply(connection)[1]["outputs"] == TWOS


def test_a_trailer_is_not_taken_for_a_header(server, double):
    chunks = b"%x\r\n%b\r\n0\r\nX-Deadline-Ms: soon\r\n\r\n" % (len(ROW), ROW)
    with connected(server, posted(double, "Transfer-Encoding: chunked", body=chunks)) as connection:
        assert reply(connection)[1]["outputs"] == TWOS


def test_a_body_is_asked_for_when_its_client_expects_that(server, double):
    request = posted(double, f"Content-Length: {len(ROW)}", "Expect: 100-continue", body=b"")
    with connected(server, request) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(ROW)
        assert reply(connection)[1]["outputs"] == TWOS


@pytest.mark.parametrize("lines", [(), ("Connection: keep-alive",)])
def test_an_http_1_0_client_is_answered_and_its_connection_closed(server, double, lines):
    request = posted(double, f"Content-Length: {len(ROW)}", *lines, version="1.0")
    with connected(server, request) as connection:
        [(status, body)] = answers(connection.makefile("rb").read())
    assert (status, json.loads(body)["outputs"]) == (200, TWOS)


def test_a_flood_of_offers_ends_its_connection_and_nothing_else(server, double):
    offers = b"GET /v2 HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n" * 2000
    with connected(server, posted(double, "Content-Length: 1", body=b"")) as connection:
        server.get("/v2")
        with suppress(ConnectionError):
            connection.sendall(b"x" + offers)
            assert len(answers(connection.makefile("rb").read())) < 2000
    assert "RecursionError" not in server.log


def test_nothing_is_run_after_an_answer_that_closes_the_connection(server, double):
    lines = f"Content-Length: {len(ROW)}", "Expect: 100-continue", "Origin: http://elsewhere.test"
    with connected(server, posted(double, *lines, body=b"")) as connection:
        assert reply(connection)[0] == 403
        connection.sendall(ROW + head(f"/models/{double}", 0, "DELETE"))
        assert connection.recv(1) == b""
    assert server.answer(double, ROW)["outputs"] == TWOS


@pytest.mark.parametrize(
    ("line", "status"), [("POST /models/%s/predict", 200), ("PATCH /models/%s/config", 400)]
)
def test_a_length_may_have_any_number_of_zeros_in_front(server, double, line, status):
    request = f"{line % double} HTTP/1.1\r\nContent-Length: {len(ROW):05000}\r\n\r\n"
    with connected(server, request.encode()) as connection:
        server.get("/v2")
        connection.sendall(ROW)
        assert reply(connection)[0] == status


@pytest.mark.parametrize("line", ["DELETE /models/%s/stream", "DELETE /models/%s"])
def test_only_a_stream_is_upgraded_to_a_websocket(server, double, line):
    upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    request = f"{line % double} HTTP/1.1\r\n{upgrade}Sec-WebSocket-Key: {'A' * 22}==\r\n\r\n"
    with connected(server, request.encode()) as connection:
        assert reply(connection)[0] == 400
