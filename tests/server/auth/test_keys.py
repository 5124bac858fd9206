"""A server with keys and TLS, on every protocol."""

import base64
import json
import os
import queue
import re
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import httpx
import numpy as np
import pytest
import tritonclient.grpc.service_pb2 as pb
import trustme
from PIL import Image
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from tests.api_document import ApiDocument
from tests.live import DUOLANE, NO_OPENCL, assert_error, eventually, free_port, running
from tests.onnx_models import scale
from tests.pictures import EXAMPLES
from tests.wire import ROW, grpc_stub, infer_message

SECRET = "-Zq8+/7rW2mX4vK9sT"  # in every key, so that one search finds any of them
KEYS = {
    "admin": "admin {}",
    "infer": "infer {}",
    "metrics": "metrics {}",
    "team": "infer {} models=team-*",
    "team-admin": "admin {} models=team-*",
    "slow": "infer {} rate=0.001 burst=5",
    "humble": "infer {} priority=5",
}
ONES = np.ones((1, 3), np.float32)
V2 = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 1, 1]}]}
PUBLIC = {"/", "/access", "/v2/health/live", "/v2/health/ready"}
AUTHORITY = trustme.CA()


def bearer(who):
    return {"authorization": f"Bearer {who}{SECRET}" if who else "Basic eDp5"}


def write_keys(folder, keys):
    lines = (line.format(who + SECRET) for who, line in keys.items())
    (folder / "new").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    (folder / "new").replace(folder / "keys")


def write_certificate(folder, authority):
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")


def trusting(authority):
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    write_keys(folder, KEYS)
    write_certificate(folder, AUTHORITY)
    AUTHORITY.cert_pem.write_to_path(folder / "ca.pem")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--api-keys", "keys", "--tls-cert", "cert.pem", "--tls-key", "key.pem"]
    flags += ["--grpc-port", str(free_port()), "--log-level", "debug", "--max-queue", "1"]
    flags += ["--opencl-device", "none"]
    with running(folder / "data", *flags, verify=trusting(AUTHORITY)) as server:
        server.headers.update(bearer("admin"))
        for name in ("team-a", "hidden"):
            server.upload(name, scale(2), NO_OPENCL)
        yield server
    assert SECRET not in server.log


@pytest.fixture(scope="module")
def stub(server):
    with grpc_stub(server, AUTHORITY.cert_pem.bytes()) as stub:
        yield stub


def opened(server, name, who=None, **options):
    url = f"wss://127.0.0.1:{server.port}/models/{name}/stream?mode=throughput"
    headers = bearer(who) if who else {}
    # This client reads in one thread while it writes in another, which OpenSSL does not allow
    # while the session tickets of TLS 1.3 come in after the handshake.
    tls = trusting(AUTHORITY)
    tls.maximum_version = ssl.TLSVersion.TLSv1_2
    return connect(url, additional_headers=headers, ssl=tls, proxy=None, **options)


def grpc_code(method, message, who):
    try:
        method(message, metadata=tuple(bearer(who).items()), timeout=60)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def operations(server):
    for path, methods in server.get("/openapi.json").json()["paths"].items():
        for method in methods:
            yield method, path, re.sub(r"\{\w+\}", "1", path.replace("{name}", "hidden"))


def test_every_route_but_health_needs_a_key_and_every_change_an_admins(server):
    routes = [route for route in operations(server) if route[1] not in PUBLIC]
    assert len(routes) > 30
    for method, template, path in routes:
        for who in (None, "unknown", "admin "):
            refusal = server.request(method, path, headers=bearer(who))
            assert_error(refusal, 401, "unauthenticated")
            assert refusal.headers["www-authenticate"] == "Bearer" and SECRET not in refusal.text
        forbidden = ["team", "team-admin"] if "{name}" in template else []
        forbidden += ["metrics"] if path != "/metrics" else []
        reads = method == "get" and "/file" not in path and "/uploads" not in path
        calls = ("predict", "infer", "index", "embeddings", "rerank", "completions")
        if not (reads or path.endswith(calls)):
            forbidden.append("infer")
        for who in forbidden:
            assert_error(server.request(method, path, headers=bearer(who)), 403, "forbidden")


