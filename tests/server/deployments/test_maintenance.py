"""What was measured or built in a bad moment, once that has passed. These need a quiet machine."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.live import eventually, running
from tests.onnx_models import mlp, model, normal, npy
from tests.server.deployments.test_plans import ANY_SIZE, ON_OPENCL
from tests.server.deployments.versions.test_storage_faults import fill, small_disk

pytestmark = pytest.mark.slow


@contextmanager
def busy_machine():
    with ExitStack() as stack:
        for _ in range(3 * len(os.sched_getaffinity(0))):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(spinner.kill)
        yield


def test_costs_and_the_engine_chosen_on_a_busy_machine_do_not_last(tmp_path):
    convolution = model(
        "(float[1, 64, 56, 56] x) => (float[1, 64, 56, 56] y) "
        "{ y = Conv<pads = [1, 1, 1, 1]>(x, w) }",
        w=normal(64, 64, 3, 3),
    )
    wide, rows = mlp(4, 2048, 2048, 2), npy(normal(512, 4))
    rows_config = {"batching": False, "shapes": {"x": [[512, 4]]}}
    rows_config["backends"] = {"latency": "onnxruntime"}
    with running(tmp_path / "data", "--tune-s", "0") as server:
        # Built beforehand, since a builder gets little of a busy machine.
        server.upload("built", convolution, ON_OPENCL)
        server.upload("examined", wide, rows_config)
        with busy_machine():
            server.upload("conv", convolution)
            lanes = server.upload("wide", wide, rows_config)["lanes"]
        deadline_ms = 0.8 * lanes["throughput"]["ms_by_batch"]["1"]
        assert server.predict("wide", rows, deadline_ms=deadline_ms).status_code in (200, 429)
        eventually(lambda: server.metric("duolane_model_reviews_total") >= 1)
        eventually(lambda: server.predict("wide", rows, deadline_ms=deadline_ms).is_success)
        eventually(
            lambda: server.get("/models/conv").json()["lanes"]["latency"]["backend"] == "opencl"
        )


def test_a_shape_that_met_a_full_disk_is_answered_and_compiled_later(tmp_path, monkeypatch):
    def served():
        return server.answer("any", npy(normal(1, 3, 13, 13)), mode="latency")["served"]

    with small_disk(tmp_path / "data", monkeypatch) as disk, running(tmp_path / "data") as server:
        server.upload("any", ANY_SIZE, ON_OPENCL | {"shapes": {"x": [[1, 3, 8, 8]]}})
        fill(disk)
        eventually(lambda: "disk is full" in served()["fallback"])
        (disk / "filler").unlink()
        eventually(lambda: served()["backend"] == "opencl")
