import json
import logging
import sys
import time
from datetime import datetime
from itertools import pairwise

import numpy as np
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from websockets.sync.client import connect

from duolane.models.errors import SetupError
from duolane.server.config import read_settings
from duolane.server.telemetry.logs import JsonFormatter, TextFormatter
from tests.live import NO_OPENCL, eventually, free_port, running
from tests.onnx_models import scale
from tests.pipelines import chain, made
from tests.server.telemetry.collector import attributes, collecting

BODY = '{"inputs": {"x": [[1, 2, 3]]}}'
CALLER = "00f067aa0ba902b7"
STAGES = ["receive", "preprocess", "queue", "run", "postprocess"]


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def traced(tmp_path_factory, collector):
    flags = ("--log-format", "json", "--log-requests", "--otlp-endpoint", collector.url)
    flags += ("--opencl-device", "none", "--grpc-port", str(free_port()))
    env = {"OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_SERVICE_NAME": "front-door"}
    with running(tmp_path_factory.mktemp("traced") / "data", *flags, env=env) as server:
        server.upload("m", scale(2), NO_OPENCL)
        yield server


def send(server, id, traceparent=None, **params):
    headers = {"x-request-id": id} | ({"traceparent": traceparent} if traceparent else {})
    return server.post("/models/m/predict", content=BODY, headers=headers, params=params)


def parent(digit, flags="01"):
    return f"00-{digit * 32}-{CALLER}-{flags}"


def logged(server, id):
    """Every line of the log must be JSON."""
    [entry] = [e for e in map(json.loads, server.log.splitlines()) if e.get("request_id") == id]
    return entry


def test_an_answer_is_logged_with_its_id_its_trace_and_how_it_was_served(traced):
    served = send(traced, 'say "hi"', parent("a")).json()["served"]
    entry = logged(traced, 'say "hi"')
    assert entry.items() >= served.items()
    assert (entry["model"], entry["version"], entry["outcome"]) == ("m", 1, "on_time")
    assert (entry["level"], entry["trace_id"]) == ("info", "a" * 32)
    assert abs(datetime.fromisoformat(entry["time"]).timestamp() - time.time()) < 60


def test_each_miss_is_logged_once_with_its_cause(traced):
    send(traced, "late", deadline_ms=0.001, on_miss="run")
    assert logged(traced, "late")["miss_cause"] == "admitted_late"
    refusal = send(traced, "refused", deadline_ms=0.001).json()
    entry = logged(traced, "refused")
    assert (entry["outcome"], entry["fastest_ms"]) == (refusal["code"], refusal["fastest_ms"])


def test_an_unreadable_body_reaches_the_listeners_with_its_version(traced, collector):
    headers = {"x-request-id": "unreadable", "traceparent": parent("9")}
    refusal = traced.post("/models/m/predict", content="my notes\n", headers=headers).json()
    assert 'starts with "my notes"' in refusal["error"] and "curl" not in refusal["error"]
    assert logged(traced, "unreadable")["version"] == 1
    assert attributes(eventually(lambda: collector.root("unreadable")))["duolane.version"] == 1


def test_an_id_that_the_server_made_up_is_the_one_in_the_log(traced):
    response = traced.post("/models/m/predict", content=BODY, params={"precision": "fp16"})
    assert logged(traced, response.headers["x-request-id"])["outcome"] == "bad_input"


def test_a_model_that_is_not_ready_is_reported_on_every_protocol(traced, collector):
    traced.upload("off", scale(2), NO_OPENCL)
    traced.post("/models/off/unload").raise_for_status()
    for name in ("off", "absent"):
        traced.post(f"/models/{name}/predict", content=BODY, headers={"x-request-id": name})
    assert logged(traced, "off")["outcome"] == "not_ready" and "absent" not in traced.log
    assert attributes(eventually(lambda: collector.root("off")))["error.type"] == "not_ready"
    client = triton.InferenceServerClient(traced.grpc_address)
    with client, pytest.raises(triton.InferenceServerException, match="unloaded"):
        client.infer("off", [])
    with connect(f"ws://127.0.0.1:{traced.port}/models/off/stream", proxy=None) as stream:
        stream.send(BODY)
        stream.recv()
    assert traced.metric("duolane_errors_total", model="off", code="not_ready") == 3


def test_a_message_cannot_forge_a_line_in_either_format():
    text = "a\n2030-01-01 INFO forged\r\x1b[2J\u2028\udcff"
    try:
        raise ValueError(text)
    except ValueError:
        record = logging.makeLogRecord({"msg": text, "levelname": "X", "exc_info": sys.exc_info()})
    _, *rest = (shown := TextFormatter().format(record)).splitlines()
    assert all(line.startswith("    ") for line in rest) and "\x1b" not in shown
    line = JsonFormatter().format(record)
    assert "\n" not in line and "ValueError" in json.loads(line.encode())["exception"]


