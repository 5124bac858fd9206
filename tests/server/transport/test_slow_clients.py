"""Clients that stall, drip or do not read are dropped, and merely slow ones are served."""

import json
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from threading import Event

import grpc
import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from tests.live import NO_OPENCL, assert_error, at_once, eventually, free_port, running
from tests.onnx_models import model, npy, scale
from tests.uploads import zipped
from tests.wire import (
    ROW,
    connected,
    growing_less_than,
    grpc_stub,
    head,
    infer_message,
    reader_of,
    reply,
)

pytestmark = pytest.mark.slow

MIB = 1 << 20
PREDICT = "/models/k/predict"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--client-timeout-s", "2", "--max-body-mib", "16", "--max-queue-mib", "32"]
    flags += ["--run-timeout-s", "6"]
    flags += ["--grpc-port", str(free_port()), "--opencl-device", "none"]
    with running(tmp_path_factory.mktemp("slow") / "data", *flags) as server:
        server.upload("k", scale(2), NO_OPENCL)
        wide = "(float[1, 3] x) => (float[1000000, 3] y) { y = Expand(x, shape) }"
        server.upload("wide", model(wide, shape=[1_000_000, 3]), NO_OPENCL)
        yield server


def drip(server, first, piece, times=600):
    """Sends a piece every 0.1 s until there is an answer."""
    with connected(server, first) as connection:
        for _ in range(times):
            if select.select([connection], [], [], 0.1)[0]:
                break
            with suppress(ConnectionError):
                connection.sendall(piece)
        return reply(connection)


def is_open(server, connection):
    ends = psutil.Process(server.process.pid).net_connections()
    return connection.getsockname() in [end.raddr for end in ends]


def test_a_request_must_keep_coming(server):
    files = server.stored_files()
    steady = head(PREDICT, len(ROW) + 40 * 2000) + ROW
    *refused, served = at_once(
        [
            lambda: drip(server, b"POST /models/k/predict HTTP/1.1\r\n", b"a: b\r\n"),
            lambda: drip(server, head(PREDICT, 10_000), b" "),
            lambda: drip(server, head(PREDICT, MIB) + bytes(MIB - 1), b""),
            lambda: drip(server, head("/models/half", MIB, "PUT") + bytes(5000), b""),
            lambda: drip(server, head("/models/k/config", 100, "PATCH"), b""),
            lambda: drip(server, steady, b" " * 2000, times=40),
        ]
    )
    for status, body in refused:
        assert (status, body["code"]) == (408, "too_slow") and "--client-timeout-s" in body["error"]
    assert served[0] == 200
    eventually(lambda: server.stored_files() == files)


def test_a_connection_that_asks_for_nothing_is_closed_on_both_ports(server):
    host, _, port = server.grpc_address.partition(":")
    with connected(server) as http, socket.create_connection((host, port), 60) as other:
        assert http.recv(1) == b""
        with suppress(ConnectionError):
            other.makefile("rb").read()
        assert not is_open(server, other)


def test_waiting_for_the_server_is_not_held_against_a_client(server):
    with ThreadPoolExecutor() as pool, connected(server, head(PREDICT, len(ROW)) + ROW) as idle:
        assert reply(idle)[0] == 200
        with server.throughput_lane_held():
            waiting = pool.submit(server.answer, "k", ROW, mode="throughput")
            time.sleep(3.5)
        assert waiting.result()["outputs"] == {"y": [[2, 2, 2]]}
        idle.sendall(head(PREDICT, len(ROW)) + ROW)
        assert reply(idle)[0] == 200


def test_answers_that_are_not_read_are_bounded_and_then_dropped(server):
    with ExitStack() as stack:
        deaf = []
        for _ in range(6):
            deaf.append(stack.enter_context(connected(server)))
            deaf[-1].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        for connection in deaf:
            connection.sendall(head("/models/wide/predict", len(ROW)) + ROW)
        statuses = [connection.recv(12)[-3:] for connection in deaf]
        assert set(statuses) == {b"200", b"429"}
        eventually(lambda: not is_open(server, deaf[statuses.index(b"200")]))
    assert len(eventually(lambda: server.predict("wide", ROW).json().get("outputs"))["y"]) == 10**6


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_grpc_answers_that_are_not_read_count_against_the_same_budget(server, method):
    message, ended = infer_message("wide", np.ones((1, 3), np.float32)).SerializeToString(), Event()

    def requests():
        yield from [message] * (1 if method == "ModelInfer" else 3)
        ended.wait()

    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.grpc_address, options) as channel, ExitStack() as stack:
        stack.callback(ended.set)
        call = channel.stream_stream(f"/inference.GRPCInferenceService/{method}")
        deaf = [call(requests()) for _ in range(3)]
        eventually(lambda: server.predict("wide", b"not read").status_code == 429)
        assert server.predict("k", npy(np.ones((50_000, 3), np.float32))).status_code == 200
        eventually(lambda: server.predict("wide", b"not read").status_code == 400)
        with pytest.raises(grpc.RpcError):
            list(deaf[0])


