"""Real servers that share a bucket in SeaweedFS."""

import shutil
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import pytest

from duolane.backends.opencl.cache import read_findings
from tests.buckets import open_bucket
from tests.live import DUOLANE, assert_error, at_once, eventually, running
from tests.onnx_models import mlp, model, normal, npz, scale

pytestmark = pytest.mark.slow

CPU_ONLY = ("--opencl-device", "none")
ONES = {"x": [[1, 1, 1]]}
PROMISED_S = 5

HAPROXY = """
defaults
    mode http
    retries 0
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen duolane
    bind fd@{listener}
    balance roundrobin
    option httpchk GET /v2/health/ready
    timeout check 10s
    default-server check inter 200ms fall 1 rise 1
    server a 127.0.0.1:{a.port}
    server b 127.0.0.1:{b.port}
"""


@pytest.fixture(scope="module")
def url(s3):
    return s3.new_url()


@pytest.fixture(scope="module")
def pair(url, tmp_path_factory):
    with ExitStack() as stack:
        folders = [tmp_path_factory.mktemp(name) / "data" for name in "ab"]
        yield [stack.enter_context(running(each, "--store", url, *CPU_ONLY)) for each in folders]


def factor(server, name):
    """None if there is no answer."""
    response = server.predict(name, ONES)
    return response.json()["outputs"]["y"][0][0] if response.is_success else None


def versions(server, name):
    return server.get(f"/models/{name}").json().get("versions")


@contextmanager
def under_load(ask, callers=1):
    """Counts what `ask` gives, as it is called again and again."""
    outcomes, is_over, lock = Counter(), threading.Event(), threading.Lock()

    def keep_asking():
        while not is_over.wait(0.005):
            outcome = ask()
            with lock:
                outcomes[outcome] += 1

    with ThreadPoolExecutor(callers) as pool:
        asking = [pool.submit(keep_asking) for _ in range(callers)]
        try:
            yield outcomes
        finally:
            is_over.set()
    for each in asking:
        each.result()


def test_uploads_aliases_unloading_and_deletes_reach_the_other_replica_with_no_gap(pair, url):
    a, b = pair
    first = a.upload("k", scale(1))["sha256"]
    eventually(lambda: versions(b, "k") == [1], PROMISED_S)
    eventually(lambda: factor(b, "k") == 1)

    with under_load(partial(factor, b, "k")) as answers:
        a.upload("k", scale(2))
        a.delete("/models/k/versions/1").raise_for_status()
        eventually(lambda: versions(b, "k") == [2])
        # As behind a load balancer: the next step goes to one that has not heard of the last.
        a.upload("k", scale(3), activate=False)
        b.put("/models/k/aliases/default", json={"version": 3}).raise_for_status()
        eventually(lambda: factor(a, "k") == 3, PROMISED_S)
        a.upload("k", scale(4))
        a.put("/models/k/aliases/default", json={"version": 4}).raise_for_status()
        eventually(lambda: answers[4])
    assert answers.keys() <= {1, 2, 3, 4}
    assert f"blobs/{first}" not in open_bucket(url).listing("blobs")

    a.post("/models/k/versions/2/unload").raise_for_status()
    eventually(lambda: b.get("/models/k/versions/2").json()["state"] == "unloaded", PROMISED_S)
    b.post("/models/k/load").raise_for_status()
    eventually(lambda: factor(a, "k/versions/2") == 2)

    assert b.delete("/models/k").json()["deleted"] == [2, 3, 4]
    eventually(lambda: a.get("/models/k").status_code == 404, PROMISED_S)
    eventually(lambda: not any(a.data_dir.glob("cache/copies/blobs/*")))
    assert open_bucket(url).listing("blobs") == {}


def test_the_start_up_log_names_the_bucket(pair, url):
    assert f"Models are kept in {url}." in pair[0].log


def test_concurrent_uploads_never_get_the_same_version(pair):
    sent = [(server, 10 * i + j) for i, server in enumerate(pair) for j in (1, 2)]
    answers = at_once([partial(server.upload, "race", scale(k)) for server, k in sent])
    assert sorted(answer["version"] for answer in answers) == [1, 2, 3, 4]
    for server in pair:
        for (_, k), answer in zip(sent, answers, strict=True):
            path = f"race/versions/{answer['version']}"
            assert eventually(partial(factor, server, path)) == k
    pair[0].delete("/models/race").raise_for_status()


@pytest.mark.parametrize(("method", "ending"), [("DELETE", ""), ("POST", "/unload")])
def test_of_an_alias_and_a_withdrawal_of_its_version_exactly_one_succeeds(pair, method, ending):
    a, b = pair
    name = f"crossed-{method}"
    a.upload(name, scale(1))
    for number in range(2, 6):
        a.upload(name, scale(number), activate=False)
        eventually(partial(factor, b, path := f"{name}/versions/{number}"))
        alias, withdrawal = at_once(
            [
                partial(b.put, f"/models/{name}/aliases/v{number}", json={"version": number}),
                partial(a.request, method, f"/models/{path}{ending}"),
            ]
        )
        assert (alias.status_code, withdrawal.status_code) in [(200, 409), (409, 200), (404, 200)]
        if alias.is_success:
            assert eventually(partial(factor, a, f"{name}/versions/v{number}")) == number
    a.delete(f"/models/{name}").raise_for_status()


