import pytest

from tests.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def recording(request):
    """Another test's flood may have made the shared server's history rest. A look resumes it."""
    if "server" in request.fixturenames:
        request.getfixturevalue("server").get("/dashboard/api/live").raise_for_status()