def test_each_route_needs_the_scope_that_the_schema_says(server):
    api = ApiDocument(server)
    for id, operation in api.operations.items():
        scope, method = operation["x-scope"], operation["method"]
        assert ("security" in operation) == (scope != "public")
        assert f"`{scope}`" in operation["description"] or scope == "public"
        # No model has such a name, so a request that is let in changes nothing.
        path = re.sub(r"\{\w+\}", "-", operation["path"])
        callers = [None, "metrics", "infer", "admin"]
        enough = ["public", *callers[1:]].index(scope)
        allowed = server.request(method, path, headers=bearer(callers[enough]))
        assert allowed.status_code not in (401, 403), id
        if enough:
            refused = server.request(method, path, headers=bearer(callers[enough - 1]))
            api.check(id, refused, 403 if enough > 1 else 401)


def test_background_uploads_are_listed_only_for_their_models_admins(server):
    server.post("/models/hidden-upload/uploads", content=b"?", headers=bearer("admin"))
    for who, names in (("admin", ["hidden-upload"]), ("team-admin", []), ("infer", [])):
        uploads = server.get("/models", headers=bearer(who)).json()["uploads"]
        assert [upload["name"] for upload in uploads] == names


def test_a_model_that_is_named_in_the_body_must_be_one_of_the_keys(server):
    for name, status in (("hidden", 403), ("missing", 403), ("team-missing", 404), ("team-a", 400)):
        body = {"model": name, "input": "cat"}
        answer = server.post("/v1/embeddings", json=body, headers=bearer("team"))
        assert answer.status_code == status, answer.text
    listed = server.get("/v1/models", headers=bearer("team")).json()["data"]
    assert [card["id"] for card in listed] == ["team-a"]


def test_health_and_the_pages_need_no_key(server, stub):
    for path in (*PUBLIC, "/docs", "/openapi.json", "/static-offline-docs/swagger-ui.css"):
        assert server.get(path, headers=bearer(None)).status_code == 200
    assert stub.ServerLive(pb.ServerLiveRequest()).live
    assert stub.ServerReady(pb.ServerReadyRequest()).ready


def test_a_caller_can_ask_what_its_key_is_for(server):
    told = [server.get("/access", headers=bearer(who)).json() for who in ("unknown", "team")]
    assert [(t["keys"], t["scope"], t["models"]) for t in told] == [
        (True, None, []),
        (True, "infer", ["team-*"]),
    ]


def test_metrics_need_a_key_that_is_for_all_models(server):
    statuses = {
        who: server.get("/metrics", headers=bearer(who)).status_code
        for who in KEYS
        if who != "slow"
    }
    assert {who for who, status in statuses.items() if status != 200} == {"team", "team-admin"}


def test_a_key_serves_its_own_models_and_learns_of_no_others(server, stub):
    team = bearer("team")
    answer = server.post("/models/team-a/predict", content=ROW, headers=team).json()
    assert answer["outputs"] == {"y": [[2, 2, 2]]}
    hidden, absent = (server.get(f"/models/{name}", headers=team) for name in ("hidden", "absent"))
    assert hidden.text == absent.text.replace("absent", "hidden")
    metadata = tuple(team.items())
    for listing in (
        server.get("/models", headers=team).text,
        server.get("/v2/models/stats", headers=team).text,
        server.post("/v2/repository/index", headers=team).text,
        str(stub.RepositoryIndex(pb.RepositoryIndexRequest(), metadata=metadata)),
        str(stub.ModelStatistics(pb.ModelStatisticsRequest(), metadata=metadata)),
    ):
        assert "team-a" in listing and "hidden" not in listing
    assert server.post("/models/team-a/load", headers=bearer("team-admin")).status_code == 200


