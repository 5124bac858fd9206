import json
import os
import subprocess
import sys

import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from duolane.server.demo import PHOTO
from tests.live import NO_OPENCL, eventually
from tests.onnx_models import scale
from tests.pictures import EXAMPLES, saved


def address(server, name, query=""):
    return f"ws://127.0.0.1:{server.port}/models/{name}/stream?{query}"


def opened(server, name, query=""):
    return connect(address(server, name, query), proxy=None)


def row(number):
    return json.dumps({"inputs": [number] * 3})


def heard(socket):
    return json.loads(socket.recv(timeout=60))


def test_each_frame_gets_what_a_request_gets_under_the_streams_deadline(server, classifier):
    expected = server.answer("classifier", PHOTO.read_bytes(), top_k=2)["results"]
    with opened(server, "classifier", "deadline_ms=30000&top_k=2") as socket:
        for number in range(3):
            socket.send(b"not a picture" if number == 1 else PHOTO.read_bytes())
            message = heard(socket)
            assert message["frame"] == number
            if number == 1:
                assert message["code"] == "bad_input"
            else:
                assert (message["results"], message["served"]["deadline_ms"]) == (expected, 30000)


def test_frames_that_come_too_fast_are_dropped_in_order_and_the_newest_is_served(server, double):
    with opened(server, double, "mode=throughput") as socket:
        with server.throughput_lane_held():
            batches = server.metric("duolane_batches_total")
            socket.send(row(0))
            eventually(lambda: server.metric("duolane_batches_total") > batches)
            for number in range(1, 50):
                socket.send(row(number))
            socket.ping().wait(60)  # the server has read them all
        first, *stale, last = (heard(socket) for _ in range(50))
    assert (first["frame"], first["outputs"]) == (0, {"y": [[0, 0, 0]]})
    assert stale == [{"frame": n, "dropped": True, "reason": "stale"} for n in range(1, 49)]
    assert (last["frame"], last["outputs"]) == (49, {"y": [[98, 98, 98]]})


def test_a_stream_follows_new_versions_and_ends_with_its_model(server):
    server.upload("streamed", scale(2), NO_OPENCL)
    with opened(server, "streamed") as socket:
        server.upload("streamed", scale(3))
        socket.send(row(1))
        message = heard(socket)
        assert (message["version"], message["outputs"]) == (2, {"y": [[3, 3, 3]]})
        server.delete("/models/streamed")
        socket.send(row(1))
        assert heard(socket)["code"] == "not_found"
        with pytest.raises(ConnectionClosedError, match="not_found"):
            heard(socket)


@pytest.mark.parametrize(
    ("name", "query", "mention"),
    [("nobody", "", "'nobody'"), ("double/versions/9", "", "'9'"), ("double", "fps=3", "'fps'")],
)
def test_a_stream_that_cannot_start_says_why(server, double, name, query, mention):
    with opened(server, name, query) as socket:
        assert mention in heard(socket)["error"]


def test_the_example_client_tells_of_every_frame(server, classifier, tmp_path):
    first, *rest = (Image.new("RGB", (40, 30), (60 * i, 0, 0)) for i in range(4))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=rest)
    script = [sys.executable, EXAMPLES / "stream.py", address(server, "classifier")]
    lines = subprocess.run(
        [*script, tmp_path / "clip.gif", "-", "--deadline-ms", "30000"],
        input=2 * saved(first, "JPEG"),
        env=os.environ | {"no_proxy": "*"},
        capture_output=True,
        check=True,
        timeout=60,
    ).stdout.splitlines()
    assert [int(line.split()[1]) for line in lines] == list(range(6))
    assert b'"classes"' in lines[-1]
