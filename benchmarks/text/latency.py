"""Mixed texts one at a time in the latency lane, against bare ONNX Runtime and OpenVINO."""

import statistics
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.engine import OPENVINO, openvino_request
from benchmarks.figures import Figures, in_turn
from benchmarks.reference import CORES, assert_close
from benchmarks.text.bare import Bare, pooled, times_ms
from benchmarks.text.corpus import mixed_texts
from benchmarks.text.services import OURS, Duolane, send, served, start_duolane, wait_until_quiet
from duolane.models.spec import Tensor, Tensors
from duolane.server.loadgen.client import TimedResponse

ROWS = "Engine"
TEXTS = {"minilm": 160, "e5-small": 80, "bert-base": 32}

Peer = Callable[[], list[float]]  # runs every text, and returns the milliseconds of each


def measure(model: str, count: int, options: Namespace, figures: Figures) -> None:
    bare, texts = Bare(model), mixed_texts(count)
    expected, inputs = bare.embed(texts), list(map(bare.inputs, texts))
    peers: dict[str, Peer] = {"ONNX Runtime": partial(bare.times_ms, inputs)}
    if OPENVINO.exists():
        peers["OpenVINO"] = _openvino(bare.file, inputs, expected)
    else:
        figures.note(f"{model}: OpenVINO is left out: `make openvino` installs it.")

    # An empty folder, so that no plan is left from the texts of an earlier run.
    with tempfile.TemporaryDirectory() as empty, start_duolane(Path(empty), options) as server:
        ours = Duolane(server, model)
        requests = [ours.request([text], mode="latency") for text in texts]
        ours.upload()
        first = send(ours, requests)
        assert_close(ours.embeddings(first), expected)
        lengths = {each["input_ids"].size for each in inputs}
        figures.note(
            f"{model}: OpenCL served {_opencl_share(first):.1%} of the first {count} requests "
            f"after ready, which had {len(lengths)} lengths, from {min(lengths)} to "
            f"{max(lengths)} tokens. The very first ran on {served(first[0])['backend']}."
        )
        ours.upload(wait="tuned")  # the same version; tuning must not start in a peer's turn
        answers: list[list[TimedResponse]] = []
        peer_ms: dict[str, list[float]] = {name: [] for name in peers}
        for round_ in range(options.rounds):
            for name in in_turn([OURS, *peers], round_):
                wait_until_quiet(ours)
                if name == OURS:
                    answers.append(send(ours, requests))
                    assert_close(ours.embeddings(answers[-1]), expected)
                else:
                    peer_ms[name].append(sum(peers[name]()))

    faster = min(peers, key=lambda name: statistics.median(peer_ms[name]))
    figures.note(f"{model}: the faster peer is {faster}.")
    for round_, answered in enumerate(answers):
        totals_ms = {
            f"{OURS}, run_ms": sum(served(answer)["run_ms"] for answer in answered),
            f"{OURS}, at the client": sum(answer.latency_ms for answer in answered),
            **{name: peer_ms[name][round_] for name in peers},
        }
        for name, ms in totals_ms.items():
            row = {"ms per text": ms / count, "speed / faster peer's": totals_ms[faster] / ms}
            if name not in peers:
                row["on OpenCL, %"] = 100 * _opencl_share(answered)
            figures.add((model, name), row)


def _openvino(file: Path, inputs: Sequence[Tensors], expected: Tensor) -> Peer:
    request = openvino_request(file, dict.fromkeys(inputs[0], (1, -1)), len(CORES))
    run = partial(request.infer, share_inputs=True, share_outputs=True)
    assert_close(np.stack([pooled(run(each)[0][0]) for each in inputs]), expected)
    return partial(times_ms, run, inputs)


def _opencl_share(answers: Sequence[TimedResponse]) -> float:
    return statistics.mean(served(answer)["backend"] == "opencl" for answer in answers)
