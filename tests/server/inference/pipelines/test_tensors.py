"""Pipelines whose steps pass tensors, on a real server."""

import json

import numpy as np
import pytest
import tritonclient.grpc

from tests.live import NO_OPENCL, assert_error, at_once, eventually
from tests.onnx_models import model, scale
from tests.pipelines import chain, made, put, step
from tests.protocols import PROTOCOLS, triton_client, triton_inputs

ROWS = np.float32([[1, 2, 3], [4, 5, 6]])
ONES = {"x": [[1, 1, 1]]}


@pytest.fixture(scope="module")
def diamond(server, double, minus):
    """4x - 2x, with its steps out of order."""
    steps = [
        step("less", minus, a="again.y", b="right.y"),
        step("again", double, x="left.y"),
        step("left", double, x="request.x"),
        step("right", double, x="request.x"),
    ]
    return made(server, "pipe-diamond", steps, {"y": "less.y", "four": "again.y"})["name"]


def factor(server, name, **params):
    return server.answer(name, ONES, **params)["outputs"]["y"][0][0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("sla", [{}, {"deadline_ms": 60000}])
def test_every_protocol_gets_the_steps_outputs(server, diamond, protocol, sla):
    for rows in (ROWS, ROWS[:1]):  # one row takes the short cut, if the server is idle
        outputs = PROTOCOLS[protocol](server, diamond, {"x": rows}, ["y", "four"], **sla).outputs
        np.testing.assert_array_equal(outputs["y"], 2 * rows)
        np.testing.assert_array_equal(outputs["four"], 4 * rows)


def test_served_tells_each_steps_time_and_its_share_of_the_deadline(server, double, diamond):
    served = server.answer(diamond, {"x": ROWS}, deadline_ms=60000)["served"]
    steps = {each["name"]: each for each in served["steps"]}
    assert steps.keys() == {"left", "right", "again", "less"}
    assert (steps["left"]["model"], steps["left"]["version"], steps["left"]["rows"]) == (
        double,
        1,
        2,
    )
    assert steps["left"]["started_ms"] == steps["right"]["started_ms"] < steps["less"]["started_ms"]
    assert 0 < steps["left"]["deadline_ms"] < steps["less"]["deadline_ms"] <= served["deadline_ms"]
    stages = ("receive", "preprocess", "queue", "run", "preempted", "postprocess")
    assert sum(served[f"{stage}_ms"] for stage in stages) == pytest.approx(
        served["total_ms"], abs=0.01
    )
    assert server.metric("duolane_pipeline_step_rows_total", model=diamond, step="less") >= 2
    described = {each["name"]: each for each in server.get(f"/models/{diamond}").json()["steps"]}
    assert sorted(described["less"]["after"]) == ["again", "right"]
    assert described["less"]["recent"]["run_ms"] > 0


def test_tritons_clients_see_an_ensemble_and_its_steps_as_one_parameter(server, diamond):
    with triton_client(tritonclient.grpc, server) as client:
        assert client.get_model_metadata(diamond).platform == "ensemble"
        assert list(client.get_model_config(diamond).config.input[0].dims) == [3]
        answer = client.infer(diamond, triton_inputs(tritonclient.grpc, {"x": ROWS})).get_response()
    assert len(json.loads(answer.parameters["steps"].string_param)) == 4


def test_a_deadline_that_the_whole_cannot_meet_is_refused_before_any_step_runs(server, diamond):
    ran = server.metric("duolane_pipeline_steps_total", model=diamond)
    assert_error(server.predict(diamond, ONES, deadline_ms=0.001), 422, "deadline_too_tight")
    assert server.metric("duolane_pipeline_steps_total", model=diamond) == ran
    late = server.answer(diamond, ONES, deadline_ms=0.001, on_miss="run")
    assert (late["outputs"]["y"], late["served"]["deadline_met"]) == ([[2, 2, 2]], False)


def test_a_steps_rows_share_a_batch_with_other_callers_of_its_model(server, double):
    made(server, "pipe-batched", chain(double))

    def send(name):
        return lambda: server.answer(name, ONES, mode="throughput")["served"]

    def release_when_both_wait():
        with server.throughput_lane_held():
            held.append(True)
            eventually(lambda: server.metric("duolane_running_batches"))
            held.append(True)
            eventually(lambda: server.metric("duolane_waiting_requests") == 2)

    def once(count, call):
        return lambda: eventually(lambda: len(held) >= count) and call()

    held = []
    later = [once(2, send("pipe-batched")), once(2, send(double))]
    *_, piped, plain = at_once([release_when_both_wait, once(1, send(double)), *later])
    assert piped["steps"][0]["batch_size"] == plain["batch_size"] == 2


def test_a_step_that_fails_names_itself_and_nothing_stays_queued(server, double):
    text = "(int64[N] i) => (float[N, 3] y) { y = Gather(table, i) }"
    server.upload("pipe-lookup", model(text, table=np.ones((2, 3), np.float32)), NO_OPENCL)
    steps = [step("look", "pipe-lookup", i="request.i"), step("after", double, x="look.y")]
    made(server, "pipe-failing", steps)
    response = server.predict("pipe-failing", {"i": [7]}, deadline_ms=60000)
    assert_error(response, 400, "bad_input", "Step 'look'")
    assert server.metric("duolane_waiting_requests") == 0
    assert server.answer("pipe-failing", {"i": [1]})["outputs"] == {"y": [[2, 2, 2]]}


def test_a_shape_that_only_the_run_shows_is_checked_for_the_step_that_gets_it(server, double):
    text = """(float[1, 3] x) => (float[1, K] y) {
        flat = Squeeze(x) keep = Cast<to = 9>(flat) y = Compress<axis = 1>(x, keep) }"""
    server.upload("pipe-nonzero", model(text), NO_OPENCL)
    made(server, "pipe-unsure", chain("pipe-nonzero", double))
    assert factor(server, "pipe-unsure") == 2
    short = server.predict("pipe-unsure", {"x": [[1, 0, 1]]})
    assert_error(short, 400, "bad_input", "Step 's1'", "[1, 2]")


def test_a_step_may_leave_no_rows_for_the_next(server, double):
    text = """(float[N, 3] x) => (float[K, 3] y) {
        most = ReduceMax<axes = [1], keepdims = 0>(x)
        keep = Cast<to = 9>(most) y = Compress<axis = 0>(x, keep) }"""
    server.upload("pipe-filter", model(text), NO_OPENCL)
    made(server, "pipe-cascade", chain("pipe-filter", double))
    for rows, kept in (([[0, 0, 0]], []), ([[0, 0, 0], [1, 1, 1]], [[2, 2, 2]])):
        answer = server.answer("pipe-cascade", {"x": rows}, deadline_ms=60000)
        assert answer["outputs"] == {"y": kept}


def test_pipelines_nest_four_deep_as_one_graph(server, double):
    inner = double
    for depth in range(1, 5):
        inner = made(server, f"pipe-depth-{depth}", chain(inner, double))["name"]
    answer = server.answer(inner, ONES)
    assert answer["outputs"]["y"] == [[32] * 3]
    assert [each["name"] for each in answer["served"]["steps"]][:2] == [
        "s0/s0/s0/s0",
        "s0/s0/s0/s1",
    ]
    assert_error(put(server, "pipe-depth-5", chain(inner)), 400, "bad_config", "'s0'", "4 deep")
    cycle = put(server, "pipe-depth-1", chain("pipe-depth-2"))
    assert_error(cycle, 400, "bad_config", "'s0'", "cycle")
    many = put(server, "pipe-many", chain(*["pipe-depth-3"] * 17))
    assert_error(many, 400, "bad_config", "'s16'", "64")


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([step("a", "double", x="b.y"), step("b", "double", x="a.y")], ["'a'", "cycle"]),
        ([step("a", "pipe-absent", x="request.x")], ["Step 'a'", "pipe-absent"]),
        ([step("a", "double", "99", x="request.x")], ["Step 'a'", "99"]),
        ([step("a", "double", x="b.y")], ["step 'a'", "b.y"]),
        ([step("a", "double"), step("b", "double", x="a.z")], ["Step 'b'", "a.z"]),
        ([step("a", "double", z="request.x")], ["Step 'a'", "'z'"]),
        ([step("a", "pipe-minus", a="request.x")], ["Step 'a'", "'b'"]),
        ([step("a", "pipe-odd"), step("b", "double", x="a.whole")], ["Step 'b'", "INT64"]),
        ([step("a", "pipe-odd"), step("b", "double", x="a.wide")], ["Step 'b'", "[-1, 6]"]),
        ([step("a", "double"), step("b", "double", each="a")], ["Step 'b'", "detect"]),
        ([step("a", "double"), step("a", "double")], ["two steps", "'a'"]),
        ([step("request", "double")], ["'request'"]),
        (chain(*["double"] * 65), ["'s64'", "64"]),
    ],
)
def test_what_cannot_work_is_refused_at_upload_naming_the_step(server, double, minus, steps, words):
    text = """(float[N, 3] x) => (int64[N, 3] whole, float[N, 6] wide) {
        whole = Cast<to = 7>(x) wide = Concat<axis = 1>(x, x) }"""
    server.upload("pipe-odd", model(text), NO_OPENCL)
    assert_error(put(server, "pipe-refused", steps), 400, "bad_config", *words)
    assert server.get("/models/pipe-refused").status_code == 404


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_is_the_same_pipeline(server, double, encoding):
    first = made(server, "pipe-saved", chain(double))
    text = json.dumps({"pipeline": {"steps": chain(double)}}, indent=2).replace("\n", "\r\n")
    again = server.put("/models/pipe-saved", content=f"\r\n{text}".encode(encoding))
    assert (again.status_code, again.json()["version"]) == (200, first["version"])


