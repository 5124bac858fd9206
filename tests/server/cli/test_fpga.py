import re
import subprocess

import onnx
import pytest
from typer.testing import CliRunner

from duolane.backends.overlay.design import Design
from duolane.backends.overlay.source import engine_source
from duolane.models.errors import DuolaneError
from duolane.server.cli.main import app
from tests.backends.overlay.qdq import small_cnn
from tests.quantizing import tiny_resnet


def fpga(*arguments, **environment):
    arguments = ["fpga", *map(str, arguments)]
    result = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    onnx.save(small_cnn().model(), path := tmp_path_factory.mktemp("fpga") / "model.onnx")
    return path


def units(listing):
    return re.findall(r"^\d+ +([a-z]+)", listing, re.MULTILINE)


def figure(text, name):
    return float(re.search(rf"^{name}: ([\d,.]+)", text, re.MULTILINE)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("vendor", "command"), [("intel", "aoc -board="), ("xilinx", "v++ --link")]
)
def test_export_writes_the_source_and_the_vendors_command(tmp_path, vendor, command):
    fpga("export", tmp_path / "new", "--vendor", vendor, "--array", "16x8", "--memory-kib", 64)
    assert (tmp_path / "new" / "overlay.cl").read_text() == engine_source(Design(16, 8, 64))
    script = tmp_path / "new" / "build.sh"
    assert command in script.read_text()
    assert "--overlay-array 16x8 --overlay-memory-kib 64" in script.read_text()
    assert (
        "Give the name of the board"
        in subprocess.run(script, capture_output=True, text=True).stderr
    )


def test_export_replaces_an_edited_file_only_when_forced(tmp_path):
    for _ in range(2):
        fpga("export", tmp_path)
    (script := tmp_path / "build.sh").write_text("mine")
    with pytest.raises(DuolaneError, match=r"build\.sh exists.*--force"):
        fpga("export", tmp_path)
    assert script.read_text() == "mine"
    fpga("export", tmp_path, "--force")
    assert "aoc" in script.read_text()


def test_a_layer_is_listed_by_a_name_that_pins_it_to_the_host(model):
    *_, name = re.findall(r"convolve .* (\S+) *$", fpga("compile", model), re.MULTILINE)
    assert "Conv: pinned by host_nodes" in fpga("compile", model, "--host-node", name)


def test_compile_lists_the_instructions_and_the_hosts_nodes(model):
    listing = fpga("compile", model)
    assert " ".join(units(listing)) == "download convolve pool convolve elementwise pool upload"
    assert re.search(r"^1 +convolve +0 +16x16x3@\w+ +16x16x8@\w+ +3x3 in 3 ", listing, re.MULTILINE)
    assert "Flatten, Gemm: the overlay has no unit for it" in listing


def test_the_overlay_is_as_the_flags_say_or_else_the_servers_variables(model):
    assert units(fpga("compile", model, DUOLANE_OVERLAY_SCHEDULE="rate"))[1] == "stem"
    tiled = fpga("compile", model, "--memory-kib", 1, DUOLANE_OVERLAY_MEMORY_KIB="999")
    assert units(tiled).count("download") > 1


def test_estimate_follows_the_array_the_clock_and_the_bandwidth(model):
    usual = fpga("estimate", model)
    assert "never been synthesised or run on a board" in usual
    assert len(re.findall(r"convolve +1 +[\d,]+ +[\d.]+ +\d+%", usual)) == 2
    halved = fpga("estimate", model, "--clock-mhz", 350, "--bandwidth-gbps", 7.5)
    assert figure(halved, "Rate") == pytest.approx(figure(usual, "Rate") / 2, rel=1e-4)
    for flags in (("--array", "4x2"), ("--bandwidth-gbps", 0.1)):
        assert figure(fpga("estimate", model, *flags), "Latency") > 2 * figure(usual, "Latency")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--array", "96"), "ROWSxCOLUMNS"),
        (("--array", "0x32"), "ROWSxCOLUMNS"),
        (("--memory-kib", "0"), "memory is 0 KiB"),
        (("--clock-mhz", "nan"), "--clock-mhz is nan"),
        (("--bandwidth-gbps", "0"), "--bandwidth-gbps is 0"),
        (("--link-gbits", "0"), "--link-gbits is 0"),
        (("--link-latency-us", "-1"), "--link-latency-us is -1"),
        (("--shape", "1x3x9x9"), "not 1x3x9x9"),
        (("--host-node", "nowhere"), "no such node"),
    ],
)
def test_a_bad_flag_is_named(model, flags, message):
    with pytest.raises(DuolaneError, match=message):
        fpga("estimate", model, *flags)


def test_estimate_gives_a_rings_cost_for_its_links(model):
    flags = ("estimate", model, "--array", "2x4", "--engines", 4)
    fast, slower, useless = (
        fpga(*flags, "--link-gbits", rate, "--link-latency-us", 0) for rate in (400, 10, 0.1)
    )
    assert "Ring, estimated: 4 engines, with links of 400 Gbit/s" in fast
    assert [figure(each, "Split") for each in (fast, slower, useless)] == [1, 1, 0]
    assert figure(slower, "Waiting for the ring") > figure(fast, "Waiting for the ring")
    assert figure(fast, "Speed-up") > figure(slower, "Speed-up") > figure(useless, "Speed-up") == 1
    assert "Ring" not in fpga("estimate", model)


def test_export_writes_a_ring_only_for_intels_tools(tmp_path):
    fpga("export", tmp_path, "--engines", 4)
    assert (tmp_path / "overlay.cl").read_text() == engine_source(Design(), engines=4)
    assert "check --binary overlay.aocx --engines 4" in (tmp_path / "build.sh").read_text()
    with pytest.raises(DuolaneError, match="needs Intel's channels"):
        fpga("export", tmp_path / "other", "--engines", 4, "--vendor", "xilinx")


def test_check_refuses_a_model_that_would_leave_the_ring_idle(model):
    with pytest.raises(DuolaneError, match="smaller --array"):
        fpga("check", model)


def test_check_says_where_to_get_channels():
    with pytest.raises(DuolaneError, match="make fpga-emulator"):
        fpga("check", "--device", "Portable Computing Language")


def test_a_float_model_is_told_how_to_quantize(tmp_path):
    onnx.save(tiny_resnet(), path := tmp_path / "float.onnx")
    with pytest.raises(DuolaneError, match="duolane quantize"):
        fpga("compile", path)
