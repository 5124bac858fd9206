"""Refuses an upload whose config cannot work, before anything is compiled for it."""

from contextlib import suppress
from pathlib import Path

from duolane.models.config import ModelConfig
from duolane.models.errors import TooLarge
from duolane.models.processing.interpreter import Interpreter, check_config
from duolane.models.signature import read_signature
from duolane.models.spec import ModelSpec
from duolane.server.deployments.plans import ModelFacts


def check_declared(config: ModelConfig, file: Path, has_tokenizer: bool) -> None:
    """By the inputs and outputs that the file declares, without waiting for the builder."""
    signature = None
    if not (config.reshape or config.outputs):  # which the builder changes
        with suppress(TooLarge):
            signature = read_signature(file)
    if signature is None:
        return
    tensors = (*signature.inputs, *signature.outputs)
    # The builder also converts rare types, and infers shapes that are not declared.
    if all(tensor.datatype != "BYTES" and tensor.shape is not None for tensor in tensors):
        spec = ModelSpec(signature.inputs, signature.outputs, 0, "fp32", (), False)
        check_config(config, spec, has_tokenizer)


def check_observed(interpreter: Interpreter, facts: ModelFacts) -> None:
    """By the outputs that the model gave for one picture or text, when it was examined."""
    wanted = tuple(interpreter.images.shapes.values()) if interpreter.images else None
    for signature, outputs in zip(facts.samples, facts.findings.sample_outputs, strict=True):
        if wanted in (None, signature) and all(shape[:1] in ((), (1,)) for shape in signature):
            interpreter.rehearse(outputs)
            return
