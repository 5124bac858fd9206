import pytest

from duolane.server.build.jobs.quantize import int8_model
from tests.live import NO_OPENCL, assert_error, at_once, eventually
from tests.onnx_models import mlp, model, normal
from tests.quantizing import SIDE, rows, tiny_resnet

ROW = {"x": [[1, 2, 3]]}


def own(described, rest):
    return f"/dashboard/api/models/{described['name']}/versions/{described['version']}/{rest}"


def live(server, **params):
    return server.get("/dashboard/api/live", params=params).json()


def operators(layer):
    return [op for op, _ in layer["nodes"]]


def test_the_page_allows_only_its_own_scripts_and_no_markup_from_strings(server):
    page = server.get("/", headers={"accept": "text/html"})
    for response in (page, server.get("/dashboard/static/index.html")):
        rules = response.headers["content-security-policy"].split("; ")
        assert {"default-src 'none'", "script-src 'self'", "trusted-types 'none'"} <= set(rules)
        assert "unsafe" not in " ".join(rules)
    assert_error(server.get("/dashboard/static/%2e%2e/routes.py"), 404, "not_found")


def test_each_request_is_reported_once_with_its_run(server, double):
    start_ms = live(server)["now_ms"]
    tight = server.answer(double, ROW, mode="latency", deadline_ms=60_000)["served"]
    server.answer(double, ROW)
    assert server.predict(double, ROW, deadline_ms=0.001).status_code == 422
    sent_ms = live(server)["now_ms"]

    def complete():
        news = live(server, since_ms=start_ms, model=double)
        return news["seconds"] and news["seconds"][-1]["ended_ms"] > sent_ms and news

    news = eventually(complete)
    first, second, refused = sorted(news["cases"], key=lambda case: case["number"])
    assert (first["served"], second["served"]["reason"]) == (tight, "slack")
    assert refused["error"]["code"] == "deadline_too_tight"
    assert first["run"]["started_ms"] == news["spans"][0]["started_ms"]
    traffic = [each["traffic"] for each in news["seconds"]]
    lanes = [(m, lane["batch_sizes"]) for each in traffic for m, lane in each["lanes"].items()]
    assert lanes == [("latency", {"1": 1}), ("throughput", {"1": 1})]
    assert sum(each["errors"].get("deadline_too_tight", 0) for each in traffic) == 1
    memory = news["hardware"][0]["memory"]
    assert sum(w.memory_info().rss for w in server.workers()) < memory["used_bytes"]
    later = live(server, since_ms=news["now_ms"], model=double)
    assert later["cases"] == later["spans"] == []


def test_a_graph_has_every_node_once_with_its_fusion_and_its_time(server, classifier):
    first, second = at_once([lambda: server.post(own(classifier, "graph")).json()] * 2)
    assert first == second  # one job, or the times would differ
    source, *layers, result = first["layers"]
    assert (source["place"], result["place"], result["shape"]) == ("input", "output", [1, 4])
    assert {layer["place"] for layer in layers} == {"device"}
    names = [name for layer in layers for _, name in layer["nodes"]]
    assert len(set(names)) == len(names) == classifier["lanes"]["latency"]["nodes_on_device"]
    residual = next(layer for layer in layers if "Add" in operators(layer))
    assert operators(residual) == ["Conv", "BatchNormalization", "Add", "Relu"]
    assert len(residual["sources"]) == 2 and residual["ms"] > 0 and residual["kernels"]
    assert_error(server.post(own(classifier, "graph?precision=int8")), 404, "not_found", "int8")


@pytest.mark.slow
def test_a_graph_tells_which_nodes_are_on_the_host_and_why(server):
    config = {"backends": {"latency": "opencl"}, "host_nodes": ["h1"]}
    graph = server.post(own(server.upload("graph-split", mlp(8, 16, 4), config), "graph")).json()
    places = {name: layer for layer in graph["layers"] for _, name in layer["nodes"]}
    assert {places["d0"]["place"], places["d1"]["place"]} == {"device", "host"}
    assert (places["h1"]["place"], places["h1"]["reason"]) == ("host", "Relu: pinned by host_nodes")
    assert places["h1"]["ms"] > 0


@pytest.mark.slow
def test_a_model_without_a_plan_is_timed_node_by_node_without_its_constants(server):
    text = "(float[N, 64] x) => (float[N, 64] y) { v = Neg(w) d = MatMul(x, v) y = Tanh(d) }"
    described = server.upload("graph-session", model(text, w=normal(64, 64)), NO_OPENCL)
    graph = server.post(own(described, "graph")).json()
    assert (graph["backend"], graph["folded_nodes"]) == ("onnxruntime", 1)
    found = [(*operators(layer), layer["place"], layer["shape"]) for layer in graph["layers"][1:3]]
    assert found == [("MatMul", "host", [1, 64]), ("Tanh", "host", [1, 64])]
    assert graph["layers"][1]["ms"] > 0


@pytest.mark.slow
def test_a_burst_is_real_traffic_and_only_one_runs_at_a_time(server):
    described = server.upload("burst-once", mlp(8, 4), NO_OPENCL)
    answers = at_once([lambda: server.post(own(described, "burst"))] * 2)
    done, refused = sorted(answers, key=lambda answer: answer.status_code)
    assert_error(refused, 409, "conflict", "under way")
    outcome = done.json()
    answered = sum(outcome["on_time"].values()) + outcome["late"]
    assert answered == server.metric("duolane_answers_total", model="burst-once") > 0
    assert outcome["errors"]["deadline_too_tight"] >= 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["opencl", "overlay"])
def test_an_int8_graph_is_on_the_engine_that_serves_it(server, backend):
    quantized = int8_model(tiny_resnet(), rows(8, 3, SIDE, SIDE, name="input"))
    described = server.upload(f"graph-{backend}", quantized, {"backends": {"latency": backend}})
    graph = server.post(own(described, "graph")).json()
    convolutions = [layer for layer in graph["layers"] if "Conv" in operators(layer)]
    assert (graph["backend"], len(convolutions)) == (backend, 6)
    assert all(layer["place"] == "device" for layer in convolutions)
    assert all("sources" in layer for layer in graph["layers"][1:])
    assert all(("ms" in layer) == (backend == "opencl") for layer in convolutions)
