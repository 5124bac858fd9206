"""A GPU's plans for each lane, on a real server whose CPU poses as one."""

import json
import os

import pytest

from tests.encoders import tokens
from tests.live import assert_error, running
from tests.onnx_models import assert_matches, model, normal, npy, scale

pytestmark = pytest.mark.slow
OPENCL = {"backends": {"latency": "opencl", "throughput": "opencl"}}

# In the builder, the driver finds no memory while there is a file `full`. `full-once` is used up.
FULL_IN_A_BUILD = """
import sys
from pathlib import Path

here = Path(__file__).parent
if "duolane.server.build.jobs.main" in sys.orig_argv and any(here.glob("full*")):
    import pyopencl as cl

    def fail(*given, **named):
        (here / "full-once").unlink(missing_ok=True)
        code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
        raise cl.RuntimeError(cl._cl._ErrorRecord(routine="injected", code=code, msg=""))

    cl.enqueue_fill_buffer = fail
"""


def built_for_batches(data_dir):
    """For each plan in the cache, whether it has run-time sizes."""
    plans = data_dir.rglob("plan/plan.json")
    return sorted(json.loads(path.read_bytes())["packed"] is not None for path in plans)


def test_the_throughput_lane_gets_a_plan_for_whole_batches_or_says_why_not(tmp_path):
    pictures = model(
        """(float[N, 4, 6, 6] x) => (float[N, 4, 4, 4] y) {
            deep = Conv<group = 4>(x, w)
            y = Relu(deep)
        }""",
        w=normal(4, 1, 3, 3),
    )
    with running(tmp_path, "--opencl-device", "as-gpu", "--tune-s", "0") as server:
        server.upload("m", pictures, OPENCL)
        assert built_for_batches(tmp_path) == [False, True]
        for mode, rows in (("latency", 1), ("throughput", 1), ("throughput", 37)):
            inputs = {"x": normal(rows, 4, 6, 6, seed=rows)}
            answer = server.answer("m", npy(inputs["x"]), mode=mode)
            assert (answer["served"]["backend"], answer["served"]["mode"]) == ("opencl", mode)
            assert_matches(answer["outputs"], pictures, inputs)

        partly = model(
            """(float[N, 2, 2] x) => (float[N] y) {
                product = MatMul(x, w)
                y = Det(product)
            }""",
            w=normal(2, 2),
        )
        server.upload("partly", partly, OPENCL)
        answer = server.answer("partly", inputs := {"x": normal(3, 2, 2)}, mode="throughput")
        assert answer["served"]["backend"] == "opencl"
        assert_matches(answer["outputs"], partly, inputs)
    log = tmp_path.with_name(f"{tmp_path.name}.log").read_text()
    assert "has no plan for whole batches: The OpenCL engine cannot run Det" in log


def test_both_lanes_pack_text_and_refuse_a_bad_index(tmp_path):
    bag = model(
        """(int64[N, L] input_ids) => (float[N, 8] y) {
            words = Gather(table, input_ids)
            y = ReduceMean<axes = [1], keepdims = 0>(words)
        }""",
        table=normal(1000, 8),
    )
    with running(tmp_path, "--opencl-device", "as-gpu", "--tune-s", "0") as server:
        server.upload("m", bag, OPENCL)
        assert built_for_batches(tmp_path) == [True, True]
        for mode in ("latency", "throughput"):
            inputs = {"input_ids": tokens(21)["input_ids"]}
            answer = server.answer("m", inputs, mode=mode)
            assert (answer["served"]["backend"], answer["served"]["mode"]) == ("opencl", mode)
            assert_matches(answer["outputs"], bag, inputs)
            bad = {"input_ids": inputs["input_ids"] + 1000}
            assert_error(server.predict("m", bad, mode=mode), 400, "bad_input")


def test_a_build_that_finds_the_gpu_full_evicts_and_is_never_a_400(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FULL_IN_A_BUILD)
    paths = filter(None, (str(tmp_path), os.environ.get("PYTHONPATH")))
    flags, config = (
        ("--opencl-device", "as-gpu", "--tune-s", "0"),
        {"backends": {"latency": "opencl"}},
    )
    with running(tmp_path / "data", *flags, env={"PYTHONPATH": os.pathsep.join(paths)}) as server:
        server.upload("old", scale(2), config)
        (tmp_path / "full-once").touch()
        assert server.upload("new", scale(3), config)["lanes"]["latency"]["backend"] == "opencl"
        assert not server.get("/models/old").json()["in_memory"]

        (tmp_path / "full").touch()
        refused = server.send_model("third", scale(4), config)
        assert_error(refused, 429, "overloaded", "out of memory", "did not make room")
        assert server.answer("old", {"x": [[1, 2, 3]]})["outputs"]["y"] == [[2, 4, 6]]
