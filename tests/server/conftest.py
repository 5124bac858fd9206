import pytest
import tritonclient.grpc
import tritonclient.http

from tests.live import NO_OPENCL, free_port, running
from tests.onnx_models import model, scale, small_resnet
from tests.protocols import EVERY_TYPE, triton_client


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by all tests, so each uses model names of its own."""
    limits = ("--max-body-mib", "8", "--max-upload-mib", "64", "--max-megapixels", "20")
    flags = (*limits, "--tune-s", "0", "--run-timeout-s", "900", "--grpc-port", str(free_port()))
    with running(tmp_path_factory.mktemp("server") / "data", *flags) as server:
        yield server


@pytest.fixture(scope="session")
def double(server):
    """The name of a model that doubles rows of three."""
    return server.upload("double", scale(2), NO_OPENCL)["name"]


@pytest.fixture(scope="session")
def classifier(server):
    """The description of a small ResNet with labels, on OpenCL in the latency lane."""
    config = {
        "image": "imagenet",
        "labels": ["a", "b", "<c>", "d"],
        "backends": {"latency": "opencl"},
    }
    return server.upload("classifier", small_resnet(), config)


@pytest.fixture(params=[tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def triton(request):
    return request.param


@pytest.fixture
def client(triton, server):
    with triton_client(triton, server) as client:
        yield client


@pytest.fixture(scope="session")
def echo(server):
    """The name of a model that returns `in_<type>` as `out_<type>`, for every type."""
    inputs, outputs = (
        ", ".join(f"{kind}[N, 2] {side}_{kind}" for kind in EVERY_TYPE) for side in ("in", "out")
    )
    body = " ".join(f"out_{kind} = Identity(in_{kind})" for kind in EVERY_TYPE)
    echoing = model(f"({inputs}) => ({outputs}) {{ {body} }}")
    return server.upload("echo-every-type", echoing, NO_OPENCL)["name"]
