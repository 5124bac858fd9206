"""Past each limit, the refusal comes before the rest is sent, and memory stays flat."""

import gzip
import io
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import numpy as np
import pytest
import tritonclient.grpc.service_pb2 as pb
from PIL import Image
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from tests.live import NO_OPENCL, assert_error, eventually, free_port, running
from tests.onnx_models import model, npy, scale
from tests.pictures import saved
from tests.protocols import PROTOCOLS, Refusal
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

MIB = 1 << 20
PATHS = ("/models/k/predict", "/v2/models/k/infer", "/v1/models/k:predict")
LIMITS = {
    "max-body-mib": 4,
    "max-queue-mib": 10,
    "max-upload-mib": 8,
    "max-megapixels": 1,
    "max-tensor-mib": 1,
    "max-json-values": 500_000,
    "max-json-depth": 10,
    "max-header-kib": 8,
    "max-connections": 40,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = [f"--{name}={value}" for name, value in LIMITS.items()]
    flags += ["--grpc-port", str(free_port()), "--opencl-device", "none"]
    with running(tmp_path_factory.mktemp("limits") / "data", *flags) as server:
        server.upload("k", scale(2), NO_OPENCL)
        yield server
        assert server.predict("k", ROW).status_code == 200


def opened(server):
    return connect(f"ws://127.0.0.1:{server.port}/models/k/stream", proxy=None, max_size=None)


def is_cut_off(connection, data):
    with suppress(ConnectionError):
        connection.sendall(data)
        return False
    return True


def rows(count):
    return np.arange(3 * count, dtype=np.float32).reshape(count, 3)


@pytest.mark.parametrize(
    ("path", "flag"),
    [
        *((path, "--max-body-mib") for path in PATHS),
        ("/models/big", "--max-upload-mib"),
        ("/v2/repository/models/big/load", "--max-upload-mib"),
        ("/v2/repository/index", "64 KiB"),
    ],
)
def test_a_large_body_is_refused_before_it_is_sent_or_as_it_passes_the_limit(server, path, flag):
    files = server.stored_files()
    with connected(server, head(path, 1 << 40)) as connection:
        status, body = reply(connection)
    assert status == 413 and flag in body["error"]
    with growing_less_than(server, 32), connected(server, head(path, None)) as connection:
        for _ in range(100):
            connection.sendall(b"%x\r\n%b\r\n" % (MIB, bytes(MIB)))
        assert reply(connection) == (status, body)
    assert server.stored_files() == files


def test_a_client_that_sends_everything_before_it_reads_still_gets_its_refusal(server):
    closing = head(PATHS[0], 32 * MIB, extra="Connection: close\r\n")
    for body in (b"", bytes(32 * MIB)):
        with connected(server, closing + body) as connection:
            assert connection.makefile("rb").read().startswith(b"HTTP/1.1 413")


def test_a_large_frame_or_message_is_refused_too(server):
    with growing_less_than(server, 32):
        for message in (bytes(64 * MIB), [bytes(MIB)] * 64):
            with opened(server) as socket, pytest.raises(ConnectionClosedError):
                socket.send(message)
                socket.recv(60)
        zeros = infer_message("k", np.zeros((8 * MIB, 3), np.float32))
        for compression in (grpc.Compression.NoCompression, grpc.Compression.Gzip):
            with grpc_stub(server) as stub, pytest.raises(grpc.RpcError) as caught:
                stub.ModelInfer(zeros, compression=compression)
            assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_nothing_is_expanded_past_its_limit(server):
    zeros = bytes(100 * MIB)
    np.savez_compressed(npz := io.BytesIO(), x=np.frombuffer(zeros, np.float32))
    with growing_less_than(server, 32):
        for encoding, pack in (("gzip", gzip.compress), ("deflate", zlib.compress)):
            headers = {"content-encoding": encoding}
            refusal = server.post(PATHS[0], content=pack(zeros, 1), headers=headers)
            assert_error(refusal, 413, "too_large", "--max-body-mib")
        assert_error(server.predict("k", npz.getvalue()), 413, "too_large", "--max-body-mib")
        refusal = server.send_model("big", zipped({"m.onnx": zeros}))
        assert_error(refusal, 413, "too_large", "--max-upload-mib")


def test_telling_what_a_body_is_takes_no_memory(server):
    for filler in (b"\xff\xfe", b"\0\0", b"  "):
        with growing_less_than(server, 32):
            assert_error(server.predict("k", filler * 2 * MIB), 400, "bad_input")


@pytest.mark.slow
def test_a_picture_is_measured_before_it_is_decoded(server):
    same = model("(float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] y) { y = Identity(x) }")
    server.upload("pictures", same, NO_OPENCL | {"image": {"resize": 8}})
    assert server.predict("pictures", saved(Image.new("1", (1000, 1000)))).status_code == 200
    with growing_less_than(server, 32):
        refusal = server.predict("pictures", saved(Image.new("1", (8000, 8000))))
    assert_error(refusal, 413, "too_large", "--max-megapixels")


@pytest.mark.parametrize("path", PATHS)
def test_json_is_measured_before_it_is_parsed(server, path):
    for text, status, code, flag in [
        ("[" * 10 + "]" * 10, 400, "bad_input", "--max-json-depth"),
        ('{"a":' * 300_000, 400, "bad_input", "--max-json-depth"),
        ("[" + "[]," * 1_000_000 + "[]]", 413, "too_large", "--max-json-values"),
    ]:
        with growing_less_than(server, 32):
            assert_error(server.post(path, content=f'{{"inputs": {text}}}'), status, code, flag)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_large_tensors_are_served_up_to_their_limit(server, protocol):
    fitting = rows(25_000)
    answer = PROTOCOLS[protocol](server, "k", {"x": fitting}, ["y"])
    np.testing.assert_array_equal(answer.outputs["y"], 2 * fitting)
    with pytest.raises(Refusal, match="--max-tensor-mib"):
        PROTOCOLS[protocol](server, "k", {"x": np.zeros((90_000, 3), np.float32)}, ["y"])


@pytest.mark.slow
def test_what_takes_no_room_in_a_request_is_counted_all_the_same(server):
    both = "(float[N, M] x, string[K] s) => (float[N, M] y, string[K] t)"
    server.upload("any", model(both + "{ y = Identity(x) t = Identity(s) }"), NO_OPENCL)
    message = infer_message("any", np.zeros((10**12, 0), np.float32))
    message.inputs.add(name="s", datatype="BYTES", shape=[0])
    message.raw_input_contents.append(b"")
    with grpc_stub(server) as stub, growing_less_than(server, 32):
        with pytest.raises(grpc.RpcError, match="empty rows"):
            stub.ModelInfer(message)
        message = pb.ModelInferRequest(model_name="k")
        message.inputs.add(name="x", datatype="FP32", shape=[0, 3])
        message.MergeFromString(b"\x32\x00" * 500_000)  # each an output, with no name
        with pytest.raises(grpc.RpcError, match="Beside its inputs"):
            stub.ModelInfer(message)
        empty = {"descr": "<U0", "fortran_order": False, "shape": (10**9,)}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), empty)
        npz = zipped({"x.npy": npy(rows(1)), "s.npy": header.getvalue()})
        assert_error(server.predict("any", npz), 413, "too_large", "strings")


