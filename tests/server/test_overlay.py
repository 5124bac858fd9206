"""Serving through the overlay. `make test-fpga` runs the same on Intel's emulator."""

import subprocess

import numpy as np
import pytest

from duolane.models.zoo.resnet import resnet, untrained_weights
from tests.backends.overlay.qdq import small_cnn
from tests.live import DUOLANE, assert_error, running
from tests.quantizing import PICTURES, pictures, tiny_resnet

OVERLAY = {"backends": {"latency": "overlay"}}
SIZE = ("--overlay-array", "8x4", "--overlay-memory-kib", "4")


@pytest.fixture(scope="module")
def on_device(pytestconfig):
    return "--overlay-device", pytestconfig.getoption("--opencl-driver")


@pytest.fixture(scope="module")
def overlay(tmp_path_factory, on_device):
    flags = (*on_device, *SIZE, "--overlay-schedule", "rate", "--tune-s", "0")
    with running(tmp_path_factory.mktemp("overlay") / "data", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def binary(tmp_path_factory, on_device):
    folder = tmp_path_factory.mktemp("export")
    size = [flag.replace("overlay-", "") for flag in SIZE]
    command = [DUOLANE, "fpga", "export", folder, *size, "--build-on", on_device[1]]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "overlay.bin"


def programs(server):
    return sorted(path.name for path in (server.data_dir / "cache").glob("programs/*"))


def quantize(server, name, folder):
    folder.mkdir()
    for file, content in pictures(8).items():
        (folder / file).write_bytes(content)
    command = [DUOLANE, "quantize", name, folder, "--max-error", "10", "--url", server.url]
    subprocess.run(command, check=True, capture_output=True)


def assert_lanes_agree(server, name, net):
    fast, bulk = (server.answer(name, net.feeds, mode=mode) for mode in ("latency", "throughput"))
    assert (fast["served"]["backend"], bulk["served"]["backend"]) == ("overlay", "onnxruntime")
    assert np.abs(bulk["outputs"]["scores"]).max() > 0.5
    np.testing.assert_allclose(fast["outputs"]["scores"], bulk["outputs"]["scores"], atol=0.03)


def test_models_are_served_on_a_device_of_its_own_by_one_opencl_program(overlay):
    net = small_cnn()
    lanes = overlay.upload("first", net.model(), OVERLAY)["lanes"]
    assert (lanes["latency"]["backend"], lanes["latency"]["reason"]) == ("overlay", None)
    assert lanes["latency"]["hardware"] != lanes["throughput"]["hardware"]
    assert "Gemm" in " ".join(lanes["latency"]["host_reasons"])
    assert_lanes_agree(overlay, "first", net)
    used = [each["backend"] for each in overlay.get("/devices").json()["devices"] if each["used"]]
    assert used.count("overlay") == 1

    (engine,) = programs(overlay)
    net = small_cnn(images=3, width=11)  # its images overlap, by the rate schedule
    overlay.upload("second", net.model(), OVERLAY)
    assert_lanes_agree(overlay, "second", net)
    assert programs(overlay) == [engine]


def test_a_float_model_is_told_how_to_quantize(overlay):
    response = overlay.send_model("float", tiny_resnet(), OVERLAY)
    assert_error(response, 400, "bad_model", "only INT8", "duolane quantize", "?precision=int8")
    assert overlay.get("/models/float").status_code == 404


def test_the_throughput_lane_cannot_be_given_to_it(overlay):
    config = {"backends": {"throughput": "overlay"}}
    response = overlay.send_model("bulk", small_cnn().model(), config)
    assert_error(response, 400, "bad_config", "backends.throughput")


@pytest.mark.slow
def test_following_that_advice_serves_a_picture(overlay, tmp_path):
    overlay.upload("advised", tiny_resnet(), PICTURES | {"backends": {"latency": "onnxruntime"}})
    quantize(overlay, "advised", tmp_path / "samples")
    file = overlay.get("/models/advised/file", params={"precision": "int8"})
    overlay.upload("advised", file.content, PICTURES | OVERLAY)
    fast, bulk = (
        overlay.answer("advised", pictures(1)["000.png"], mode=mode)
        for mode in ("latency", "throughput")
    )
    assert fast["served"]["backend"] == "overlay"
    assert fast["results"][0]["classes"][0]["label"] == bulk["results"][0]["classes"][0]["label"]


@pytest.mark.slow
def test_with_a_binary_nothing_is_compiled_even_by_a_new_worker(tmp_path, on_device, binary):
    net = small_cnn()
    with running(tmp_path / "data", *on_device, *SIZE, "--overlay-binary", binary) as server:
        server.upload("model", net.model(), OVERLAY)
        assert_lanes_agree(server, "model", net)
        server.workers()[-1].kill()
        assert_lanes_agree(server, "model", net)
        assert programs(server) == []


@pytest.mark.slow
def test_on_an_accelerator_auto_sends_a_versions_int8_variant_there(tmp_path, on_device, binary):
    if on_device[1] != "FPGA":
        pytest.skip("needs an accelerator: `make test-fpga` installs the emulator and runs this")
    flags = (*SIZE, "--overlay-binary", binary, "--opencl-device", "none")
    with running(tmp_path / "data", *flags) as server:
        server.upload("model", resnet(untrained_weights((4,), classes=4), side=8), PICTURES)
        quantize(server, "model", tmp_path / "samples")
        for precision, backend in (("fp32", "onnxruntime"), ("int8", "overlay")):
            picture = pictures(1)["000.png"]
            served = server.answer("model", picture, mode="latency", precision=precision)["served"]
            assert (served["precision"], served["backend"]) == (precision, backend)


@pytest.mark.slow
def test_a_binary_of_another_size_stops_the_start(tmp_path, on_device, binary):
    flags = ("--port", "0", "--grpc-port", "0", "--data-dir", tmp_path, "--overlay-binary", binary)
    command = [DUOLANE, "serve", *flags, *on_device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    assert "has 8x4 cells and 4 KiB on chip, but the server expects 96x32" in done.stderr
    assert "Traceback" not in done.stderr
