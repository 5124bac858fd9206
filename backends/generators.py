"""The OpenCL engine's generators, each proved against ONNX Runtime when it is built.

The engine reads a decoder's graph by its outline, and takes much on trust. So both engines run the
same steps, and a generator serves only if their logits agree.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from duolane.backends.base import load_now
from duolane.backends.opencl.decoder.backend import DecoderBackend
from duolane.backends.opencl.decoder.generator import PlanGenerator
from duolane.backends.steps import BLOCK_TOKENS, TOKEN, GeneratorReport, GeneratorRequest, Step
from duolane.models.errors import BadInput, UnsupportedModel

PROOF_BLOCKS = 3  # that the probes use
_PAST_BYTES = 128 << 20  # the longest past that ONNX Runtime is given, which it copies many times
# Differences that are allowed, as shares of the range of a row's logits.
_EXACT, _ROUNDED = 2e-4, 2e-2


class ProvedDecoderBackend(DecoderBackend):
    def build(self, request: GeneratorRequest, folder: Path) -> GeneratorReport:
        report = self.compile(request, folder, PROOF_BLOCKS)
        with closing(load_now(self, folder)) as generator:
            assert isinstance(generator, PlanGenerator)
            prove(generator, request, report, self._threads)
        return report


def prove(
    generator: PlanGenerator, request: GeneratorRequest, report: GeneratorReport, threads: int
) -> None:
    # Imported here, so that a serving process never pays for ONNX Runtime.
    from duolane.backends.graph.decoder.survey import survey_decoder
    from duolane.backends.ort.cpu import SessionRunner
    from duolane.backends.ort.generator import DecoderSession, SessionGenerator
    from duolane.backends.ort.session import open_session

    # Fused, ONNX Runtime may round the activations of 8-bit weights.
    session = open_session(request.model, threads, fuse=False)
    decoder = DecoderSession(SessionRunner(session), survey_decoder(request.model).head_width)
    tensors, heads, _, width = decoder.no_past.shape
    token_bytes = tensors * heads * width * decoder.no_past.itemsize
    longest = min(request.context, _PAST_BYTES // token_bytes)
    is_exact = decoder.no_past.dtype == np.float32 and report.weight_type != "int8"
    with closing(SessionGenerator(decoder, PROOF_BLOCKS)) as reference:
        for step in _probes(report.vocabulary, longest):
            try:
                expected = np.stack(list(reference.logits(step)))
            except BadInput as error:
                raise UnsupportedModel(f"ONNX Runtime cannot check the decoder. {error}") from error
            with np.errstate(all="ignore"):
                errors = np.abs(generator.logits(step) - expected).max(1) / np.ptp(expected, axis=1)
            if not errors.max() <= (_EXACT if is_exact else _ROUNDED):
                raise UnsupportedModel(
                    f"The engine's logits differ from ONNX Runtime's by {errors.max():.2%} of "
                    f"their range, at position {int((step.starts + step.counts).max()) - 1}."
                )


def _probes(vocabulary: int, longest: int) -> Iterator[Step]:
    """Two prompts, their next tokens, and then the last positions, after a past that repeats."""
    random = np.random.default_rng(0)

    def step(*sequences: tuple[int, int, list[int]]) -> Step:
        starts, ends, blocks = (np.array(part, np.int32) for part in zip(*sequences, strict=True))
        tokens = random.integers(vocabulary, size=(ends - starts).sum(), dtype=np.int32)
        wanted, sampling = np.full(len(ends), TOKEN, np.int32), np.zeros((len(ends), 3))
        return Step(tokens, ends - starts, starts, blocks, wanted, sampling)

    long, short = (min(longest - 1, count) for count in (BLOCK_TOKENS + 5, 6))
    yield step((0, long, [0, 1]), (0, short, [2, 2]))
    yield step((long, long + 1, [0, 1]), (short, short + 1, [2, 2]))
    if full := (longest - 1) // BLOCK_TOKENS:
        yield step((full * BLOCK_TOKENS, longest, [0] * full + [2]))
