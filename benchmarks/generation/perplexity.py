"""Perplexity with each engine's own arithmetic, on Python's built-in manual.

As in llama-perplexity, the text is cut into chunks, and the second half of each is scored.
"""

import re
import subprocess
import tempfile
from argparse import Namespace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx

from benchmarks.figures import Figures
from benchmarks.generation.services import HUB_NAME, llama_command
from benchmarks.reference import CORES
from duolane.backends.base import Runner, load_now
from duolane.backends.catalog import KERNELS, Catalog
from duolane.backends.steps import BLOCK_TOKENS, NOTHING, GeneratorRequest, Picks, Step
from duolane.models.importers.hub import import_from_hub
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.quantize.decoder import quantize_decoder

CHUNK, CHUNKS = 512, 16
TEXT = re.sub(r"\s+", " ", " ".join(topics.values()))[:100_000]


def measure(options: Namespace) -> Figures:
    figures = Figures(options.json, "Weights")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (text := folder / "text.txt").write_text(TEXT)
        source = import_from_hub(HUB_NAME, folder)
        ids = Tokenizer(source.tokenizer).encode(TEXT, CHUNKS * CHUNK)
        chunks = np.reshape(ids, (CHUNKS, CHUNK))
        models = {"16-bit": source.model, "8-bit": folder / "int8.onnx"}
        onnx.save(quantize_decoder(onnx.load(source.model)), models["8-bit"])
        for precision in options.precisions:
            ours, peer = (
                _ours(models[precision], chunks, folder / precision),
                _peer(precision, text),
            )
            figures.add((precision,), {"Duolane, x100": 100 * ours, "llama.cpp, x100": 100 * peer})
    return figures


def _ours(model: Path, chunks: np.ndarray, folder: Path) -> float:
    folder.mkdir()
    catalog = Catalog(len(CORES), folder.parent)
    [device, *_] = catalog.survey(KERNELS).chosen
    report = catalog.build_generator(GeneratorRequest(model, device, CHUNK, CHUNK, 1 << 30), folder)
    runner, logprobs = load_now(catalog.generator(device), folder), []
    for chunk in chunks:
        _step(runner, chunk, 0, CHUNK // 2, NOTHING)
        for position in range(CHUNK // 2, CHUNK - 1):
            picks = _step(runner, chunk, position, 1, report.vocabulary)
            logprobs.append(picks.logprobs[picks.tokens == chunk[position + 1]][0])
    runner.close()
    return float(np.exp(-np.mean(logprobs)))


def _step(runner: Runner, tokens: np.ndarray, start: int, count: int, wanted: int) -> Picks:
    integers = tokens[start : start + count], [count], [start], [range(CHUNK // BLOCK_TOKENS)]
    step = Step(*(np.array(x, np.int32) for x in (*integers, [wanted])), np.array([[0.0, 1, 0]]))
    return Picks(**runner.run(step._asdict()))


def _peer(precision: str, text: Path) -> float:
    sizes = "--ctx-size", CHUNK, "--chunks", CHUNKS
    command = llama_command("llama-perplexity", precision, "--file", text, "--no-escape", *sizes)
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.findall(r"PPL = ([\d.]+)", ran.stdout + ran.stderr)[-1])
