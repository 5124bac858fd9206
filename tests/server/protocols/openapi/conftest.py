import pytest

from tests.api_document import ApiDocument


@pytest.fixture(scope="module")
def api(server):
    return ApiDocument(server)
