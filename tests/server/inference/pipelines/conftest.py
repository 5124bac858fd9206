import pytest

from tests import pipelines
from tests.live import NO_OPENCL
from tests.onnx_models import model


@pytest.fixture(scope="session")
def namer(server):
    return pipelines.namer(server)


@pytest.fixture(scope="session")
def minus(server):
    text = "(float[N, 3] a, float[N, 3] b) => (float[N, 3] y) { y = Sub(a, b) }"
    return server.upload("pipe-minus", model(text), NO_OPENCL)["name"]
