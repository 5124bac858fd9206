"""gRPC below its messages: pings, health, compression, and clients that break HTTP/2."""

import socket
from contextlib import contextmanager

import grpc
import hpack
import numpy as np
import pytest

from duolane.server.transport.http2 import frames
from duolane.server.transport.http2.frames import Code, frame
from tests.wire import grpc_stub, infer_message

ROW = np.ones((1, 3), np.float32)
INFER = "/inference.GRPCInferenceService/ModelInfer"
SERVING = b"\x08\x01"


class Client:
    """One that says only what it is told to."""

    def __init__(self, connection):
        self.send, self._file = connection.sendall, connection.makefile("rb")
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder()

    def block(self, path, **more):
        pseudo = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        return self._encoder.encode(pseudo | {"content-type": "application/grpc"} | more)

    def next(self, *kinds):
        """The kind, the flags and the payload of the next frame of these kinds."""
        while True:
            word, flags, _ = frames.HEAD.unpack(self._file.read(frames.HEAD_BYTES))
            payload = self._file.read(word >> 8)
            if word & 0xFF in kinds:
                return word & 0xFF, flags, payload

    def answer(self):
        """The bytes of a call's messages, and its headers and trailers."""
        data, headers = b"", {}
        while "grpc-status" not in headers:
            kind, _, payload = self.next(frames.DATA, frames.HEADERS)
            if kind == frames.DATA:
                data += payload
            else:
                headers |= dict(self._decoder.decode(payload))
        return data, headers


@contextmanager
def by_hand(server, settings=None):
    with socket.create_connection(server.grpc_address.split(":"), 60) as connection:
        connection.sendall(frames.PREFACE + frames.settings(settings or {}))
        yield Client(connection)


def prefixed(message):
    data = message.SerializeToString()
    return b"\0" + len(data).to_bytes(4) + data


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def test_keepalive_pings_are_answered_however_often_with_or_without_a_stream(server):
    with by_hand(server) as client:
        for number in range(200):
            if number == 100:
                block = client.block("/inference.GRPCInferenceService/ModelStreamInfer")
                client.send(frame(frames.HEADERS, frames.END_HEADERS, 1, block))
            client.send(frame(frames.PING, 0, 0, data := number.to_bytes(8)))
            assert client.next(frames.PING, frames.GOAWAY) == (frames.PING, frames.ACK, data)


@pytest.mark.parametrize("request_", [b"", b"\n\x03any"], ids=["the server", "a service"])
def test_the_standard_health_service_says_that_it_serves(channel, request_):
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(request_, 60) == SERVING
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(request_, 60)
    assert next(watch) == SERVING and watch.cancel()


def test_an_unknown_method_is_unimplemented(channel):
    with pytest.raises(grpc.RpcError, match="CudaSharedMemoryStatus") as caught:
        channel.unary_unary("/inference.GRPCInferenceService/CudaSharedMemoryStatus")(b"")
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_message_with_long_metadata_is_served(server, double, compression):
    rows, metadata = np.ones((1000, 3), np.float32), [("note", "ab" * 20_000)]
    with grpc_stub(server) as stub:
        answer = stub.ModelInfer(
            infer_message(double, rows), metadata=metadata, compression=compression
        )
    assert answer.raw_output_contents == [(2 * rows).tobytes()]


def test_a_call_may_come_padded_and_a_byte_at_a_time(server, double):
    with by_hand(server) as client:
        block, data = client.block(INFER), prefixed(infer_message(double, ROW))
        flags = frames.PADDED | frames.HAS_PRIORITY
        client.send(frame(frames.HEADERS, flags, 1, b"\2" + bytes(5) + block[:9] + b"\0\0"))
        client.send(frame(frames.CONTINUATION, frames.END_HEADERS, 1, block[9:]))
        for byte in data:
            client.send(frame(frames.DATA, frames.PADDED, 1, bytes([1, byte, 0])))
        answer, headers = client.answer()
    assert headers["grpc-status"] == "0" and (2 * ROW).tobytes() in answer


def test_an_answer_keeps_to_the_window_that_its_client_gives(server, double):
    with by_hand(server, {frames.INITIAL_WINDOW_SIZE: 7}) as client:
        client.send(frame(frames.HEADERS, frames.END_HEADERS, 1, client.block(INFER)))
        client.send(frame(frames.DATA, frames.END_STREAM, 1, prefixed(infer_message(double, ROW))))
        assert len(client.next(frames.DATA)[2]) == 7
        client.send(frames.window_update(1, 3))
        assert len(client.next(frames.DATA)[2]) == 3
        client.send(frames.settings({frames.INITIAL_WINDOW_SIZE: 9999}))
        assert client.answer()[1]["grpc-status"] == "0"


@pytest.mark.parametrize(
    ("more", "data", "mention"),
    [
        ({}, b"", "without a whole request"),
        ({}, b"\0\0\0\0\x09ab", "without a whole request"),
        ({}, b"\1\0\0\0\1a", "grpc-encoding"),
        ({"grpc-encoding": "snappy"}, b"\1\0\0\0\1a", "snappy"),
        ({"grpc-timeout": "soon"}, b"", "grpc-timeout"),
        ({"content-type": "text/plain"}, b"", "speaks gRPC"),
    ],
)
def test_a_bad_call_is_told_why(server, more, data, mention):
    with by_hand(server) as client:
        client.send(frame(frames.HEADERS, frames.END_HEADERS, 1, client.block(INFER, **more)))
        client.send(frame(frames.DATA, frames.END_STREAM, 1, data))
        headers = client.answer()[1]
    assert headers["grpc-status"] == "3" and mention in headers["grpc-message"]


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (frame(frames.DATA, 0, 5, b"a"), Code.PROTOCOL_ERROR),
        (frame(frames.HEADERS, frames.END_HEADERS, 2), Code.PROTOCOL_ERROR),
        (frame(frames.HEADERS, frames.END_HEADERS, 1, b"\xff\x7f"), Code.COMPRESSION_ERROR),
        (frame(frames.HEADERS, 0, 1) + frame(frames.PING, 0, 0, bytes(8)), Code.PROTOCOL_ERROR),
        (frame(frames.PING, 0, 0, b"a"), Code.FRAME_SIZE_ERROR),
        (frames.HEAD.pack(1 << 30, 0, 1), Code.FRAME_SIZE_ERROR),
        (frames.window_update(0, frames.LARGEST), Code.FLOW_CONTROL_ERROR),
        (
            frame(frames.HEADERS, 0, 1) + frame(frames.CONTINUATION, 0, 1, bytes(16384)) * 10,
            Code.ENHANCE_YOUR_CALM,
        ),
    ],
    ids=lambda value: value.name if isinstance(value, Code) else "",
)
def test_a_client_that_breaks_the_protocol_is_sent_away(server, sent, code):
    with by_hand(server) as client:
        client.send(sent)
        assert int.from_bytes(client.next(frames.GOAWAY)[2][4:8]) == code
