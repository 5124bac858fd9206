"""Streamed answers on the wire: their framing, and clients that leave, stall or are cut off."""

import http.client
import json
import socket
import ssl
from contextlib import ExitStack

import openai
import pytest
import trustme

from tests.chats import (
    ENDLESS,
    HELLO,
    completion_request,
    events_in,
    openai_client,
    steps_held,
    upload_talker,
)
from tests.live import eventually, running
from tests.server.telemetry.collector import attributes, collecting
from tests.wire import connected, head

SHORT = {"prompt": "the cat", "max_tokens": 4, "temperature": 0, "stream": True}
WORDY = ENDLESS | {"logprobs": 20}
KEYS = {who: f"{who}-Zq8x7rW2mX4vK9sT" for who in ("admin", "one", "other", "stranger")}


@pytest.fixture(scope="module")
def talker(server):
    return upload_talker(server, "events")


def begun(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    assert response.status == 200, response.read()
    return response


def ended(server, model, by):
    return server.metric("duolane_generation_endings_total", model=model, ended_by=by)


def stalled(server, request):
    """A client whose buffers are so small that the server soon has to keep what it sends."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(request)
    return connection


def test_requests_behind_a_stream_are_answered_in_order_on_its_connection(server, talker):
    stream = completion_request(talker, "Accept-Encoding: gzip\r\n", **SHORT)
    last = head("/v2/health/live", 0, "GET", "Connection: close\r\n")
    with connected(server, stream + stream + last) as connection, connection.makefile("rb") as file:
        for _ in range(2):
            assert file.readline() == b"HTTP/1.1 200 OK\r\n"
            headers, body = http.client.parse_headers(file), b""
            while size := int(file.readline(), 16):
                body += file.read(size)
                assert file.read(2) == b"\r\n"
            assert file.read(2) == b"\r\n" and events_in(body)[-1] == "[DONE]"
        assert file.read().startswith(b"HTTP/1.1 200 OK\r\n")
    assert headers.get_content_type() == "text/event-stream" and headers["x-request-id"]
    assert (headers["x-accel-buffering"], headers["content-encoding"]) == ("no", None)


@pytest.mark.parametrize("extra", ["", "Connection: keep-alive\r\n"])
def test_http_1_0_gets_no_chunks_and_the_connection_ends_the_stream(server, talker, extra):
    request = completion_request(talker, extra, **SHORT).replace(b"HTTP/1.1", b"HTTP/1.0")
    with connected(server, request) as connection, connection.makefile("rb") as file:
        headers, _, body = file.read().partition(b"\r\n\r\n")
    assert b"transfer-encoding" not in headers and events_in(body)[-1] == "[DONE]"


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_client_that_leaves_ends_its_generation_and_its_lease(server, is_streamed):
    name = upload_talker(server, f"events-left-{is_streamed}")
    with connected(server, completion_request(name, **ENDLESS | {"stream": is_streamed})):
        eventually(lambda: server.metric("duolane_first_token_seconds_count", model=name))
    eventually(lambda: ended(server, name, "client") == 1)
    eventually(lambda: not server.metric("duolane_running_batches"))
    made = server.metric("duolane_generation_tokens_total", model=name, kind="completion")
    assert made < ENDLESS["max_tokens"]
    server.delete(f"/models/{name}").raise_for_status()  # which waits for every lease


def test_a_stream_that_has_no_room_gets_a_plain_429_until_another_leaves(server, talker):
    def status():
        with server.stream("POST", "/v1/completions", json={"model": talker, **ENDLESS}) as answer:
            assert answer.is_success or answer.headers["retry-after"]
            return answer.status_code

    with ExitStack() as stack, steps_held(server):
        request = completion_request(talker, **ENDLESS)
        streams = [stack.enter_context(connected(server, request)) for _ in range(3)]
        for connection in streams:  # which take a caller's share of the cache
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert status() == 429
        streams[0].close()
        eventually(lambda: status() == 200)


def test_a_slow_reader_holds_nobody_up_and_later_gets_every_event(server):
    name = upload_talker(server, "events-slow")
    with stalled(server, completion_request(name, **WORDY | {"max_tokens": 400})) as connection:
        eventually(lambda: ended(server, name, "max_tokens") == 1)
        assert server.post("/v1/completions", json={"model": name, **SHORT}).is_success
        *chunks, _, done = events_in(begun(connection).read())
        offsets = [chunk["choices"][0]["logprobs"]["text_offset"][0] for chunk in chunks]
        assert (len(offsets), sorted(offsets), done) == (400, offsets, "[DONE]")
        connection.sendall(completion_request(name, **SHORT))
        assert events_in(begun(connection).read())[-1] == "[DONE]"


@pytest.mark.slow
def test_what_slow_readers_have_not_taken_stays_within_the_budget(tmp_path):
    flags = ("--opencl-device", "none", "--max-queue-mib", "1", "--client-timeout-s", "600")
    with running(tmp_path / "data", *flags) as server, ExitStack() as stack:
        request = completion_request(upload_talker(server, "m"), **WORDY | {"max_tokens": 1000})
        slow = [stack.enter_context(stalled(server, request)) for _ in range(3)]
        eventually(lambda: server.metric("duolane_errors_total", code="overloaded") == 2)
        bodies = [begun(connection).read() for connection in slow]
        last = [events_in(body)[-1] for body in bodies]
        assert last.count("[DONE]") == 1  # the only answer always fits
        assert [each["code"] for each in last if each != "[DONE]"] == ["overloaded"] * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # plain completions
def test_keys_tls_cors_traces_a_workers_death_and_the_drain(tmp_path):
    authority, origin = trustme.CA(), "https://app.example"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "cert.pem"
    )
    lines = "admin {admin}\ninfer {one}\ninfer {other}\ninfer {stranger} models=x"
    (tmp_path / "keys").write_text(lines.format(**KEYS))
    trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    with ExitStack() as stack:
        collector = stack.enter_context(collecting())
        flags = ("--api-keys", tmp_path / "keys", "--tls-cert", pem, "--tls-key", pem)
        flags += ("--allowed-origins", origin, "--otlp-endpoint", collector.url)
        flags += ("--opencl-device", "none", "--log-requests", "--log-format", "json")
        flags += ("--shutdown-delay-s", "0", "--shutdown-timeout-s", "600")
        env = {"OTEL_BSP_SCHEDULE_DELAY": "20"}
        server = stack.enter_context(running(tmp_path / "data", *flags, env=env, verify=trust))
        server.headers["authorization"] = f"Bearer {KEYS['admin']}"
        upload_talker(server, "m")

        def client(who):
            connections = openai.DefaultHttpxClient(verify=trust, trust_env=False)
            key = KEYS.get(who, who)
            return stack.enter_context(openai_client(server, key, http_client=connections))

        def cached_tokens(who):
            answer = client(who).completions.create(model="m", prompt=[7] * 40, max_tokens=1)
            return answer.usage.prompt_tokens_details.cached_tokens

        assert [cached_tokens(who) for who in ("one", "other", "one")] == [0, 0, 32]
        with pytest.raises(openai.PermissionDeniedError):
            cached_tokens("stranger")
        with pytest.raises(openai.AuthenticationError):
            cached_tokens("nobody")

        headers = {"origin": origin, "x-request-id": "seen"}
        response = server.post("/v1/completions", json={"model": "m", **SHORT}, headers=headers)
        assert response.headers["access-control-allow-origin"] == origin
        served = events_in(response.content)[-2]["served"]
        [line] = [json.loads(line) for line in server.log.splitlines() if '"seen"' in line]
        assert line.items() >= served.items()
        span = eventually(lambda: collector.root("seen"))
        assert attributes(span)["duolane.longest_gap_ms"] == served["longest_gap_ms"]
        stages = [stage.name for stage in collector.children(span)]
        assert stages == ["receive", "preprocess", "queue", "prefill", "decode"]

        def chat(max_tokens):
            terms = {"max_tokens": max_tokens, "stream": True, "extra_body": {"ignore_eos": True}}
            return client("one").chat.completions.create(model="m", messages=HELLO, **terms)

        next(doomed := chat(8000))
        server.worker("generation").kill()
        with pytest.raises(openai.APIError, match="cut short") as death:
            list(doomed)
        assert death.value.code == "worker_failed"

        drained = chat(200)
        with steps_held(server):
            server.process.terminate()
            eventually(lambda: "Stopping" in server.log)
        assert list(drained)[-1].served["completion_tokens"] == 200
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_a_promise_bounds_the_wait_for_memory_that_a_stream_holds(tmp_path):
    with running(
        tmp_path / "data", "--opencl-device", "none", "--memory-budget-mib", "50"
    ) as server:
        upload_talker(server, "evicted", cache_tokens=65_536)  # 32 MiB
        request = completion_request(upload_talker(server, "m", cache_tokens=65_000), **ENDLESS)
        with connected(server, request) as connection:
            begun(connection)
            with steps_held(server):
                body = {"model": "evicted", "first_token_ms": 1000, **SHORT}
                refusal = server.post("/v1/completions", json=body, timeout=15)
            assert refusal.status_code in (429, 504)  # the first if loading alone takes longer
        assert server.post("/v1/completions", json={"model": "evicted", **SHORT}).is_success


@pytest.mark.slow
def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event(tmp_path):
    flags = ("--opencl-device", "none", "--shutdown-delay-s", "0", "--shutdown-timeout-s", "0.1")
    with running(tmp_path / "data", *flags) as server:
        request = completion_request(upload_talker(server, "m"), **ENDLESS)
        with connected(server, request) as connection:
            response = begun(connection)
            with steps_held(server):
                server.process.terminate()
                last = events_in(response.read())[-1]
        assert "stopping" in last["error"]["message"]