def test_a_variant_reaches_the_other_replica_and_leaves_it(pair):
    a, b = pair
    inputs = {"x": normal(1, 16)}
    a.upload("net", mlp(16, 32, 4))
    a.post("/models/net/quantize", files={"samples": npz(x=normal(32, 16))}).raise_for_status()
    eventually(lambda: b.predict("net", inputs, precision="int8").is_success)
    ours, theirs = (each.get("/models/net/file?precision=int8").content for each in pair)
    assert ours == theirs
    b.delete("/models/net/quantize").raise_for_status()
    eventually(lambda: not a.predict("net", inputs, precision="int8").is_success, PROMISED_S)
    a.delete("/models/net").raise_for_status()


def test_while_the_bucket_is_down_models_serve_and_changes_are_refused(pair, s3):
    a, b = pair
    a.upload("steady", scale(2))
    eventually(lambda: factor(b, "steady"))
    with under_load(partial(factor, b, "steady")) as answers, s3.frozen():
        assert_error(a.send_model("steady", scale(3)), 503, "not_ready", "store cannot be reached")
        eventually(lambda: "changes are refused" in b.log)
        for change in (
            b.delete("/models/steady"),
            b.post("/models/steady/unload"),
            b.put("/models/steady/aliases/x", json={"version": 1}),
        ):
            assert_error(change, 503, "not_ready", "store cannot be reached")
        assert b.get("/v2/health/ready").status_code == 200 and factor(a, "steady") == 2
    assert answers.keys() == {2}
    assert eventually(lambda: a.send_model("steady", scale(3)).status_code == 201)
    eventually(lambda: factor(b, "steady") == 3)
    assert versions(b, "steady") == [1, 2]
    b.delete("/models/steady").raise_for_status()


@contextmanager
def haproxy(folder, a, b):
    if not shutil.which("haproxy"):
        pytest.skip("haproxy is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = folder / "haproxy.cfg"
        config.write_text(HAPROXY.format(listener=listener.fileno(), a=a, b=b))
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = ["haproxy", "-db", "-n", "100", "-f", config]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                    yield client
            finally:
                process.terminate()


def test_a_replica_joins_and_is_stopped_under_load_and_no_request_fails(pair, url, tmp_path):
    a = pair[0]
    a.upload("busy", scale(2))
    flags = ("--store", url, *CPU_ONLY, "--shutdown-delay-s", "3")
    with running(tmp_path / "data", *flags) as b, haproxy(tmp_path, a, b) as front:

        def ask():
            response = front.post("/models/busy/predict", json={"inputs": ONES})
            return response.json()["outputs"]["y"][0][0] if response.is_success else response.text

        def answered(server):
            return server.get("/v2/models/busy/stats").json()["model_stats"][0]["inference_count"]

        with under_load(ask, callers=8) as answers:
            eventually(lambda: min(answered(a), answered(b)) > 50)
            b.process.terminate()
            assert b.process.wait(60) == 0
            so_far = answers[2]
            eventually(lambda: answers[2] > so_far + 50)
    assert answers.keys() == {2}


def test_tuning_results_reach_a_new_replica_and_damaged_ones_are_replaced(s3, tmp_path):
    url, config = s3.new_url(), {"backends": {"latency": "opencl"}}
    text = "(float[1, 64, 80, 80] x) => (float[1, 64, ?, ?] y) { y = Conv(x, w) }"
    with running(tmp_path / "a", "--store", url, "--tune-s", "1") as a:
        tuned = a.upload("net", model(text, w=normal(64, 64, 3, 3)), config, wait="tuned")
        assert tuned["lanes"]["latency"]["tuned"]
        a.delete("/models/net").raise_for_status()
        [ours] = (tmp_path / "a").glob("cache/tuning/*.json")
        bucket, found = open_bucket(url), read_findings(ours)
        eventually(lambda: ours.read_bytes() in map(bucket.read, bucket.listing("tuning")))
        ours.write_bytes(ours.read_bytes().replace(b'"best":"', b'"best":"x'))
        eventually(lambda: "tuning results are damaged" in a.log)
        eventually(lambda: read_findings(ours) == found)
    with running(tmp_path / "b", "--store", url, *CPU_ONLY, "--read-only"):
        assert found and read_findings(tmp_path / "b/cache/tuning" / ours.name) == found


def refusal(tmp_path, url, command=(DUOLANE,)):
    flags = ("--port", "0", "--grpc-port", "0", "--data-dir", tmp_path / "data", "--store", url)
    ended = subprocess.run([*command, "serve", *flags], capture_output=True, text=True, timeout=120)
    assert ended.returncode and "Traceback" not in ended.stderr
    return ended.stderr


def test_a_store_that_cannot_be_used_stops_the_start_with_the_cause(s3, tmp_path, monkeypatch):
    bucket = open_bucket(url := s3.new_url())
    bucket.create("format.json", b'{"format": 2}')
    bucket.create("blobs/unknown", b"x")
    before = bucket.listing("")
    assert "format 2" in refusal(tmp_path, url) and bucket.listing("") == before

    assert "has no such bucket" in refusal(tmp_path, "s3://absent")
    assert "s3://bucket/prefix" in refusal(tmp_path, "/mnt/models")
    hide = "import sys; sys.modules['obstore'] = None"
    start = f"{hide}; from duolane.server.cli.main import main; main()"
    assert ".[s3]" in refusal(tmp_path, url, (sys.executable, "-c", start))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "refuses this server's credentials" in refusal(tmp_path, url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "")
    assert "no credentials" in refusal(tmp_path, url)
