"""kserve's clients, in a process of their own: their pins and stubs clash with ours."""

import json
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[3]
PYTHON = TESTS.parent / "build/kserve/bin/python"


@pytest.mark.skipif(not PYTHON.exists(), reason="kserve is not installed: run `make kserve`")
def test_kserves_clients_work_unmodified(server, double):
    command = [PYTHON, "-I", TESTS / "kserve_client.py", server.url, server.grpc_address, double]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert ended.returncode == 0, ended.stderr
    seen = json.loads(ended.stdout.splitlines()[-1])
    for protocol in ("v1", "v2", "grpc"):
        assert set(seen[protocol]["health"]) == {True}
        assert all(rows == [[2, 4, 6], [8, 10, 12]] for rows in seen[protocol]["rows"])
    assert seen["v2"]["modes"] == ["latency", "latency"]
    for protocol in ("v1", "v2"):
        assert "There is no model 'nobody'" in seen[protocol]["refusal"]
