"""Decoders as Optimum really exports them: `make test-optimum`."""

import subprocess
from pathlib import Path

import pytest

from duolane.backends.generators import ProvedDecoderBackend
from tests.backends.generating import generator_of
from tests.models.decoders import tiny_decoder

PYTHON = Path(__file__).parents[3] / "build/optimum/bin/python"
EXPORT = """
import sys
from optimum.exporters.onnx import onnx_export_from_model
from transformers import AutoModelForCausalLM

source, attention, opset = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, attn_implementation=attention)
onnx_export_from_model(
    model, source, task="text-generation-with-past", opset=int(opset), do_validation=False
)
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="run `make test-optimum`"),
]


@pytest.mark.parametrize(
    ("family", "attention", "opset"), [("qwen2", "sdpa", "18"), ("gpt2", "eager", "14")]
)
def test_an_export_is_read_and_passes_its_proof(
    device, scratch, tmp_path, family, attention, opset
):
    source = tiny_decoder(tmp_path, family, "bfloat16")
    subprocess.run([PYTHON, "-I", "-c", EXPORT, source, attention, opset], check=True)
    backend = ProvedDecoderBackend(device, threads=2, cache_dir=scratch / "cache")
    with generator_of(backend, device, source / "model.onnx", context=256) as (_, report):
        assert report.weight_type == "bf16"
