"""SIGTERM: readiness goes false, admitted requests finish, and then the server exits."""

import json
import queue
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import httpx
import numpy as np
import pytest
import tritonclient.grpc.service_pb2 as pb
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from tests.live import NO_OPENCL, assert_error, eventually, free_port, running
from tests.onnx_models import scale
from tests.wire import ROW, connected, grpc_stub, head, infer_message, reply

ONES = np.ones((1, 3), np.float32)
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def serving(stack, data_dir, *flags):
    flags = (*flags, "--grpc-port", str(free_port()), "--opencl-device", "none")
    server = stack.enter_context(running(data_dir, *flags))
    server.upload("k", scale(2), NO_OPENCL | {"batching": False})
    return server


def admitted(server):
    return server.metric("duolane_waiting_requests") + server.metric("duolane_running_batches")


def is_listening(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def test_admitted_requests_finish_on_every_protocol_and_idle_clients_are_not_waited_for(tmp_path):
    with ExitStack() as stack:
        flags = ("--shutdown-delay-s", "3", "--shutdown-timeout-s", "600")
        server = serving(stack, tmp_path / "data", *flags)
        stub = stack.enter_context(grpc_stub(server))
        url = f"ws://127.0.0.1:{server.port}/models/k/stream?mode=throughput"
        busy, idle = (stack.enter_context(connect(url, proxy=None)) for _ in range(2))
        message, outgoing = infer_message("k", ONES, mode="throughput"), queue.SimpleQueue()
        stack.callback(outgoing.put, None)
        with server.throughput_lane_held():
            request = head("/models/k/predict?mode=throughput", len(ROW)) + ROW
            whole = stack.enter_context(connected(server, request))
            half = stack.enter_context(connected(server, request[:-5]))
            call = stub.ModelInfer.future(message)
            stream = stub.ModelStreamInfer(iter(outgoing.get, None))
            probes = stack.enter_context(grpc.insecure_channel(server.grpc_address))
            watch = probes.unary_stream("/grpc.health.v1.Health/Watch")(b"")
            assert next(watch) == SERVING
            outgoing.put(message)
            busy.send(ROW)
            eventually(lambda: admitted(server) == 4)
            busy.send(ROW)
            busy.ping().wait(60)

            server.process.terminate()
            eventually(lambda: server.get("/v2/health/ready").status_code == 503)
            assert not stub.ServerReady(pb.ServerReadyRequest()).ready
            assert probes.unary_unary("/grpc.health.v1.Health/Check")(b"") == NOT_SERVING
            late = server.predict("k", ROW, mode="latency")
            assert (late.status_code, late.headers["connection"]) == (200, "close")
            eventually(lambda: not is_listening(server.port))
            half.sendall(request[-5:])
            assert server.process.poll() is None

        answers = [reply(whole)[1], reply(half)[1], *(json.loads(busy.recv(60)) for _ in range(2))]
        assert [answer["outputs"] for answer in answers] == [{"y": [[2, 2, 2]]}] * 4
        for answer in (call.result(), next(stream).infer_response):
            assert answer.raw_output_contents == [(2 * ONES).tobytes()]
        assert next(watch) == NOT_SERVING
        for ended in (stream, watch):
            with pytest.raises(grpc.RpcError, match="stopping"):
                next(ended)
        for websocket in (busy, idle):
            with pytest.raises(ConnectionClosedError, match="1012"):
                websocket.recv(60)
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_a_request_that_outlasts_the_timeout_gets_a_503(tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        server = serving(stack, tmp_path / "data", "--shutdown-timeout-s", "0.5")
        server.worker("throughput").suspend()
        stuck = pool.submit(server.predict, "k", ROW, mode="throughput")
        upload = stack.enter_context(connected(server, head("/models/half", 9000, "PUT")))
        eventually(lambda: admitted(server))
        server.process.terminate()
        assert_error(stuck.result(), 503, "not_ready", "stopping")
        assert reply(upload)[0] == 503
        assert server.process.wait(60) == 0


HAPROXY = """
defaults
    mode http
    retries 0
    timeout connect 60s
    timeout client 60s
    timeout server 60s
    timeout check 60s
listen models
    bind 127.0.0.1:{}
    balance roundrobin
    option httpchk GET /v2/health/ready
    server a 127.0.0.1:{} check inter 100ms fall 1
    server b 127.0.0.1:{} check inter 100ms fall 1
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("haproxy"), reason="needs haproxy")
def test_behind_a_load_balancer_that_never_retries_no_request_fails(tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        a, b = (serving(stack, tmp_path / name, "--shutdown-delay-s", "2") for name in "ab")
        (tmp_path / "haproxy.cfg").write_text(HAPROXY.format(port := free_port(), a.port, b.port))
        balancer = stack.enter_context(
            subprocess.Popen(["haproxy", "-f", tmp_path / "haproxy.cfg"])
        )
        stack.callback(balancer.kill)
        eventually(lambda: is_listening(port))
        ended, statuses = threading.Event(), []

        def keep_asking():
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60
            ) as client:
                while not ended.is_set():
                    statuses.append(client.post("/models/k/predict", content=ROW).status_code)

        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            eventually(lambda: a.metric("duolane_batches_total") > 50)
            a.process.terminate()
            assert a.process.wait(60) == 0
            count = len(statuses)
            eventually(lambda: len(statuses) > count + 100)
        finally:
            ended.set()
        assert [client.result() for client in clients] == [None] * 4
        assert set(statuses) == {200}
