"""Quantizing a local file, with no server. It is apart because it imports ONNX Runtime."""

import time
from pathlib import Path

import onnx
import orjson

from duolane.backends.base import load_now
from duolane.backends.ort.adapt import adapt
from duolane.backends.ort.cpu import CpuBackend
from duolane.models.config import ModelConfig, parse_config
from duolane.models.errors import BadModel
from duolane.models.library import LibrarySettings, ModelFiles, reading
from duolane.models.library.files import TOKENIZER
from duolane.models.library.generation import read_generation
from duolane.models.onnx_file import describe_model, parse_model
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.quantize.report import Order, Report, Speed, wants_another_round
from duolane.models.quantize.samples import SampleFinder
from duolane.models.signature import read_signature
from duolane.models.spec import Tensors
from duolane.server.build.jobs.quantize import quantize
from duolane.server.build.jobs.quantize.language import Decoder, quantize_language
from duolane.server.build.messages import Tell
from duolane.server.config.engine import available_cores

# The files are the user's own, so these only catch accidents.
MAX_PIXELS = 200_000_000
MAX_BYTES = 64 << 30


def read_config(file: Path | None, image: str | None) -> ModelConfig:
    config = parse_config(file.read_bytes()) if file else ModelConfig()
    return parse_config(orjson.dumps({"image": image}), config) if image else config


def quantize_file(
    file: Path, config: ModelConfig, tokenizer: Path | None, order: Order, output: Path, tell: Tell
) -> Report:
    model = parse_model(file)
    try:
        onnx.load_external_data_for_model(model, str(file.parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise BadModel(f"The model's external data cannot be read: {error}") from error
    if config == ModelConfig() and order.precision == "int8":
        config, tokenizer = _language_model_at(file, tokenizer) or (config, tokenizer)
    file = adapt(model, file, config, order.folder)
    spec, threads = describe_model(model), available_cores()
    interpreter = Interpreter(config, spec, MAX_PIXELS, Tokenizer(tokenizer) if tokenizer else None)
    finder = SampleFinder(spec, interpreter, order.folder, MAX_BYTES)
    if config.generate and order.precision == "int8":
        decoder = Decoder(model, file, config.generate.context)
        return quantize_language(decoder, finder, order.samples, order.floor, output, threads, tell)
    samples = finder.find(order.samples)
    made = quantize(
        model, config, samples, order.precision, order.floor, order.folder, threads, tell
    )
    made.report.note_skipped(finder.skipped)
    output.write_bytes(made.model.SerializeToString())
    if order.precision == "int8":  # FP16 is for devices that this command does not use
        made.report.speed = {"ONNX Runtime": _speed(file, output, made.sample, threads)}
    return made.report


def _language_model_at(file: Path, tokenizer: Path | None) -> tuple[ModelConfig, Path] | None:
    """The config and the tokenizer in an export's folder, if they make the file generate."""
    files = ModelFiles([path.name for path in file.parent.iterdir()], file.with_name, file.name)
    settings, signature = LibrarySettings(), read_signature(file)
    if signature:
        with reading(files):
            read_generation(files, signature, settings)
    tokenizer = tokenizer or file.with_name(TOKENIZER)
    if not (settings and tokenizer.is_file()):
        return None
    return parse_config(orjson.dumps(settings.config())), tokenizer


def _speed(original: Path, variant: Path, inputs: Tensors, threads: int) -> Speed:
    runners = [load_now(CpuBackend(threads), file) for file in (original, variant)]

    def run_ns(index: int) -> int:
        started_ns = time.monotonic_ns()
        runners[index].run(inputs)
        return time.monotonic_ns() - started_ns

    rounds: list[tuple[int, int]] = []
    while wants_another_round(rounds):
        rounds.append((run_ns(0), run_ns(1)))
    return Speed.of(rounds)