def test_what_only_a_model_has_is_refused_plainly(server, double):
    pipeline = made(server, "pipe-bare", chain(double))["config"]
    assert_error(server.get("/models/pipe-bare/file"), 404, "not_found", "pipeline")
    assert_error(server.post("/models/pipe-bare/quantize"), 400, "bad_input", "pipeline")
    assert_error(server.predict("pipe-bare", ONES, precision="int8"), 400, "bad_input", "int8")
    image = server.patch("/models/pipe-bare/config", json={"image": "imagenet"})
    assert_error(image, 400, "bad_config", "`image`")
    assert_error(server.send_model("pipe-bare", scale(5), pipeline), 400, "bad_config", "both")
    server.upload("pipe-bare", scale(5))
    assert factor(server, "pipe-bare") == 5


def test_steps_follow_new_versions_and_aliases_and_what_they_need_cannot_be_deleted(server):
    for number in (2, 3):
        server.upload("pipe-moving", scale(number), NO_OPENCL)
    alias = "/models/pipe-moving/aliases/stable"
    server.put(alias, json={"version": 2}).raise_for_status()
    steps = [
        step("newest", "pipe-moving", x="request.x"),
        step("first", "pipe-moving", 1, x="newest.y"),
        step("stable", "pipe-moving", "stable", x="first.y"),
    ]
    made(server, "pipe-following", steps)
    assert factor(server, "pipe-following") == 3 * 2 * 3
    server.put(alias, json={"version": 1}).raise_for_status()
    assert factor(server, "pipe-following") == 3 * 2 * 2

    other = model("(float[N, 3] z) => (float[N, 3] y) { y = Neg(z) }")
    server.upload("pipe-moving", other, NO_OPENCL)
    assert_error(server.predict("pipe-following", ONES), 503, "not_ready", "Step 'newest'")
    assert server.get("/v2/models/pipe-following/ready").status_code == 503
    assert "Step 'newest'" in server.get("/models/pipe-following").json()["reason"]
    server.delete("/models/pipe-moving/versions/3").raise_for_status()
    assert factor(server, "pipe-following") == 3 * 2 * 2

    assert_error(server.delete(alias), 409, "conflict", "'pipe-following'")
    server.put(alias, json={"version": 2}).raise_for_status()
    for path in ("/models/pipe-moving", "/models/pipe-moving/versions/1"):
        assert_error(server.delete(path), 409, "conflict", "'pipe-following'")
    for name in ("pipe-following", "pipe-moving"):
        server.delete(f"/models/{name}").raise_for_status()


def test_a_request_keeps_the_versions_that_it_began_with(server, double):
    server.upload("pipe-held", scale(3), NO_OPENCL)
    server.upload("pipe-held", scale(5), NO_OPENCL)
    made(server, "pipe-holding", chain(double, "pipe-held"))
    is_held = []

    def delete():
        eventually(lambda: is_held and server.metric("duolane_running_batches"))
        return server.delete("/models/pipe-held/versions/2").status_code

    def hold():
        with server.throughput_lane_held():
            is_held.append(True)
            eventually(lambda: server.get("/models/pipe-held").json()["versions"] == [1])

    def ask():
        return eventually(lambda: is_held) and factor(server, "pipe-holding", mode="throughput")

    assert at_once([hold, ask, delete])[1:] == [10, 200]
    assert factor(server, "pipe-holding") == 6
