"""Which engine the latency lane uses, and why."""

import numpy as np
import pytest

from tests.live import assert_error, eventually, running
from tests.onnx_models import assert_matches, mlp, model, normal, npy

ON_OPENCL = {"backends": {"latency": "opencl"}}
TEXT = model("(string[N] x) => (string[N] y) { y = Identity(x) }")
# It pools over the whole picture, so each size needs a plan of its own.
ANY_SIZE = model(
    """(float[N, 3, H, W] x) => (float[N, 8, 1, 1] y) {
        features = Conv<pads = [1, 1, 1, 1]>(x, w)
        y = GlobalMaxPool(features)
    }""",
    w=normal(8, 3, 3, 3),
)


def test_a_model_that_opencl_cannot_run_is_served_with_the_reason(server):
    lane = server.upload("text", TEXT)["lanes"]["latency"]
    assert (lane["backend"], lane["nodes_on_device"], lane["nodes_on_host"]) == (
        "onnxruntime",
        0,
        1,
    )
    served = server.answer("text", {"x": ["a"]}, mode="latency")["served"]
    assert (served["mode"], served["backend"]) == ("latency", "onnxruntime")
    assert lane["reason"] and served["fallback"] == lane["reason"]
    assert_error(server.send_model("text", TEXT, ON_OPENCL), 400, "bad_model", lane["reason"])


def test_a_plan_that_is_clearly_slower_is_not_used_unless_asked_for(server):
    # Alone, so small a plan ties with ONNX Runtime. Crossing to the host and back costs far more.
    trivial, split = mlp(*[4] * 9), {"host_nodes": [f"h{i}" for i in range(1, 8)]}
    lane = server.upload("trivial", trivial, split)["lanes"]["latency"]
    assert lane["backend"] == "onnxruntime" and "slower" in lane["reason"]
    lane = server.upload("trivial", trivial, split | ON_OPENCL)["lanes"]["latency"]
    assert lane["backend"] == "opencl"


def test_a_plan_that_disagrees_with_onnx_runtime_is_never_served(server):
    # The engines round the softmax differently, and the sine makes its last bits decide.
    chaotic = model(
        """(float[1, 64] x) => (float[1, 64] y) {
            shares = Softmax(x)
            angles = Mul(shares, gain)
            y = Sin(angles)
        }""",
        gain=np.float32(1e9),
    )
    refusal = server.send_model("chaotic", chaotic, ON_OPENCL)
    assert_error(refusal, 400, "bad_model", "disagrees", "'y'")


def noisy(gain):
    return model(
        """(float[N, 64] x) => (float[N, 64] y) {
            noise = RandomNormalLike(x)
            scaled = Mul(noise, gain)
            mixed = Add(x, scaled)
            y = MatMul(mixed, w)
        }""",
        gain=np.float32(gain),
        w=normal(64, 64),
    )


def test_a_model_that_draws_random_numbers_is_served_and_says_why_it_has_no_plan(server):
    described = server.upload("noisy", noisy(1))
    for lane in described["lanes"].values():
        assert lane["backend"] == "onnxruntime"
        assert "draws random numbers (RandomNormalLike)" in lane["reason"]
    assert not described["batching"]["enabled"]
    assert "draws random numbers" in described["batching"]["reason"]
    served = server.answer("noisy", npy(normal(2, 64)), mode="latency")["served"]
    assert served["fallback"] == described["lanes"]["latency"]["reason"]
    assert_error(server.send_model("noisy", noisy(1), ON_OPENCL), 400, "bad_model", "random")


def test_random_numbers_that_never_reach_the_answer_do_not_rule_out_a_plan(server):
    assert server.upload("quiet", noisy(0), ON_OPENCL)["lanes"]["latency"]["backend"] == "opencl"


def test_a_model_that_fails_on_every_made_up_input_gets_a_plain_reason(server):
    picky = model(
        "(float[N, M] x) => (float[N, 7] y) { y = Reshape(x, to) }", to=np.array([0, 7], np.int64)
    )
    assert server.upload("unguessable", picky)["lanes"]["latency"]["reason"] == (
        "No input could be made up to check a plan with, so upload `samples`. "
        "The model failed on every guess, such as x [1, 16], which its Reshape node refused."
    )


def test_a_new_shape_never_waits_for_the_compiler_and_plans_are_bounded(tmp_path):
    def served(side):
        inputs = {"x": normal(1, 3, side, side)}
        answer = server.answer("any", npy(inputs["x"]), mode="latency")
        assert_matches(answer["outputs"], ANY_SIZE, inputs)
        return answer["served"]

    with running(tmp_path / "data", "--max-plans", "2", "--tune-s", "0") as server:
        server.upload("any", ANY_SIZE, ON_OPENCL | {"shapes": {"x": [[1, 3, 8, 8]]}})
        assert served(8)["backend"] == "opencl"
        first = served(13)
        assert first["backend"] == "onnxruntime" and "not compiled yet" in first["fallback"]
        assert served(17)["backend"] == "onnxruntime"
        eventually(lambda: served(13)["backend"] == "opencl")
        assert served(17)["backend"] == "onnxruntime"
        shapes = server.get("/models/any").json()["lanes"]["latency"]["compiled_shapes"]
        np.testing.assert_array_equal([shape["x"][-1] for shape in shapes], [8, 13])


def test_a_failed_kernel_build_is_explained_and_the_model_still_serves(tmp_path):
    network, inputs = mlp(8, 8), {"x": normal(1, 8)}
    flags = ("--opencl-device", "Portable Computing Language")
    with running(tmp_path / "data", *flags, env={"POCL_EXTRA_BUILD_FLAGS": "-Dvoid=1"}) as server:
        lane = server.upload("net", network)["lanes"]["latency"]
        assert lane["backend"] == "onnxruntime" and "build" in lane["reason"]
        assert_matches(server.answer("net", inputs, mode="latency")["outputs"], network, inputs)


@pytest.mark.slow
def test_a_plan_is_tuned_on_request_and_one_over_the_budget_is_tiled_or_explained(tmp_path):
    def convolution(side, head):
        return model(
            f"(float[1, 64, {side}, {side}] x) => (float[1, 64, ?, ?] y) "
            f"{{ c = Conv(x, w) y = {head}(c) }}",
            w=normal(64, 64, 3, 3),
        )

    with running(tmp_path / "data", "--tune-s", "1", "--activation-mib", "8") as server:
        network, inputs = convolution(80, "Relu"), {"x": normal(1, 64, 80, 80)}
        assert server.upload("net", network, ON_OPENCL, wait="tuned")["lanes"]["latency"]["tuned"]
        answer = server.answer("net", npy(inputs["x"]), mode="latency")
        assert answer["served"]["backend"] == "opencl"
        assert_matches(answer["outputs"], network, inputs)

        network, inputs = convolution(200, "Relu"), {"x": normal(1, 64, 200, 200)}
        assert server.upload("tiled", network, ON_OPENCL)["lanes"]["latency"]["activation_mib"] <= 8
        answer = server.answer("tiled", npy(inputs["x"]), mode="latency")
        assert answer["served"]["backend"] == "opencl"
        assert_matches(answer["outputs"], network, inputs)

        # Its mean needs the whole image, so it cannot run in tiles.
        lane = server.upload("big", convolution(200, "GlobalAveragePool"))["lanes"]["latency"]
        assert lane["backend"] == "onnxruntime" and "MiB" in lane["reason"]
        assert server.answer("big", npy(normal(1, 64, 200, 200)), mode="latency")["outputs"]
