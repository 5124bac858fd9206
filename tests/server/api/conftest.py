import pytest
import tritonclient.grpc
import tritonclient.http

from tests.live import NO_OPENCL
from tests.onnx_models import model
from tests.protocols import EVERY_TYPE, triton_client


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
