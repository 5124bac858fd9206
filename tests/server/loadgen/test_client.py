"""The client against a server that does as each request's path says."""

import socket
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from duolane.models.errors import BadInput, SetupError
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import PlannedRequest, RequestClass
from duolane.server.loadgen.client import ask, closed_loop, open_loop, require_ok
from duolane.server.loadgen.report import NO_ANSWER, RequestResult
from duolane.server.loadgen.wire import Address

CROWD = 100  # more than the client has connections for at first


class Puppet(ThreadingHTTPServer):
    request_queue_size = 2 * CROWD

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.crowd = threading.Barrier(CROWD)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Puppet

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        match self.path:
            case "/echo":
                self.answer(200, body)
            case "/port":
                self.answer(200, str(self.client_address[1]).encode())
            case "/refuse":
                self.answer(429, b'{"error": "Too busy."}')
            case "/crowd":
                self.server.crowd.wait(timeout=30)
                self.answer(200, b"")
            case "/last":
                self.close_connection = True
                self.answer(200, b"")
            case "/garble":
                self.wfile.write(b"not HTTP\r\n")
            case "/drop":
                self.close_connection = True
            case "/ignore":
                pass

    def answer(self, status: int, body: bytes) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Duolane-Mode", "latency")
        self.send_header("Connection", "close" if self.close_connection else "keep-alive")
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def address() -> Iterator[Address]:
    with Puppet() as puppet:
        threading.Thread(target=puppet.serve_forever, daemon=True).start()
        yield Address("127.0.0.1", puppet.server_port)
        puppet.shutdown()


def send(
    address: Address, paths: list[str], at_s: float = 0, deadline_ms: float | None = None
) -> list[RequestResult]:
    classes = {path: RequestClass(path, deadline_ms) for path in paths}
    requests = {classes[path]: [wire.post(address, path)] for path in classes}
    return open_loop(address, [PlannedRequest(at_s, classes[path]) for path in paths], requests)


def test_a_large_body_in_pieces_arrives_whole(address: Address) -> None:
    pieces = b"head", bytes(range(256)) * 20_000
    assert ask(address, wire.post(address, "/echo", *pieces)).body == b"".join(pieces)


def test_requests_go_out_while_earlier_ones_wait(address: Address) -> None:
    assert [outcome.status for outcome in send(address, ["/crowd"] * CROWD)] == [200] * CROWD


def test_every_request_ends_once_whatever_the_server_does(address: Address) -> None:
    statuses = {"/echo": 200, "/last": 200, "/refuse": 429, "/garble": 0, "/drop": 0}
    outcomes = send(address, list(statuses) * 20)
    ends = Counter((outcome.arrival.request_class.name, outcome.status) for outcome in outcomes)
    assert ends == dict.fromkeys(statuses.items(), 20)


def test_a_silent_server_does_not_hang_the_run(address: Address) -> None:
    assert [o.status for o in send(address, ["/ignore"], deadline_ms=1)] == [NO_ANSWER]


def test_latency_counts_from_the_planned_time_even_when_the_send_is_late(address: Address) -> None:
    (outcome,) = send(address, ["/echo"], at_s=-60, deadline_ms=30_000)
    assert outcome.latency_ms > outcome.send_lag_ms >= 60_000
    assert (outcome.status, outcome.lane, outcome.on_time) == (200, "latency", False)


def test_nothing_is_sent_before_its_time(address: Address) -> None:
    (outcome,) = send(address, ["/echo"], at_s=0.05)
    assert outcome.send_lag_ms >= 0


def test_a_closed_loop_keeps_to_its_connections(address: Address) -> None:
    answers = closed_loop(address, [wire.post(address, "/port")], connections=3, seconds=0.2)
    assert len({answer.body for answer in answers}) == 3


def test_the_servers_own_reason_is_passed_on(address: Address) -> None:
    with pytest.raises(BadInput, match="429: Too busy"):
        require_ok(ask(address, wire.post(address, "/refuse")))


def test_a_server_that_is_not_there_is_named() -> None:
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = Address(*not_listening.getsockname())
        with pytest.raises(SetupError, match=f"No answer from http://{address}"):
            ask(address, wire.get(address, "/"))


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://127.0.0.1:port", "127.0.0.1/v2", ""])
def test_a_url_that_cannot_be_used_is_refused(url: str) -> None:
    with pytest.raises(BadInput, match="HOST:PORT"):
        Address.parse(url)
