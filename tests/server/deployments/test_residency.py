"""More models than fit the memory budget, under a real server."""

import shutil
from functools import partial
from itertools import product

import pytest

from tests.live import NO_OPENCL, assert_error, at_once, eventually, running
from tests.onnx_models import assert_matches, mlp, normal

INPUTS = {"x": normal(1, 2048)}
NAMES = ("a", "b", "c")
UNBATCHED = {**NO_OPENCL, "batching": False}

# 32 MiB of weights in each of two lanes, so the budget holds two of them and not three.
NETWORKS = {name: mlp(2048, 4096, 2 + i) for i, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--memory-budget-mib", "170", "--tune-s", "0")
    with running(tmp_path_factory.mktemp("budget") / "data", *flags) as server:
        for name, network in NETWORKS.items():
            server.upload(name, network, UNBATCHED)
        yield server


def in_memory(server):
    return {name for name in NAMES if server.get(f"/models/{name}").json()["in_memory"]}


def check(server, name, **params):
    answer = server.answer(name, INPUTS, **params)
    assert_matches(answer["outputs"], NETWORKS[name], INPUTS)
    return answer["served"]


def test_the_least_recently_used_leaves_and_comes_back_on_demand(server):
    for name in "abcb":
        check(server, name)
    assert in_memory(server) == {"b", "c"}
    assert server.get("/v2/models/a/ready").status_code == 200
    check(server, "a", mode="latency")
    assert in_memory(server) == {"a", "b"}


def test_the_load_time_counts_against_a_deadline_but_never_gives_a_422(server):
    for name in "abc":
        check(server, name)
    lanes = server.get("/models/a").json()["lanes"]
    refused = server.predict("a", INPUTS, deadline_ms=2 * lanes["latency"]["ms"] + 5)
    assert_error(refused, 429, "overloaded", "--memory-budget-mib")
    assert refused.json()["predicted_ms"] > refused.json()["retry_after_ms"] > 5
    eventually(lambda: "a" in in_memory(server))  # the refusal started it

    assert in_memory(server) == {"a", "c"}
    assert_error(server.predict("b", INPUTS, deadline_ms=0.001), 422, "deadline_too_tight")
    served = check(server, "b", deadline_ms=60_000)
    assert served["predicted_ms"] > served["queue_ms"] > 5


def test_asking_for_all_at_once_serves_all_within_the_budget(server):
    def resident_mib():
        """Once both lanes have them: a load that is under way holds a second copy."""
        for name, mode in product(in_memory(server), ("latency", "throughput")):
            check(server, name, mode=mode)
        return sum(worker.memory_info().rss for worker in server.workers()) >> 20

    for name in "ab":
        check(server, name)
    before_mib = resident_mib()
    at_once([partial(server.answer, name, INPUTS) for name in NAMES * 8])
    assert len(in_memory(server)) == 2
    assert resident_mib() - before_mib < 32


@pytest.mark.slow
def test_a_plan_that_was_damaged_while_out_of_memory_is_compiled_again(server):
    server.upload("planned", NETWORKS["a"], {"backends": {"latency": "opencl"}})
    for name in NAMES:  # its lanes share one copy of the weights, so it fits beside two of these
        check(server, name)
    assert not server.get("/models/planned").json()["in_memory"]
    for plan in server.data_dir.glob("cache/models/*/*/plan"):
        shutil.rmtree(plan)
    assert_error(server.predict("planned", INPUTS, mode="latency"), 503, "worker_failed", "afresh")
    eventually(lambda: server.predict("planned", INPUTS, mode="latency").status_code == 200)
