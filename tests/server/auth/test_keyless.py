"""A server without keys: where it may listen, and what pages of other origins can do to it."""

import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
import tritonclient.grpc.service_pb2 as pb
import trustme
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from duolane.models.errors import SetupError
from duolane.server.config import read_settings
from duolane.server.transport.server import Listeners
from tests.browser import chromium
from tests.live import DUOLANE, assert_error, free_port, running
from tests.onnx_models import scale
from tests.wire import ROW, connected, grpc_stub, head, reply

MODEL = scale(2).SerializeToString()


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://elsewhere.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "http://rebound.example", "host": "rebound.example"},
        {"origin": "http://printer", "host": "printer"},
        {"host": "rebound.example:8000"},
        {"host": "127.0.0.1.rebound.example"},
    ],
    ids=str,
)
def test_another_origins_page_can_neither_change_nor_read(server, double, headers):
    for method, path, body in [
        ("POST", "/models/planted", MODEL),
        ("DELETE", f"/models/{double}", b""),
        ("POST", f"/v2/repository/models/{double}/unload", b""),
        ("POST", f"/models/{double}/predict", ROW),
        ("GET", f"/models/{double}/file", b""),
        ("GET", "/metrics", b""),
    ]:
        refusal = server.request(method, path, content=body, headers=headers)
        assert_error(refusal, 403, "forbidden", "--allowed-")
        assert "access-control-allow-origin" not in refusal.headers
    url = f"ws://{headers.get('host', f'127.0.0.1:{server.port}')}/models/{double}/stream"
    origin = headers.get("origin")
    with (
        pytest.raises(InvalidStatus, match="403"),
        connect(url, sock=connected(server), origin=origin),
    ):
        pass
    assert server.get("/v2/health/ready", headers=headers).status_code == 200
    assert server.get("/models/planted").status_code == 404
    assert server.get(f"/models/{double}").json()["state"] == "ready"


@pytest.mark.parametrize(
    "host", ["localhost:8000", "LOCALHOST.", "a.localhost", "[::1]:80", "10.1.2.3"]
)
def test_its_own_pages_are_served_under_any_name_that_cannot_be_rebound(server, double, host):
    headers = {"host": host, "origin": f"http://{host}"}
    assert server.post(f"/models/{double}/predict", content=ROW, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        ({"host": "0.0.0.0"}, "--api-keys FILE, or --no-auth"),
        ({"host": "::"}, "--no-auth"),
        ({"host": "0"}, "--no-auth"),
        ({"host": ""}, "--no-auth"),
        ({"api_keys": "comment"}, "has no keys"),
        ({"api_keys": "absent"}, "cannot be read"),
        ({"api_keys": "comment", "no_auth": True}, "contradict"),
        ({"allowed_origins": "*"}, "https://HOST"),
        ({"tls_cert": "cert.pem"}, "both"),
        ({"tls_cert": "cert.pem", "tls_key": "absent"}, "--tls-key file cannot be read"),
        ({"tls_cert": "cert.pem", "tls_key": "other.pem"}, "MISMATCH"),
        ({"tls_cert": "comment", "tls_key": "other.pem"}, "not a PEM"),
    ],
    ids=str,
)
def test_unsafe_settings_are_refused_before_a_port_is_bound(tmp_path, monkeypatch, flags, mention):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comment").write_text("# admin KEY\n")
    trustme.CA().cert_pem.write_to_path("cert.pem")
    trustme.CA().private_key_pem.write_to_path("other.pem")
    with pytest.raises(SetupError, match=mention):
        Listeners(read_settings(port=0, grpc_port=0, **flags))