def test_grpc_takes_the_same_keys(stub):
    def stream(message, **options):
        (answer,) = stub.ModelStreamInfer(iter([message]), **options)
        return answer

    callers = (None, "unknown", "metrics", "team", "team-admin", "infer", "admin")
    refused = ["UNAUTHENTICATED"] * 2 + ["PERMISSION_DENIED"] * 3
    for method, message, for_infer in [
        (stub.ModelInfer, infer_message("hidden", ONES), "OK"),
        (stub.ModelReady, pb.ModelReadyRequest(name="hidden"), "OK"),
        (stub.ModelMetadata, pb.ModelMetadataRequest(name="hidden"), "OK"),
        (stub.ModelConfig, pb.ModelConfigRequest(name="hidden"), "OK"),
        (stub.ModelStatistics, pb.ModelStatisticsRequest(name="hidden"), "OK"),
        (
            stub.RepositoryModelUnload,
            pb.RepositoryModelUnloadRequest(model_name="hidden"),
            refused[-1],
        ),
        (
            stub.RepositoryModelLoad,
            pb.RepositoryModelLoadRequest(repository_name="hidden"),
            refused[-1],
        ),
    ]:
        assert [grpc_code(method, message, who) for who in callers] == [*refused, for_infer, "OK"]
    assert [grpc_code(stream, infer_message("team-a", ONES), w) for w in callers[:3]] == refused[:3]
    team = tuple(bearer("team").items())
    assert "not for the model" in stream(infer_message("hidden", ONES), metadata=team).error_message
    assert stream(infer_message("team-a", ONES), metadata=team).infer_response.raw_output_contents


def test_a_websocket_takes_its_key_in_a_header_or_as_browsers_can_send_it(server):
    encoded = base64.urlsafe_b64encode(f"team{SECRET}".encode()).decode().rstrip("=")
    for options in ({"who": "team"}, {"subprotocols": ["duolane", f"bearer.{encoded}"]}):
        with opened(server, "team-a", **options) as socket:
            socket.send(ROW)
            assert json.loads(socket.recv(60))["outputs"] == {"y": [[2, 2, 2]]}
            assert socket.subprotocol == ("duolane" if "subprotocols" in options else None)
    for options, status in [
        ({}, 401),
        ({"subprotocols": ["duolane", "bearer.x"]}, 401),
        ({"who": "team"}, 403),
    ]:
        with pytest.raises(InvalidStatus) as caught, opened(server, "hidden", **options):
            pass
        assert caught.value.response.status_code == status
        assert "key" in json.loads(caught.value.response.body)["error"]


def test_one_rate_covers_every_protocol_and_spares_other_keys(server, stub):
    slow, message = bearer("slow"), infer_message("team-a", ONES)
    assert server.get("/models", headers=slow).status_code == 200
    assert server.post("/v2/models/team-a/infer", json=V2, headers=slow).status_code == 200
    assert grpc_code(stub.ModelInfer, message, "slow") == "OK"
    with opened(server, "team-a", "slow") as socket:
        first, second = (socket.send(ROW) or json.loads(socket.recv(60)) for _ in range(2))
    assert "outputs" in first and second["reason"] == "rate_limited"
    refusal = server.post("/models/team-a/predict", content=ROW, headers=slow)
    assert_error(refusal, 429, "rate_limited")
    assert 0 < refusal.json()["retry_after_ms"] <= 1000 * int(refusal.headers["retry-after"]) <= 1e6
    assert grpc_code(stub.ModelInfer, message, "slow") == "RESOURCE_EXHAUSTED"
    assert grpc_code(stub.ModelInfer, message, "infer") == "OK"


def test_a_capped_key_cannot_push_others_out_of_the_queue(server, stub):
    def post(path, body, who, priority):
        query = {"priority": priority, "mode": "throughput"}
        return server.post(path, json=body, params=query, headers=bearer(who)).status_code

    native = "/models/team-a/predict", json.loads(ROW)
    with ThreadPoolExecutor() as pool, server.throughput_lane_held():
        sent = []
        while not server.metric("duolane_waiting_requests"):
            sent.append(pool.submit(post, *native, "infer", 3))
            eventually(
                lambda: (
                    server.metric("duolane_waiting_requests")
                    + server.metric("duolane_running_batches")
                    == len(sent)
                )
            )
        for request in (
            native,
            ("/v2/models/team-a/infer", V2),
            ("/v1/models/team-a:predict", native[1]),
        ):
            assert post(*request, "humble", 1) == 429
        urgent = infer_message("team-a", ONES, priority=1, mode="throughput")
        assert grpc_code(stub.ModelInfer, urgent, "humble") == "RESOURCE_EXHAUSTED"
        assert not sent[-1].done()
        uncapped = pool.submit(post, *native, "infer", 1)
        assert sent[-1].result() == 429
    assert uncapped.result() == 200