def test_a_websocket_answer_that_is_not_read_is_dropped(server):
    with connected(server) as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        upgrade = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
        upgrade += f"Sec-WebSocket-Key: {'A' * 22}==\r\nHost: localhost\r\n"
        deaf.sendall(f"GET /models/wide/stream HTTP/1.1\r\n{upgrade}\r\n".encode())
        assert deaf.recv(4096).startswith(b"HTTP/1.1 101")
        refusals = server.metric("duolane_api_errors_total", code="too_slow")
        deaf.sendall(bytes([0x81, 0x80 | len(ROW), 0, 0, 0, 0]) + ROW)
        assert b'"frame":0' in deaf.recv(100)
        eventually(lambda: not is_open(server, deaf))
        assert server.metric("duolane_api_errors_total", code="too_slow") > refusals


def test_a_grpc_stream_may_be_idle_but_may_not_stall_within_a_message(server):
    message, ended = infer_message("k", np.ones((50_000, 3), np.float32)), Event()

    def after_a_while():
        ended.wait(60)
        yield message

    with grpc_stub(server) as patient, stalling_after(server, 50_000) as (stub, _):
        idle = patient.ModelStreamInfer(after_a_while())
        with pytest.raises(grpc.RpcError, match="--client-timeout-s"):
            next(stub.ModelStreamInfer(iter([message])))
        time.sleep(3)
        ended.set()
        assert next(idle).infer_response.raw_output_contents


def test_a_reading_process_that_hangs_is_replaced(server):
    npz = zipped({"x.npy": npy(np.ones((1, 3), np.float32))})
    server.answer("k", npz)
    reader_of(server).suspend()
    assert_error(server.predict("k", npz), 503, "worker_failed", "hung")
    assert server.answer("k", npz)["outputs"] == {"y": [[2, 2, 2]]}


def test_a_websocket_may_be_idle_but_may_not_stall_within_a_frame(server):
    url = f"ws://127.0.0.1:{server.port}/models/k/stream"
    with connect(url, proxy=None) as idle, connect(url, proxy=None) as stalled:
        stalled.socket.sendall(b"\x82\xfe\xff\xffmask" + bytes(1000))
        with pytest.raises(ConnectionClosedError, match="too_slow"):
            stalled.recv(60)
        idle.send(ROW)
        assert "outputs" in json.loads(idle.recv(60))


@contextmanager
def stalling_after(server, size_bytes):
    """A way to gRPC that passes on only the start of what a client sends."""
    host, _, port = server.grpc_address.partition(":")

    def copy(source, sink, left):
        with suppress(OSError):
            while left > 0 and (data := source.recv(min(left, MIB))):
                sink.sendall(data)
                left -= len(data)

    def relay():
        ends.append(near := listener.accept()[0])
        pool.submit(copy, far, near, 1 << 40)
        copy(near, far, size_bytes)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        ends = [far := socket.create_connection((host, port))]
        relaying = pool.submit(relay)
        try:
            with grpc_stub(server, address=f"127.0.0.1:{listener.getsockname()[1]}") as stub:
                yield stub, relaying.done
        finally:
            for end in ends:
                with end, suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)


def test_a_grpc_message_must_arrive_in_time(server):
    with stalling_after(server, 50_000) as (stub, _), pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(infer_message("k", np.ones((50_000, 3), np.float32)), timeout=60)
    assert caught.value.code().name in ("DEADLINE_EXCEEDED", "UNAVAILABLE")
    assert server.metric("duolane_api_errors_total", code="too_slow")


def test_grpc_messages_that_never_end_cannot_fill_the_memory(tmp_path):
    flags = ["--max-body-mib", "16", "--max-queue-mib", "16", "--client-timeout-s", "600"]
    flags += ["--grpc-port", str(free_port()), "--opencl-device", "none"]
    message = infer_message("k", np.zeros((MIB, 3), np.float32))
    with running(tmp_path / "data", *flags) as server, ExitStack() as stack:
        calls = []
        with growing_less_than(server, 320):  # of the 440 that are sent
            for _ in range(40):
                stub, has_stalled = stack.enter_context(stalling_after(server, 11 * MIB))
                calls.append(stub.ModelInfer.future(message))
                eventually(lambda: has_stalled() or calls[-1].done())  # noqa: B023
        refused = [call for call in calls if call.done()]
        assert refused and all("--max-queue-mib" in call.details() for call in refused)
