"""What a text model costs: time to be ready, and memory once it has been reconfigured and used."""

import tempfile
from argparse import Namespace
from collections import Counter
from pathlib import Path

import httpx
import psutil

from benchmarks.figures import Figures
from benchmarks.reference import assert_close
from benchmarks.servers import Server
from benchmarks.text.bare import Bare
from benchmarks.text.corpus import mixed_texts, of_every_length
from benchmarks.text.services import BULK_CONNECTIONS, Duolane, bulk_requests, send, start_duolane
from benchmarks.workloads import TEXT_MODELS

ROWS = "Figure"
TEXTS = dict.fromkeys(TEXT_MODELS, 128)  # of bulk

_LANES = ("latency", "throughput")
_LENGTHS = 60
# Each makes a new version, and neither changes an answer.
_CHANGES = ({"text": {"max_tokens": 384}}, {"text": {"truncate": False}})


def measure(model: str, count: int, options: Namespace, figures: Figures) -> None:
    bare, singles, texts = Bare(model), of_every_length(min(_LENGTHS, count)), mixed_texts(count)
    expected_singles, expected_texts = bare.embed(singles), bare.embed(texts)
    file_mib = bare.file.stat().st_size / 2**20

    def add(name: str, value: float) -> None:
        figures.add((model, name), {"value": value})

    for _ in range(options.cold_rounds):
        with (
            tempfile.TemporaryDirectory() as empty,
            start_duolane(Path(empty), options, cold=True) as server,
        ):
            ours = Duolane(server, model)
            server.wait_until_idle()
            before = _pss_mib(server)
            add("Ready after the first upload, s", ours.upload())
            for change in _CHANGES:
                url = f"{ours.url}/config"
                httpx.patch(url, json=change, timeout=None, trust_env=False).raise_for_status()
            for mode in _LANES:
                answers = send(ours, [ours.request([text], mode=mode) for text in singles])
                assert_close(ours.embeddings(answers), expected_singles)
            answers = send(ours, bulk_requests(ours, texts), BULK_CONNECTIONS)
            assert_close(ours.embeddings(answers), expected_texts)
            server.wait_until_idle()
            after = _pss_mib(server)
        empty_mib, used_mib = sum(before.values()), sum(after.values())
        add("The model's file, MiB", file_mib)
        add("PSS of the empty server, MiB", empty_mib)
        add("PSS after use, MiB", used_mib)
        add("Growth / file", (used_mib - empty_mib) / file_mib)
        for name in before | after:
            add(f"Growth / file, {name}", (after.get(name, 0) - before.get(name, 0)) / file_mib)


def _pss_mib(server: Server) -> dict[str, float]:
    sizes, seen = {"the server": server.process.memory_full_info().pss / 2**20}, Counter[str]()
    for child in server.process.children(recursive=True):
        seen[name := _name(child)] += 1
        label = name if seen[name] == 1 else f"{name} ({seen[name]})"
        sizes[label] = child.memory_full_info().pss / 2**20
    return sizes


def _name(child: psutil.Process) -> str:
    """A worker has its lane on its command line. Others go by the module that they run."""
    command = child.cmdline()
    if lane := next((lane for lane in _LANES if lane in command), None):
        return f"the {lane} lane's worker"
    return command[command.index("-m") + 1] if "-m" in command else child.name()
