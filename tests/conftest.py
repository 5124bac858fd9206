import os

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

pytest.register_assert_rewrite("tests.live", "tests.onnx_models", "tests.sharded", "tests.wire")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--frameworks", action="store_true", help="As `make frameworks` does.")
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="Run all of ONNX's node tests, all the reference networks and more random shapes.",
    )
    parser.addoption(
        "--kernels",
        choices=["native", "avx2", "arm", "gpu"],
        default="native",
        help="Give the OpenCL engine's tests the kernels that another device would get.",
    )
    parser.addoption(
        "--opencl-driver",
        default="Portable Computing Language",
        help="Part of the name of the driver that runs the OpenCL engine's tests.",
    )


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.buckets import seaweed

    with seaweed(tmp_path_factory.mktemp("s3")) as server:
        yield server
