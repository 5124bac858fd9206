"""Ten hub models as `duolane push` serves them: the latency lane against bare ONNX Runtime."""

import io
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import orjson
from PIL import Image, ImageOps

from benchmarks.figures import Figures, flags, in_turn
from benchmarks.reference import on_first_core, pinned_session
from benchmarks.servers import Server, duolane
from benchmarks.text.bare import times_ms
from benchmarks.text.corpus import mixed_texts, short_queries
from duolane.models.config import ModelConfig
from duolane.models.onnx_file import describe_model, read_model
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.media import Size
from duolane.models.processing.text import PairReader
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.spec import Tensor, Tensors
from duolane.server.demo import PHOTO

# Each with its texts or photos in a round, which then takes each engine about a second.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": 64,
    "sentence-transformers/all-mpnet-base-v2": 12,
    "intfloat/e5-small-v2": 32,
    "cross-encoder/ms-marco-MiniLM-L6-v2": 64,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": 24,
    "dslim/bert-base-NER": 12,
    "google/vit-base-patch16-224": 3,
    "microsoft/resnet-50": 12,
    "facebook/dinov2-small": 8,
    "facebook/detr-resnet-50": 1,
}
USUAL_PHOTO = (640, 480)
OTHER_PHOTOS = {"portrait": (480, 640), "3:2": (720, 480)}

_PATIENCE_S = 300
_POLL_S = 0.5
_TOLERANCE = 1e-4


@dataclass(frozen=True, slots=True)
class Sample:
    body: bytes  # a photo or JSON, as a caller sends it
    inputs: Tensors  # what the server makes of that
    expected: dict[str, Tensor]


class Pushed:
    """A model on the server, and the same file in a bare session."""

    def __init__(self, client: httpx.Client, name: str, scratch: Path) -> None:
        self._client, self._path = client, f"/models/{name}"
        self.description = described = self._get(self._path).json()
        version = f"{self._path}/versions/{described['version']}"
        (file := scratch / "model.onnx").write_bytes(self._get(f"{version}/file").content)
        for companion in described["files"]:
            (scratch / companion).write_bytes(self._get(f"{version}/files/{companion}").content)
        words = scratch / "tokenizer.json"
        self.interpreter = Interpreter(
            ModelConfig.model_validate(described["config"]),
            describe_model(read_model(file)),
            max_pixels=10**9,
            tokenizer=Tokenizer(words) if words.exists() else None,
        )
        self._session = pinned_session(file, keep_spinning=True)
        self._outputs = [port.name for port in self._session.get_outputs()]

    def samples(self, count: int) -> list[Sample]:
        if self.interpreter.images:
            return [self.photo(USUAL_PHOTO, margin) for margin in range(count)]
        reader, texts = self.interpreter.texts, mixed_texts(count)
        assert reader
        if not self.interpreter.ranker:
            return [self._sample({"text": text}, reader.read(text).inputs) for text in texts]
        pairs = zip(short_queries(count), texts, strict=True)
        read = PairReader(reader).read
        return [self._sample({"pairs": [pair]}, read(pair).inputs) for pair in pairs]

    def photo(self, size: Size, margin: int = 0) -> Sample:
        assert self.interpreter.images
        picture = ImageOps.fit(ImageOps.crop(Image.open(PHOTO), margin), size)
        picture.save(file := io.BytesIO(), "JPEG")
        return self._sample(file.getvalue(), self.interpreter.images.read(file.getvalue()).inputs)

    def serve(self, sample: Sample, *, check: bool = False) -> dict[str, Any]:
        """The answer's `served`. Timed requests leave `check` off, and get the task's result."""
        params = {"mode": "latency"} | ({"outputs": ",".join(self._outputs)} if check else {})
        answer = self._client.post(f"{self._path}/predict", params=params, content=sample.body)
        found = orjson.loads(_require_ok(answer).content)
        for name, expected in sample.expected.items() if check else ():
            # The logits of an undecided classifier are near 0, yet round as larger ones do.
            allowed = _TOLERANCE * max(1, np.abs(expected).max())
            np.testing.assert_allclose(found["outputs"][name], expected, rtol=0, atol=allowed)
        return found["served"]

    def has_plan(self, sample: Sample) -> bool:
        shapes = {name: list(tensor.shape) for name, tensor in sample.inputs.items()}
        return shapes in self._get(self._path).json()["lanes"]["latency"]["compiled_shapes"]

    def bare_ms(self, samples: Sequence[Sample]) -> float:
        with on_first_core():
            return sum(times_ms(partial(self._session.run, None), [s.inputs for s in samples]))

    def _sample(self, body: bytes | dict[str, Any], inputs: Tensors) -> Sample:
        expected = dict(zip(self._outputs, self._session.run(None, inputs), strict=True))
        return Sample(body if isinstance(body, bytes) else orjson.dumps(body), inputs, expected)

    def _get(self, path: str) -> httpx.Response:
        return _require_ok(self._client.get(path))