def test_a_trace_continues_the_callers_and_its_stages_fill_the_request(traced, collector):
    before_ns = time.time_ns()
    served = send(traced, "continued", parent("b"), mode="latency").json()["served"]
    root = eventually(lambda: collector.root("continued"))
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == ("b" * 32, CALLER)
    assert (root.name, root.kind) == ("infer m", Span.SPAN_KIND_SERVER)
    assert attributes(root).items() >= {f"duolane.{k}": v for k, v in served.items()}.items()
    assert collector.resource["service.name"] == "front-door"
    stages = collector.children(root)
    assert [stage.name for stage in stages] == STAGES
    assert before_ns - 10**9 < root.start_time_unix_nano == stages[0].start_time_unix_nano
    assert stages[-1].end_time_unix_nano == root.end_time_unix_nano < time.time_ns() + 10**9
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(stages))
    run_ns = stages[3].end_time_unix_nano - stages[3].start_time_unix_nano
    assert run_ns / 1e6 == pytest.approx(served["run_ms"], abs=0.002)


def test_grpc_and_streams_continue_the_callers_trace_too(traced, collector):
    x = triton.InferInput("x", [1, 3], "FP32").set_data_from_numpy(np.ones((1, 3), np.float32))
    with triton.InferenceServerClient(traced.grpc_address) as client:
        client.infer("m", [x], headers={"traceparent": parent("c")})
    address = f"ws://127.0.0.1:{traced.port}/models/m/stream"
    with connect(address, additional_headers={"traceparent": parent("d")}, proxy=None) as stream:
        stream.send(BODY)
        stream.recv()
    wanted = {"c" * 32, "d" * 32}
    eventually(lambda: wanted <= {span.trace_id.hex() for span in collector.spans}, seconds=20)


def test_a_pipelines_trace_has_a_span_for_each_step(traced, collector):
    made(traced, "twice", chain("m", "m"))
    traced.post("/models/twice/predict", content=BODY, headers={"x-request-id": "piped"})
    steps = collector.children(eventually(lambda: collector.root("piped")))
    assert [(span.name, attributes(span)["duolane.model"]) for span in steps] == [
        ("step s0", "m"),
        ("step s1", "m"),
    ]


def test_a_refusal_is_an_error_span(traced, collector):
    send(traced, "too tight", deadline_ms=0.001)
    root = eventually(lambda: collector.root("too tight"))
    assert root.status.code == Status.STATUS_CODE_ERROR
    assert attributes(root)["error.type"] == "deadline_too_tight"


def test_the_callers_sampling_is_obeyed_and_a_bad_traceparent_starts_anew(traced, collector):
    send(traced, "unsampled", parent("e", flags="00"))
    assert send(traced, "garbled", b"00-\xff-nonsense").status_code == 200
    assert not eventually(lambda: collector.root("garbled")).parent_span_id
    assert not collector.root("unsampled")


@pytest.mark.slow
def test_the_standard_variable_turns_traces_on_and_the_last_are_sent_at_exit(tmp_path, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    flags = ("--trace-ratio", "0", "--opencl-device", "none")
    with running(tmp_path / "data", *flags, env=env) as server:
        server.upload("m", scale(2), NO_OPENCL)
        send(server, "left to the ratio")
        send(server, "asked for", parent("f"))
        assert "asked for" not in server.log
    assert collector.root("asked for") and not collector.root("left to the ratio")


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["none", "zipkin"])
def test_an_endpoint_gets_no_traces_if_the_exporter_is_not_otlp(tmp_path, collector, exporter):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_TRACES_EXPORTER": exporter}
    with running(tmp_path / "data", "--opencl-device", "none", env=env) as server:
        server.upload("m", scale(2), NO_OPENCL)
        assert send(server, exporter, parent("f")).status_code == 200
    assert not collector.root(exporter)


@pytest.mark.slow
def test_a_collector_that_is_down_costs_no_request_and_no_clean_exit(tmp_path):
    flags = ("--otlp-endpoint", f"http://127.0.0.1:{free_port()}", "--opencl-device", "none")
    with running(tmp_path / "data", *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "20"}) as server:
        server.upload("m", scale(2), NO_OPENCL)
        assert {send(server, str(i)).status_code for i in range(600)} == {200}
    assert server.process.returncode == 0


def test_an_endpoint_must_be_a_url():
    with pytest.raises(SetupError, match=r"--otlp-endpoint .* http://"):
        read_settings(otlp_endpoint="collector:4318")
