"""Quantizes a model on samples, and reports how close the result is to the original."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import onnx

from duolane.backends.catalog import Catalog
from duolane.models.config import ModelConfig
from duolane.models.errors import BadInput, BadModel
from duolane.models.onnx_file import LARGEST_FILE, describe_model, read_whole_model
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.tasks.classes import labelled_output
from duolane.models.processing.tasks.embeddings import Embedder
from duolane.models.processing.tensor_files import save_tensors
from duolane.models.processing.text import token_input
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.quantize.network import Network
from duolane.models.quantize.prepare import prepared
from duolane.models.quantize.report import Floor, LayerError, Precision, Report
from duolane.models.quantize.samples import NamedSample, SampleFinder
from duolane.models.spec import PRECISION_KEY, ModelSpec, Tensors
from duolane.server.build.jobs.quantize.evaluator import Evaluator
from duolane.server.build.jobs.quantize.language import Decoder, quantize_language
from duolane.server.build.jobs.quantize.search import find_fp16, find_int8
from duolane.server.build.messages import (
    PROGRESS_FILE,
    SAMPLE_FILE,
    VARIANT_FILE,
    Progress,
    Quantize,
    Quantized,
    Tell,
)

WORST_LAYERS = 5

# Ranking the layers takes one graph with both the float and the integer weights.
LARGEST_MODEL = LARGEST_FILE * 3 // 4


@dataclass(frozen=True, slots=True)
class QuantizedModel:
    model: onnx.ModelProto
    report: Report  # without speeds
    sample: Tensors  # to time it with


def make_variant(job: Quantize, folder: Path, catalog: Catalog) -> Quantized:
    def on_progress(progress: Progress) -> None:
        (staged := folder / f"{PROGRESS_FILE}.new").write_bytes(msgspec.json.encode(progress))
        staged.replace(folder / PROGRESS_FILE)

    model = read_whole_model(Path(job.model))
    config, spec = ModelConfig.model_validate_json(job.config), describe_model(model)
    tokenizer = Tokenizer(Path(job.tokenizer)) if job.tokenizer else None
    interpreter = Interpreter(config, spec, job.max_pixels, tokenizer)
    floor = Floor.model_validate_json(job.floor)
    threads = max(1, catalog.threads - 1)  # leaves a core for reading and answering requests
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        finder = SampleFinder(spec, interpreter, Path(scratch), job.max_bytes)
        files = [(name, Path(path)) for name, path in job.samples]
        if config.generate and job.precision == "int8":
            decoder = Decoder(model, Path(job.model), config.generate.context)
            output = folder / VARIANT_FILE
            report = quantize_language(decoder, finder, files, floor, output, threads, on_progress)
            return Quantized(report.model_dump_json())
        samples = finder.find(files)
        made = quantize(
            model, config, samples, job.precision, floor, Path(scratch), threads, on_progress
        )
    made.report.note_skipped(finder.skipped)
    save_tensors(folder / SAMPLE_FILE, made.sample)
    (folder / VARIANT_FILE).write_bytes(made.model.SerializeToString())
    return Quantized(made.report.model_dump_json())


def int8_model(model: onnx.ModelProto, samples: Sequence[Tensors]) -> onnx.ModelProto:
    """The model with every layer in INT8, however much accuracy that costs."""
    named = [NamedSample(f"Sample {i}", partial(dict, inputs)) for i, inputs in enumerate(samples)]
    any_error = Floor(max_error=1e30)
    with tempfile.TemporaryDirectory() as scratch:
        made = quantize(model, ModelConfig(), named, "int8", any_error, Path(scratch), threads=1)
    return made.model


def quantize(
    model: onnx.ModelProto,
    config: ModelConfig,
    samples: Iterable[NamedSample],
    precision: Precision,
    floor: Floor,
    scratch: Path,
    threads: int,
    on_progress: Tell = lambda progress: None,
) -> QuantizedModel:
    on_progress(Progress("reading the model", 0))
    spec, size_bytes = describe_model(model), _size_bytes(model)
    network = _network(model, spec, scratch)
    embedder = Embedder.of(config, spec)
    if floor.min_cosine is not None and not embedder:
        raise BadInput(
            "min_cosine is for embedders, and this model's config asks for no embedding. Set "
            "text.pooling or image_embedding in the config, or max_error instead."
        )
    evaluator = Evaluator(samples, embedder, scratch, threads, on_progress)

    gives_classes = not (config.detect or embedder)
    scores = labelled_output(config, spec).name if gives_classes else None
    evaluator.set_original(network.model, scores, until=0.2)
    if floor.min_agreement is not None and not evaluator.scores:
        raise BadInput(
            "min_agreement is for classifiers, and this model gives no list of scores. "
            f"Set {'min_cosine' if embedder else 'max_error'} instead."
        )
    floor = floor.or_default(
        _looks_like_a_classifier(config, spec, evaluator), embedder is not None
    )

    found = (find_int8 if precision == "int8" else find_fp16)(network, evaluator, floor)
    found.model.metadata_props.add(key=PRECISION_KEY, value=precision)
    report = Report(
        **floor.model_dump(),
        **found.fidelity.model_dump(),
        precision=precision,
        samples=len(evaluator.samples),
        held_out=len(evaluator.held_out),
        method=found.method,
        error_by_method=dict(found.error_by_method),
        layers=len(network.layers),
        float_layers=list(found.float_layers),
        worst_layers=[
            LayerError(
                name=name,
                op=network.layers[name].node.op_type,
                error=error,
                in_float=name in found.float_layers,
            )
            for name, error in list(found.error_by_layer.items())[:WORST_LAYERS]
        ],
        size_bytes=found.model.ByteSize(),
        original_size_bytes=size_bytes,
    )
    return QuantizedModel(found.model, report, evaluator.samples[0].read())


def _size_bytes(model: onnx.ModelProto) -> int:
    # Asked for the size of a message over its limit, protobuf only raises.
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGEST_MODEL:
        raise BadModel(f"Only models up to {LARGEST_MODEL / 2**30:.2g} GiB can be quantized.")
    return model.ByteSize()


def _network(model: onnx.ModelProto, spec: ModelSpec, scratch: Path) -> Network:
    if spec.precision != "fp32":
        raise BadModel(f"The model has nothing to quantize: it is in {spec.precision} already.")
    takes_tokens = token_input(spec.inputs) is not None
    network = Network(prepared(model, scratch, keep_matmuls=takes_tokens), takes_tokens)
    if not network.layers:
        raise BadModel(
            "The model has nothing to quantize: no Conv, Gemm or MatMul with constant FP32 weights."
        )
    return network


def _looks_like_a_classifier(config: ModelConfig, spec: ModelSpec, evaluator: Evaluator) -> bool:
    """Whether the answer is the top class.

    A list of numbers may as well be a regression's, where the largest means nothing, or scores of
    classes that do not exclude each other, where every one counts.
    """
    if evaluator.scores is None or config.multi_label is True:
        return False
    if evaluator.scores in spec.probability_outputs:
        return evaluator.scores_add_up_to_one()
    if config.softmax is False:
        return False
    sees_pictures = len(spec.outputs) == 1 and len(spec.inputs[0].shape or ()) == 4
    return bool(config.labels) or (sees_pictures and evaluator.count_top_classes() > 1)
