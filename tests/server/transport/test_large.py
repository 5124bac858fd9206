"""Large requests and answers are right on every protocol, and others are served meanwhile."""

import http.client
import json
import re
import select
import time

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from tests.live import NO_OPENCL
from tests.onnx_models import model, npy
from tests.protocols import PROTOCOLS
from tests.wire import connected, head, reply

ROWS = np.arange(3 * 250_000, dtype=np.float32).reshape(-1, 3)


def opened(server, name):
    return connect(f"ws://127.0.0.1:{server.port}/models/{name}/stream", proxy=None, max_size=None)


@pytest.fixture(scope="module")
def pair(server):
    both = "(float[N, 3] x, string[N] s) => (float[N, 3] y, string[N] t)"
    both += "{ y = Identity(x) t = Identity(s) }"
    return server.upload("large-pair", model(both), NO_OPENCL | {"batching": False})["name"]


@pytest.fixture(scope="module")
def twice(server):
    text = "(float[N, 3] x) => (float[N, 3] y) { y = Add(x, x) }"
    return server.upload("large-twice", model(text), NO_OPENCL | {"batching": False})["name"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_numbers_and_strings_that_take_many_slices_come_back_whole(server, pair, protocol):
    x, s = ROWS[:5000], np.array([f"é{number}" for number in range(5000)], dtype=object)
    outputs = PROTOCOLS[protocol](server, pair, {"x": x, "s": s}, ["y", "t"]).outputs
    np.testing.assert_array_equal(outputs["y"], x)
    assert [t.decode() if type(t) is bytes else t for t in outputs["t"]] == s.tolist()


@pytest.mark.parametrize("protocol", ["triton-binary", "triton-grpc"])
def test_binary_tensors_of_megabytes_come_back_whole(server, twice, protocol):
    answer = PROTOCOLS[protocol](server, twice, {"x": ROWS}, ["y"])
    np.testing.assert_array_equal(answer.outputs["y"], 2 * ROWS)


def test_a_large_form_and_its_compressed_answer_come_back_whole(server, twice):
    headers = {"accept-encoding": "gzip"}
    response = server.post(f"/models/{twice}/predict", files={"x": npy(ROWS)}, headers=headers)
    assert response.headers["content-encoding"] == "gzip"
    np.testing.assert_array_equal(response.json()["outputs"]["y"], 2 * ROWS)


def test_a_body_in_chunks_of_a_byte_is_read_whole_and_in_order(server, twice):
    body = json.dumps({"inputs": ROWS[:4000].tolist()}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    with connected(server) as connection:
        for _ in range(2):
            connection.sendall(head(f"/models/{twice}/predict", None) + chunks)
            np.testing.assert_array_equal(reply(connection)[1]["outputs"]["y"], 2 * ROWS[:4000])


def test_a_websocket_takes_large_messages_whole_or_in_fragments(server, twice):
    rows = ROWS[:30_001]
    data, text = npy(rows), json.dumps({"inputs": rows.tolist()})
    with opened(server, twice) as socket:
        for message in (data, [data[:100_001], data[100_001:]], text):
            socket.send(message)
            np.testing.assert_array_equal(json.loads(socket.recv(60))["outputs"]["y"], 2 * rows)
        socket.send(b" " * 100_000 + b"\xff", text=True)
        with pytest.raises(ConnectionClosedError, match="1007"):
            socket.recv(60)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/models/{}/predict", {"inputs": [4_000_000]}),
        ("/v1/models/{}:predict", {"inputs": [4_000_000]}),
        (
            "/v2/models/{}/infer",
            {"inputs": [{"name": "n", "shape": [1], "datatype": "INT64", "data": [4_000_000]}]},
        ),
    ],
    ids=["native", "tf", "v2"],
)
def test_other_requests_are_answered_while_a_large_answer_is_written(server, path, body):
    zeros = model("(int64[1] n) => (float[K] y) { y = ConstantOfShape(n) }")
    name, text = server.upload("large-zeros", zeros, NO_OPENCL)["name"], json.dumps(body).encode()
    ping, answered_s = head("/models/nobody/predict", 0), []
    with (
        connected(server, head(path.format(name), len(text)) + text) as large,
        connected(server) as small,
    ):
        while not select.select([large], [], [], 0)[0]:
            small.sendall(ping)
            assert reply(small)[0] == 404
            answered_s.append(time.monotonic())
        answer = http.client.HTTPResponse(large)
        answer.begin()
    # Only those count that were answered after its run had ended.
    timing = dict(re.findall(r"(\w+);dur=([\d.]+)", answer.headers["server-timing"]))
    writing_ms = 2 * float(timing["total"]) - sum(map(float, timing.values()))
    assert sum(at_s > answered_s[-1] - writing_ms / 1000 for at_s in answered_s) > 5