def test_large_json_is_parsed_off_the_event_loop_by_a_process_that_is_replaced(server):
    large = {"x": rows(25_000)}
    reader_of(server).suspend()
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(server.predict, "k", large)
        with pytest.raises(TimeoutError):
            stuck.result(1)
        assert server.predict("k", ROW).status_code == 200
        assert_error(server.predict("k", large, deadline_ms=50), 429, "overloaded", "being read")
        reader_of(server).kill()
    assert_error(stuck.result(), 503, "worker_failed", "signal 9")
    assert server.answer("k", large)["outputs"]["y"][-1] == (2 * large["x"][-1]).tolist()


def test_bodies_in_memory_share_one_budget_on_every_protocol(server):
    def is_full():  # asks without a body, which could take the room of one that is still arriving
        with connected(server, head(PATHS[0], MIB // 8, extra="Expect: 100-continue\r\n")) as probe:
            return probe.recv(12) == b"HTTP/1.1 429"

    padded, third = ROW.ljust(2 * MIB), bytes(33 * MIB // 10)
    with ExitStack() as stack, growing_less_than(server, 48):
        socket, stub = stack.enter_context(opened(server)), stack.enter_context(grpc_stub(server))
        for _ in range(3):
            stack.enter_context(connected(server, head(PATHS[0], len(third) + 1) + third))
        eventually(is_full)
        assert server.predict("k", padded[: MIB // 8]).status_code == 429
        for _ in range(25):
            late = stack.enter_context(connected(server, head(PATHS[0], 4 * MIB) + bytes(3 * MIB)))
            status, body = reply(late)
            assert status == 429 and "--max-queue-mib" in body["error"]
        with pytest.raises(grpc.RpcError, match="--max-queue-mib"):
            stub.ModelInfer(infer_message("k", rows(50_000)))
        with pytest.raises(ConnectionClosedError):
            socket.send(padded)
            socket.recv(60)
        assert server.predict("k", ROW).status_code == 200
    eventually(lambda: server.predict("k", padded).status_code == 200)


def test_endless_headers_and_trailers_are_cut_off(server):
    assert server.get("/models", headers={"a": "b" * 7000}).status_code == 200
    for long in ({"headers": {"a": "b" * 9000}}, {"params": {"a": "b" * 9000}}):
        assert_error(server.get("/models", **long), 413, "too_large", "--max-header-kib")
    with grpc_stub(server) as stub, pytest.raises(grpc.RpcError, match="metadata"):
        stub.ModelReady(pb.ModelReadyRequest(name="k"), metadata=[("a", "b" * 9000)])
    for start in (b"GET /", b"GET / HTTP/1.1\r\na: ", head(PATHS[0], None) + b"0\r\na: "):
        with growing_less_than(server, 16), connected(server, start) as connection:
            assert is_cut_off(connection, b"b" * 64 * MIB)


def test_pipelined_requests_are_answered_in_order_but_may_not_pile_up(server):
    def request(number, extra=""):
        body = json.dumps({"inputs": [number] * 3}).encode()
        return head(PATHS[0], len(body), extra=extra) + body

    last = request(3, "Connection: close\r\n")
    with connected(server, request(1) + request(2) + last) as connection:
        answers = connection.makefile("rb").read().split(b"HTTP/1.1 200")[1:]
    assert [json.loads(a.partition(b"\r\n\r\n")[2])["outputs"]["y"][0][0] for a in answers] == [
        2,
        4,
        6,
    ]
    with growing_less_than(server, 32), connected(server) as connection:
        assert is_cut_off(connection, request(1) * 500_000)


def test_connections_past_the_limit_are_told_to_come_back(server):
    with ExitStack() as stack:
        *_, last = (stack.enter_context(connected(server)) for _ in range(41))
        status, body = reply(last)
    assert status == 429 and "--max-connections" in body["error"]

    def is_served():
        with suppress(ConnectionError), connected(server, head("/models", 0, "GET")) as connection:
            return reply(connection)[0] == 200

    eventually(is_served)


def test_what_is_not_http_gets_an_error_like_any_other(server):
    with connected(server, b"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n") as connection:
        answer = connection.makefile("rb").read()
    assert all(part in answer for part in (b"400", b"x-request-id: ", b'"code":"bad_input"'))
