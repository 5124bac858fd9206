"""Well-known models, each pushed with one command, against their libraries: `make test-hub`."""

import os
import time
from pathlib import Path

import pytest

from tests import originals, varied
from tests.live import running
from tests.uploads import push

pytestmark = pytest.mark.slow

TEXT_MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": originals.text_embeddings,
    "sentence-transformers/all-mpnet-base-v2": originals.text_embeddings,
    "intfloat/e5-small-v2": originals.text_embeddings,
    "cross-encoder/ms-marco-MiniLM-L6-v2": originals.pair_scores,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": originals.text_classes,
    "dslim/bert-base-NER": originals.entities,
}
IMAGE_MODELS = {
    "timm/resnet18.a1_in1k": originals.timm_classes,
    "microsoft/resnet-50": originals.image_classes,
    "google/vit-base-patch16-224": originals.image_classes,
    "facebook/dinov2-small": originals.image_embeddings,
    "facebook/detr-resnet-50": originals.boxes,
}


@pytest.fixture
def server(tmp_path):
    with running(tmp_path / "data") as server:
        yield server


def compare(server, source, check, inputs):
    """The description of the latency lane."""
    start = time.monotonic()
    done = push(server.url, "model", f"hf:{source}")
    assert done.returncode == 0, done.stderr
    print(f"\n{done.stderr}{done.stdout}The push took {time.monotonic() - start:.0f} s.")
    gaps = []
    for kind, items in inputs.items():
        gaps.append(check(server, "model", source, items))
        print(f"On {len(items)} {kind}, {source} differs by up to {gaps[-1]:.1e}.")
    assert max(gaps) < 1e-4
    lane = server.get("/models/model").json()["lanes"]["latency"]
    assert (lane["backend"], lane.get("nodes_on_host")) == ("opencl", 0), lane
    return lane


@pytest.mark.parametrize("source", TEXT_MODELS)
def test_a_text_model_answers_as_its_library_does(server, source):
    lane = compare(server, source, TEXT_MODELS[source], {"texts": varied.texts()})
    assert lane["max_tokens"] and not lane["unpacked_reason"], lane


@pytest.mark.parametrize("source", IMAGE_MODELS)
def test_an_image_model_answers_as_its_library_does(server, source):
    inputs = {}
    if folder := os.environ.get("PHOTOS"):
        inputs["photos of yours"] = [file.read_bytes() for file in sorted(Path(folder).iterdir())]
    compare(server, source, IMAGE_MODELS[source], inputs | {"made photos": varied.photos()})
