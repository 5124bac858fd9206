"""Holds a config against a model's shapes, so that one that cannot work is never compiled for."""

from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path

from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig, TooLarge
from duolane.models.processing.chat_template import check_template
from duolane.models.processing.interpreter import Interpreter, check_config
from duolane.models.processing.text import token_input
from duolane.models.signature import read_signature
from duolane.models.spec import VARIABLE, ModelSpec, TensorSpec
from duolane.server.deployments.instance import Signature
from duolane.server.deployments.plans import ModelFacts


def check_declared(config: ModelConfig, file: Path, has_tokenizer: bool) -> None:
    """By the inputs and outputs that the file declares, without waiting for the builder."""
    if config.generate:
        check_template(config.generate)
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


def observed_spec(facts: ModelFacts) -> ModelSpec:
    """The spec, but a text model's output that has one row however long the text is, says so."""
    seen = zip(facts.samples, facts.findings.sample_outputs, strict=True)
    shapes = next((each for signature, each in seen if _tokens(facts.spec, signature) > 1), {})

    def observed(output: TensorSpec) -> TensorSpec:
        declared, shape = output.shape or (), shapes.get(output.name, ())
        if declared[1:2] == (VARIABLE,) and shape[1:2] == (1,):
            return replace(output, shape=(declared[0], 1, *declared[2:]))
        return output

    return replace(facts.spec, outputs=tuple(map(observed, facts.spec.outputs)))


def check_observed(interpreter: Interpreter, facts: ModelFacts) -> None:
    """By the outputs that the model gave for one picture or text, when it was examined."""
    if interpreter.task and facts.findings.lacks_tokens:
        raise BadConfig("The tokenizer has more tokens than the model. Upload the model's own.")
    wanted = tuple(interpreter.images.shapes.values()) if interpreter.images else None
    for signature, outputs in zip(facts.samples, facts.findings.sample_outputs, strict=True):
        if wanted in (None, signature) and all(shape[:1] in ((), (1,)) for shape in signature):
            interpreter.rehearse(outputs, _tokens(facts.spec, signature))
            return


def _tokens(spec: ModelSpec, signature: Signature) -> int:
    ids = token_input(spec.inputs)
    return prod(signature[spec.inputs.index(ids)][1:]) if ids else 0
