"""Sharded models on a real server, whose ranks MPI starts."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from duolane.models.errors import BadConfig
from duolane.server.config.engine import divide_cores
from duolane.server.execution.workers.group import find_mpiexec
from tests.browser import chromium, region, visit
from tests.live import NO_OPENCL, assert_error, at_once, eventually, running
from tests.models.decoders import decoder_form
from tests.onnx_models import mlp
from tests.sharded import MODEL, TWO, assert_right, have_ended, ranks_of
from tests.whole_blocks import WORDS, tokens, transformer

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    flags = "--cpu-devices", "2", "--run-timeout-s", "4", "--tune-s", "0"
    with running(tmp_path_factory.mktemp("shards") / "data", *flags) as server:
        server.upload("split", MODEL, TWO)
        yield server


def test_cores_are_divided_by_socket_and_shared_only_if_there_are_too_few(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(8)})
    for cpu in range(8):  # numbered as Linux often does: sockets by turns, second threads last
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
        (folder / "core_id").write_text(f"{cpu // 2 % 2}\n")
    assert divide_cores(2, tmp_path) == [(0, 4, 2, 6), (1, 5, 3, 7)]
    assert divide_cores(4, tmp_path) == [(0, 4), (2, 6), (1, 5), (3, 7)]
    assert divide_cores(9, tmp_path)[-1] == (0,)


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    with pytest.raises(BadConfig, match=r"duolane\[shards\]"):
        find_mpiexec()


def test_more_shards_than_devices_is_refused_at_once(server):
    refused = server.send_model("two-shards", MODEL, TWO)
    assert_error(refused, 400, "bad_config", "shards is 2", "1 device", "--cpu-devices")


@slow
def test_both_lanes_answer_as_onnx_runtime_does_for_any_lengths(two):
    for mode in ("latency", "throughput"):
        assert assert_right(two, "split", tokens(30, rows=2), mode=mode)["mode"] == mode
    at_once([lambda n=n: assert_right(two, "split", tokens(n, seed=n)) for n in range(1, 9)])


@slow
def test_bad_inputs_fail_alone_and_leave_the_ranks_in_step(two):
    before, wrong = ranks_of(two), tokens(5) | {"input_ids": np.full((1, 5), WORDS)}
    assert_error(two.predict("split", wrong), 400, "bad_input", f"the index {WORDS}")
    assert_error(two.predict("split", tokens(600)), 400, "bad_input", "1 to 512 tokens")
    assert_right(two, "split", tokens(5))
    assert ranks_of(two) == before


@slow
def test_the_description_and_the_metrics_show_the_ranks(two):
    described = two.get("/models/split").json()
    assert described["lanes"]["latency"]["hardware"] == "cpu:0+cpu:1"
    shards = described["shards"]
    assert [rank["device"] for rank in shards["ranks"]] == ["cpu:0", "cpu:1"]
    assert shards["all_reduces"] == 3 and 0 < shards["all_reduce_share"] < 1
    names = "all_reduce", "sharded_run"
    summing, whole = (two.metric(f"duolane_{n}_seconds_total", model="split") for n in names)
    assert 0 < summing < whole
    held = two.metric("duolane_device_memory_bytes", device="cpu:1")
    assert held >= shards["ranks"][1]["weights_mib"] * 2**20 > 0


@slow
def test_the_dashboard_shows_the_ranks_and_the_group(two):
    with chromium() as browser, visit(browser, two, "/#/models/split") as page:
        for words in ("cpu:0", "cpu:1", "3 all-reduces in a run"):
            expect(region(page, "Shards")).to_contain_text(words)
        page.goto("/#/overview")
        expect(region(page, "Devices")).to_contain_text("Shards on cpu:0, cpu:1")


@slow
def test_a_sharded_model_is_a_step_of_a_pipeline_with_a_deadline(two):
    inputs = {name: f"request.{name}" for name in tokens(1)}
    steps = [{"name": "a", "model": "split", "inputs": inputs}]
    pipeline = {"pipeline": {"steps": steps, "outputs": {"hidden": "a.hidden"}}}
    two.put("/models/around", json=pipeline).raise_for_status()
    assert_right(two, "around", tokens(8), deadline_ms=60_000)


@slow
def test_each_rank_keeps_to_its_cores_and_nothing_of_mpi_listens(two):
    ranks = ranks_of(two)
    assert [tuple(rank.cpu_affinity()) for rank in ranks] == [
        (*sorted(s),) for s in divide_cores(2)
    ]
    mpiexec = ranks[0].parent()
    assert "mpiexec" in mpiexec.name()
    assert not any(each.net_connections("inet") for each in (mpiexec, *mpiexec.children(True)))
    for rank in ranks:
        assert not any(
            Path(each.path).exists() for each in rank.memory_maps() if "/shm/" in each.path
        )


@slow
def test_what_cannot_be_split_is_a_bad_config_and_the_serving_version_stays(two):
    for model, config, why in (
        (MODEL, {"shards": 3}, "has 2 devices"),
        (MODEL, TWO | NO_OPENCL, "Leave `backends`"),
        (transformer(heads=1), TWO, "only 1 head,"),
        (mlp(8, 64, 8), TWO, "nothing to split"),
    ):
        assert_error(two.send_model("split", model, config), 400, "bad_config", why)
    assert two.get("/models/split").json()["versions"] == [1]
    assert_right(two, "split", tokens(5))


@slow
def test_a_model_without_shards_has_a_worker_on_each_device(two):
    lanes = two.upload("whole", mlp(4, 2), NO_OPENCL)["lanes"]
    assert lanes["latency"]["workers"] == lanes["throughput"]["workers"] == 2
    cores = sorted(tuple(worker.cpu_affinity()) for worker in two.workers())
    assert cores == sorted(2 * [(*sorted(share),) for share in divide_cores(2)])
    two.answer("whole", {"x": np.ones((1, 4))})


@slow
@pytest.mark.parametrize(
    ("rank", "number", "cause"),
    [(1, signal.SIGKILL, "killed"), (0, signal.SIGSEGV, "crashed"), (1, None, "hung")],
)
def test_a_rank_that_dies_or_hangs_in_a_run_is_replaced_with_its_group(two, rank, number, cause):
    def is_quiet():
        busy_s = two.metric("duolane_device_busy_seconds_total")
        time.sleep(1)
        return two.metric("duolane_device_busy_seconds_total") == busy_s

    assert_right(two, "split", tokens(5))
    eventually(is_quiet)  # after a death the server tests the model, and those runs are nobody's
    ranks, deaths = ranks_of(two), two.metric("duolane_worker_deaths_total", cause=cause)
    ranks[1].suspend()
    with ThreadPoolExecutor(1) as thread:
        retried = thread.submit(assert_right, two, "split", tokens(7))
        eventually(lambda: two.metric("duolane_running_batches"))
        with suppress(psutil.NoSuchProcess):  # PoCL's own handler takes the first SIGSEGV
            eventually(lambda: not number or ranks[rank].send_signal(number))
        assert ("fallback" in retried.result()) == (cause != "killed")
    assert two.metric("duolane_worker_deaths_total", cause=cause) == deaths + 1
    eventually(lambda: have_ended(ranks))
    assert_right(two, "split", tokens(5))


@slow
def test_a_sharded_language_model_gives_the_same_text(two, tmp_path):
    body = {"prompt": [*range(100, 140)], "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    form, texts = decoder_form(tmp_path, width=144, heads=9, kv_heads=3), []
    two.put("/models/talks", files=form).raise_for_status()
    for shards in (1, 2):
        described = (
            two.patch("/models/talks/config", json={"shards": shards}).raise_for_status().json()
        )
        answer = two.post("/v1/completions", json=body | {"model": "talks"}).raise_for_status()
        texts.append(answer.json()["choices"][0]["text"])
    assert texts[0] == texts[1] and len(ranks_of(two, "generation")) == 2
    assert described["generation"]["hardware"] == "cpu:0+cpu:1" and not described.get("lanes")
    with chromium() as browser, visit(browser, two, "/#/models/talks") as page:
        expect(region(page, "Shards")).to_contain_text("5 all-reduces")
    two.delete("/models/talks").raise_for_status()
    eventually(lambda: not ranks_of(two, "generation"))


@slow
def test_parts_count_against_their_devices_and_no_rank_outlives_a_killed_server(tmp_path):
    large = transformer(words=150_000)  # 14 MiB, where a device has 10
    with running(tmp_path / "data", "--cpu-devices", "2", "--memory-budget-mib", "20") as server:
        server.upload("a", large, TWO)
        assert_right(server, "a", tokens(9), large)
        for device in ("cpu:0", "cpu:1"):
            assert 7 << 20 < server.metric("duolane_device_memory_bytes", device=device) < 10 << 20
        server.upload("b", large, TWO)
        assert server.metric("duolane_model_evictions_total") == 1
        assert_right(server, "a", tokens(9), large)
        ranks = ranks_of(server)
        ranks[1].suspend()
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        eventually(lambda: have_ended(family))