def _require_ok(answer: httpx.Response) -> httpx.Response:
    if not answer.is_success:
        raise RuntimeError(f"{answer.url} gave {answer.status_code}: {answer.text}")
    return answer


def main() -> None:
    names = {hub_id.split("/")[1]: hub_id for hub_id in MODELS}
    parser = flags("hub", __doc__, rounds=5, seconds=None)
    parser.add_argument("--models", nargs="+", choices=names, default=list(names), help="to run")
    parser.add_argument(
        "--exports", type=Path, help="has a folder for each model, to push in place of the hub's"
    )
    parser.add_argument(
        "--other-photos",
        action="store_true",
        help="also portrait and 3:2, where each needs a plan of its own, as for DETR",
    )
    options = parser.parse_args()
    sources = {
        name: str(options.exports / name) if options.exports else f"hf:{names[name]}"
        for name in options.models
    }
    if options.exports and (missing := [s for s in sources.values() if not Path(s).is_dir()]):
        raise SystemExit(f"These folders are missing: {', '.join(missing)}.")

    figures = Figures(options.json, "Model")
    figures.note("The plans are untuned, as they are when `push` returns.")
    for name, source in sources.items():
        _measure(name, source, MODELS[names[name]], options, figures)
    print(figures.markdown())


def _measure(name: str, source: str, count: int, options: Namespace, figures: Figures) -> None:
    # An empty folder, so that the push has to compile. Tuning would start in a peer's turn.
    with (
        tempfile.TemporaryDirectory() as scratch,
        duolane(Path(scratch, "data"), "--tune-s", 0, cold=True) as server,
        httpx.Client(base_url=server.address.url, timeout=_PATIENCE_S, trust_env=False) as client,
    ):
        push_s = _push(server, name, source)
        model = Pushed(client, name, Path(scratch))
        figures.note(f"{name}: {_lane_in_words(model.description['lanes']['latency'])}.")
        samples = model.samples(count)
        for sample in samples:
            model.serve(sample, check=True)
        for round_ in range(options.rounds):
            figures.add((name,), _round(server, model, samples, round_) | {"push, s": push_s})
        has_others = options.other_photos and model.interpreter.images
        for kind, size in OTHER_PHOTOS.items() if has_others else ():
            sample = model.photo(size)
            if _shapes(sample) != _shapes(samples[0]):
                waited_s = _until_on_opencl(model, sample)
                figures.note(f"{name}: {kind} photos got their plan after {waited_s:.0f} s.")
                for round_ in range(options.rounds):
                    figures.add((f"{name}, {kind}",), _round(server, model, [sample], round_))


def _push(server: Server, name: str, source: str) -> float:
    command = [Path(sys.executable).with_name("duolane"), "push", name, source]
    started_s = time.perf_counter()
    subprocess.run([*command, "--url", server.address.url], check=True, stdout=sys.stderr)
    return time.perf_counter() - started_s


def _lane_in_words(lane: dict[str, Any]) -> str:
    if lane["backend"] != "opencl":
        return f"{lane['backend']}, because: {lane['reason'].removesuffix('.')}"
    nodes = f"{lane['nodes_on_device']} nodes on OpenCL and {lane['nodes_on_host']} on the host"
    if lane.get("padded_to"):
        return f"{nodes}, padded to {lane['padded_to']} tokens"
    return nodes + (f", one plan up to {most} tokens" if (most := lane.get("max_tokens")) else "")


def _round(
    server: Server, model: Pushed, samples: Sequence[Sample], number: int
) -> dict[str, float]:
    for is_ours in in_turn((True, False), number):
        server.wait_until_idle()  # which also lets the bare session's threads stop spinning
        if is_ours:
            served = [model.serve(sample) for sample in samples]
        else:
            bare_ms = model.bare_ms(samples)
    run_ms = sum(each["run_ms"] for each in served)
    return {
        "Duolane's run_ms": run_ms / len(samples),
        "ONNX Runtime, ms": bare_ms / len(samples),
        "speed / ONNX Runtime's": bare_ms / run_ms,
        "on OpenCL, %": 100 * statistics.mean(each["backend"] == "opencl" for each in served),
    }


def _shapes(sample: Sample) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in sample.inputs.values()]


def _until_on_opencl(model: Pushed, sample: Sample) -> float:
    """A new shape's first request has its plan compiled, and ONNX Runtime serves meanwhile."""
    started_s = time.perf_counter()
    model.serve(sample, check=True)
    while not model.has_plan(sample):
        if time.perf_counter() - started_s > _PATIENCE_S:
            raise TimeoutError(f"The shapes {_shapes(sample)} got no plan: {model.serve(sample)}")
        time.sleep(_POLL_S)
    waited_s = time.perf_counter() - started_s
    model.serve(sample, check=True)
    return waited_s


if __name__ == "__main__":
    main()
