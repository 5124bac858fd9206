import re
import subprocess

from tests.live import DUOLANE


def devices(*flags):
    return subprocess.run(
        [DUOLANE, "devices", *flags], capture_output=True, text=True, check=True
    ).stdout


def test_it_marks_what_would_be_used():
    assert len(re.findall(r"^\* [cg]pu: ", devices(), re.MULTILINE)) >= 2


def test_it_tells_how_to_get_a_missing_device():
    assert "pocl-binary-distribution" in devices("--opencl-device", "none")
