"""Gives a language model 8-bit weights, and reports how its predictions change."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from duolane.backends.graph.decoder.survey import head_width_of
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.generator import DecoderSession
from duolane.backends.ort.session import open_session
from duolane.models.errors import BadInput, BadModel
from duolane.models.onnx_file import LARGEST_FILE, describe_model
from duolane.models.quantize.decoder import quantize_decoder
from duolane.models.quantize.next_token import BUILT_IN_TEXT, NextTokenTally, judged_texts
from duolane.models.quantize.report import DEFAULT_MIN_AGREEMENT, Floor, Report
from duolane.models.quantize.samples import SampleFinder
from duolane.models.spec import PRECISION_KEY, Tensor
from duolane.server.build.messages import Progress, Tell

_RUN_TOKENS = 128


class Decoder(NamedTuple):
    model: onnx.ModelProto  # with its external data. Quantizing changes it
    file: Path
    context: int


def quantize_language(
    decoder: Decoder,
    finder: SampleFinder,
    files: Sequence[tuple[str, Path]],
    floor: Floor,
    output: Path,
    threads: int,
    on_progress: Tell,
) -> Report:
    """Writes the variant to `output`. The texts in `files` only judge it."""
    model, file, context = decoder
    if floor.min_cosine is not None:
        raise BadInput("min_cosine is for embedders. For a language model, set min_agreement.")
    if floor == Floor():
        floor = Floor(min_agreement=DEFAULT_MIN_AGREEMENT)
    if describe_model(model).precision == "int8":
        raise BadModel("The model has nothing to quantize: its weights are integers already.")
    on_progress(Progress("reading the texts", 0))
    texts = judged_texts(finder.find(files or [(BUILT_IN_TEXT.name, BUILT_IN_TEXT)]), context)

    on_progress(Progress("rounding the weights", 0.05))
    original_bytes, width = _weight_bytes(model), head_width_of(model.graph)
    model = quantize_decoder(model)
    model.metadata_props.add(key=PRECISION_KEY, value="int8")
    if _weight_bytes(model) > 0.99 * LARGEST_FILE:
        raise BadModel("A variant must be under 2 GiB, and this model's would not be.")
    output.write_bytes(model.SerializeToString())

    # Fused, ONNX Runtime would round the activations too, which our engine does not.
    sessions = (open_session(file, threads), open_session(output, threads, fuse=False))
    original, variant = (DecoderSession(SessionRunner(session), width) for session in sessions)
    tally = NextTokenTally()
    for done, ids in enumerate(texts):
        on_progress(
            Progress("comparing with the original", round(0.3 + 0.7 * done / len(texts), 3))
        )
        _compare(original, variant, ids, tally)
    report = Report(
        **floor.model_dump(),
        **tally.fidelity().model_dump(),
        precision="int8",
        samples=len(texts),
        held_out=len(texts),
        tokens=tally.tokens,
        built_in_text=not files,
        layers=_quantized_products(model.graph),
        float_layers=[],
        size_bytes=output.stat().st_size,
        original_size_bytes=max(original_bytes, file.stat().st_size),
    )
    report.note_skipped(finder.skipped)
    return report


def _compare(
    original: DecoderSession, variant: DecoderSession, ids: Tensor, tally: NextTokenTally
) -> None:
    given, following = ids[:-1], ids[1:]
    pasts = [original.no_past, variant.no_past]
    for start in range(0, len(given), _RUN_TOKENS):
        piece, logits = slice(start, start + _RUN_TOKENS), []
        for which, decoder in enumerate((original, variant)):
            found, added = decoder.extend(given[piece], pasts[which])
            if len(found) < len(given[piece]):
                raise BadModel("The graph gives only its last logits, so it cannot be judged.")
            pasts[which] = np.concatenate([pasts[which], added], axis=2)
            logits.append(found)
        if following[piece].max() >= logits[0].shape[1] or following[piece].min() < 0:
            raise BadInput("The texts have a token that the model lacks.")
        tally.add(following[piece], *logits)


def _quantized_products(graph: onnx.GraphProto) -> int:
    integers = {each.name for each in graph.initializer if each.data_type == onnx.TensorProto.INT8}
    return sum(n.op_type == "DequantizeLinear" and n.input[0] in integers for n in graph.node)


def _weight_bytes(model: onnx.ModelProto) -> int:
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)