def test_the_command_refuses_another_address_until_it_is_told_how_to_guard_it(tmp_path):
    command = [DUOLANE, "serve", "--host", "0.0.0.0", "--data-dir", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "--no-auth" in ended.stderr
    (tmp_path / "keys").write_text("admin a-key-that-is-long-enough")
    for flags in ({"no_auth": True}, {"api_keys": tmp_path / "keys"}):
        with closing(
            Listeners(read_settings(host="0.0.0.0", port=0, grpc_port=0, **flags))
        ) as bound:
            assert bound.url.startswith("http://127.0.0.1:")


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


@pytest.fixture(scope="module")
def site():
    """The port of a web site. As 127.0.0.1 it is allowed, and as localhost it is a stranger."""
    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture(scope="module")
def opened_up(tmp_path_factory, site):
    folder = tmp_path_factory.mktemp("opened")
    (folder / "models").mkdir()
    (folder / "models/k.onnx").write_bytes(MODEL)
    flags = ["--no-auth", "--allowed-hosts", "models.example", "--opencl-device", "none"]
    flags += ["--allowed-origins", f"https://a.example, http://127.0.0.1:{site}/"]
    flags += ["--read-only", "--model-repository", "models", "--grpc-port", str(free_port())]
    with running(folder / "data", *flags) as server:
        yield server


@pytest.mark.slow
def test_with_no_auth_programs_may_use_any_name_and_browsers_the_listed_ones(opened_up):
    def status(host, **more):
        return opened_up.get("/models", headers={"host": host, **more}).status_code

    assert status("duolane.default.svc") == 200
    assert status("models.example", origin="https://models.example") == 200
    assert status("rebound.example", origin="http://rebound.example") == 403


@pytest.mark.slow
def test_a_read_only_server_refuses_a_change_before_its_body(opened_up):
    with connected(opened_up, head("/models/new", 1000, "PUT")) as connection:
        status, body = reply(connection)
    assert status == 403 and "--read-only" in body["error"]
    for method, path in [
        ("DELETE", "/models/k"),
        ("PATCH", "/models/k/config"),
        ("PUT", "/models/k/aliases/a"),
        ("POST", "/models/k/unload"),
        ("POST", "/v2/repository/models/k/load"),
    ]:
        assert_error(opened_up.request(method, path), 403, "forbidden", "--read-only")
    with grpc_stub(opened_up) as stub, pytest.raises(grpc.RpcError, match="--read-only"):
        stub.RepositoryModelUnload(pb.RepositoryModelUnloadRequest(model_name="k"))
    assert opened_up.post("/v2/repository/index").json()[0]["state"] == "READY"
    assert opened_up.predict("k", ROW).status_code == 200


TRY_ALL = """async ([port, body]) => {
    const model = `127.0.0.1:${port}/models/k`;
    const headers = {"content-type": "application/json", authorization: "Bearer a"};
    const fetched = await fetch(`http://${model}/predict`, {method: "POST", headers, body})
        .then((answer) => answer.headers.get("x-duolane-backend"), () => "refused");
    const socket = new WebSocket(`ws://${model}/stream`, ["duolane", "bearer.YQ"]);
    socket.onopen = () => socket.send(body);
    return [fetched, await new Promise((resolve) => {
        socket.onmessage = (event) => resolve(JSON.parse(event.data).served.backend);
        socket.onerror = () => resolve("refused");
    })];
}"""
PLANT = """([url, bytes]) =>
    fetch(url, {method: "POST", mode: "no-cors", body: new Uint8Array(bytes)})
        .then((answer) => answer.type)"""


@pytest.mark.slow
def test_in_a_browser_only_an_allowed_page_gets_through(server, opened_up, site):
    with chromium() as browser:
        page = browser.new_page()
        for host, outcome in (("127.0.0.1", "onnxruntime"), ("localhost", "refused")):
            page.goto(f"http://{host}:{site}")
            assert page.evaluate(TRY_ALL, [opened_up.port, ROW.decode()]) == [outcome] * 2
        refused = server.metric("duolane_api_errors_total", code="forbidden")
        assert page.evaluate(PLANT, [f"{server.url}/models/planted", list(MODEL)]) == "opaque"
    assert server.metric("duolane_api_errors_total", code="forbidden") == refused + 1
    assert server.get("/models/planted").status_code == 404
