import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.live import DUOLANE, NO_OPENCL, Server
from tests.models.decoders import decoder_form
from tests.onnx_models import attention


def bench(
    server: Server, *arguments: str | Path, **env: str | Path
) -> subprocess.CompletedProcess[str]:
    command = [DUOLANE, "bench", "--url", server.url, "--seconds", "0.5", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


def test_a_run_reports_what_the_server_did_with_each_class(server: Server, tmp_path: Path) -> None:
    server.upload("benched", attention(), NO_OPENCL)
    (tmp_path / "trace.txt").write_text("0\n1\n2\n9\n")
    run = bench(
        server,
        *("benched", "--rate", "80", "--mode", "latency", "--shape", "1x3-6"),
        *("--deadline", "patient=60000:3", "--deadline", "hopeless=0.001:1"),
        *("--trace", tmp_path / "trace.txt", "--json", "-", "--plot", tmp_path / "run.png"),
    )
    assert run.returncode == 0, run.stderr
    patient, hopeless = json.loads(run.stdout)["classes"].values()
    assert (patient["on_time"], patient["lanes"]) == (30, {"latency": 30})
    assert (hopeless["on_time"], hopeless["refused"]) == (0, {"422": 10})
    assert "422: 10" in run.stderr
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_without_a_rate_it_searches(server: Server, double: str, tmp_path: Path) -> None:
    files = "--json", tmp_path / "search.json", "--plot", tmp_path / "search.svg"
    run = bench(server, double, "--deadline", "0.001", *files)
    assert "No rate kept 95% of each class on time" in run.stdout, run.stderr
    search = json.loads((tmp_path / "search.json").read_text())
    assert (search["held"], len(search["runs"])) == (None, 4)
    assert "<svg" in (tmp_path / "search.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "404"),
        (["double", "--shape", "1x4"], "takes shape [-1, 3]"),
        (["double", "--rate", "0"], "above 0"),
        (["double", "--json", "no/such/folder.json"], "Cannot write"),
        (["double", "--plot", "plot.doc"], ".png"),
    ],
)
@pytest.mark.usefixtures("double")
def test_a_mistake_is_explained(server: Server, arguments: list[str], cause: str) -> None:
    run = bench(server, *arguments)
    assert run.returncode == 1
    assert cause in run.stderr and "Traceback" not in run.stderr


def test_a_plot_without_matplotlib_names_the_extra(server: Server, tmp_path: Path) -> None:
    (tmp_path / "matplotlib.py").write_text("raise ImportError")
    run = bench(server, "any", "--plot", tmp_path / "plot.png", PYTHONPATH=tmp_path)
    assert run.stderr == "duolane: A plot needs matplotlib: in a clone, pip install '.[plot]'\n"


def test_a_language_model_is_sent_generations_with_a_traces_lengths(server, tmp_path):
    server.put("/models/benched-chat", files=decoder_form(tmp_path)).raise_for_status()
    (trace := tmp_path / "trace.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n0,40,10\n1,9000,10\n"
    )
    flags = "benched-chat", "--rate", "8", "--trace", trace, "--length-scale", "0.5", "--json", "-"
    kept, hopeless = (
        json.loads(bench(server, *flags, "--first-token-ms", "60000", "--per-token-ms", ms).stdout)
        for ms in ("60000", "0.001")
    )
    assert kept["total"]["on_time"] == 4 and kept["total"]["first_token_ms"]["p50"] > 0
    assert hopeless["total"]["refused"] == {"422": 4}