@pytest.mark.slow
def test_the_commands_and_the_example_take_a_key_and_an_authority(server, folder):
    def run(*command, **variables):
        environment = os.environ | {"no_proxy": "*"} | variables
        ended = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        assert SECRET not in ended.stdout + ended.stderr and "Traceback" not in ended.stderr
        return ended.stdout if ended.returncode == 0 else f"failed: {ended.stderr}"

    (folder / "m.onnx").write_bytes(scale(3).SerializeToString())
    Image.new("RGB", (8, 8)).save(folder / "frame.png")
    push = DUOLANE, "push", "team-b", "m.onnx", "--url", server.url
    bench = DUOLANE, "bench", "team-a", "--rate", "20", "--seconds", "0.5", "--url", server.url
    key = {"DUOLANE_API_KEY": f"team-admin{SECRET}\r\n"}
    for command, success in ((push, "version 1 is ready"), (bench, "relaxed")):
        assert re.match("failed: .*--ca-file", run(*command, **key))
        assert re.match("failed: .*401.*DUOLANE_API_KEY", run(*command, "--ca-file", "ca.pem"))
        assert success in run(*command, "--ca-file", "ca.pem", **key)
    example = sys.executable, EXAMPLES / "stream.py", f"wss{server.url[5:]}/models/team-a/stream"
    assert run(*example, "frame.png", SSL_CERT_FILE="ca.pem", **key).startswith("frame 0")


def test_neither_port_speaks_without_tls(server):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{server.port}/v2/health/live", trust_env=False)
    with grpc_stub(server) as plain:
        assert grpc_code(plain.ServerLive, pb.ServerLiveRequest(), None) == "UNAVAILABLE"


def test_keys_follow_their_file_unless_it_is_wrong(server, stub, folder):
    def status(who):
        return server.get("/models", headers=bearer(who)).status_code

    eventually(lambda: status("slow") == 429)
    outgoing = queue.SimpleQueue()
    stream = stub.ModelStreamInfer(iter(outgoing.get, None), metadata=(*bearer("humble").items(),))
    outgoing.put(message := infer_message("team-a", ONES))
    assert not next(stream).error_message
    with opened(server, "team-a", "humble") as socket:
        for keys, complaint in ((KEYS | {"typo": "{} infer"}, "Line 8"), ({"a": " "}, "is empty")):
            write_keys(folder, keys)
            eventually(lambda: complaint in server.log)  # noqa: B023
            assert status("humble") == 200
        write_keys(folder, KEYS | {"humble": "# {}", "new": "infer {}"})
        eventually(lambda: status("new") == 200)
        assert (status("humble"), status("slow")) == (401, 429)
        socket.send(ROW)
        assert json.loads(socket.recv(60))["code"] == "unauthenticated"
        with pytest.raises(ConnectionClosedError):
            socket.recv(60)
    outgoing.put(message)
    outgoing.put(None)
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        next(stream)


@pytest.mark.slow
def test_a_renewed_certificate_is_served_without_a_restart(server, folder):
    def is_served(authority):
        with suppress(httpx.ConnectError), grpc_stub(server, authority.cert_pem.bytes()) as stub:
            httpx.get(f"{server.url}/v2/health/live", verify=trusting(authority), trust_env=False)
            return grpc_code(stub.ServerLive, pb.ServerLiveRequest(), None) == "OK"

    for authority in (trustme.CA(), AUTHORITY):
        assert not is_served(authority)
        write_certificate(folder, authority)
        eventually(lambda: is_served(authority))  # noqa: B023
