"""Checks an upload: that it loads, what it takes, and whether it can be batched."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from duolane.backends.base import Runner
from duolane.backends.catalog import Catalog
from duolane.backends.graph.decoder.survey import survey_decoder
from duolane.backends.ort.adapt import adapt
from duolane.backends.ort.cpu import RUN_FAILED, SessionRunner, TimeoutRunner
from duolane.backends.ort.session import open_session
from duolane.models.config import ModelConfig, TextConfig
from duolane.models.errors import BadConfig, BadInput, BadModel
from duolane.models.onnx_file import all_nodes, describe_model, read_model
from duolane.models.processing.images import ImageReader
from duolane.models.processing.synthetic import guess_shapes, is_past, why_no_decoder
from duolane.models.processing.tensor_files import save_tensors
from duolane.models.processing.text import TextReader
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.spec import VARIABLE, ModelSpec, Shape, Shapes, Tensors, TensorSpec
from duolane.server.build.jobs.batch_proof import prove_batching, prove_padding
from duolane.server.build.jobs.lengths import LONGEST_PROBE, find_sequences
from duolane.server.build.jobs.randomness import random_operators
from duolane.server.build.jobs.sampling import Sampler, made_up, uploaded, with_small_pictures
from duolane.server.build.messages import Examine, Findings, Sequences
from duolane.server.execution.batching import Batching

NO_KERNEL = "Could not find an implementation"  # in ONNX Runtime's words
FAILED_NODE = re.compile(r"while running (\w+) node")


def examine(job: Examine, folder: Path, catalog: Catalog) -> Findings:
    config = ModelConfig.model_validate_json(job.config)
    given = Path(job.model)
    file, spec, operators = _read(given, config, folder)
    try:
        session = open_session(file, catalog.threads)
    except BadModel as error:
        if NO_KERNEL not in str(error):
            raise
        file, spec, operators = _read(given, config, folder, lacks_kernel=True)
        session = open_session(file, catalog.threads)
    adapted = None if file == given else file.name
    has_loop = "Loop" in operators  # which may never end
    runner = TimeoutRunner(session, job.run_timeout_s) if has_loop else SessionRunner(session)
    if config.generate:
        spec = _with_head_width(spec, file)
    tokens, lacks_tokens = 0, False
    if job.tokenizer:
        tokenizer = Tokenizer(Path(job.tokenizer))
        tokens = _try_tokenizer(tokenizer, spec, runner, config)
        if config.generate:
            _try_last_position(config.generate.context, tokenizer, spec, runner)
        lacks_tokens = not config.text and _lacks_tokens(tokenizer, spec, runner)

    samplers = [uploaded(spec, runner, Path(job.samples))] if job.samples else []
    samplers += _for_listed_shapes(spec, runner, config)
    if not samplers:
        guesses = list(guess_shapes(spec, {}))
        try:
            samplers.append(made_up(spec, runner, guesses))
        except BadInput as error:
            reason = "no input could be made up to prove it with; upload `samples`"
            failure = _in_plain_words(error, guesses[0])
            return Findings(spec, Batching(False, reason), (), failure, adapted=adapted)

    drawing = random_operators(operators, runner, samplers[0](0))
    if config.generate:
        batching = Batching(False, "a language model batches its generations, and not its tensors")
    elif not config.batching:
        batching = Batching(False, "the config turns it off")
    elif drawing:
        batching = Batching(False, "the model draws random numbers, so no two runs can be compared")
    elif job.samples:
        batching = prove_batching(spec, runner, samplers[0])
    else:  # the proof takes some 40 rows, which is a minute at a detector's size
        batching = prove_batching(spec, runner, with_small_pictures(spec, runner, samplers[0]))

    samples: dict[tuple[Shape, ...], Tensors] = {}
    for sampler in samplers:
        sample = sampler(0)
        if batching.enabled:
            sample = {name: tensor[:1] for name, tensor in sample.items()}
        samples.setdefault(tuple(tensor.shape for tensor in sample.values()), sample)
    runs_ns, outputs = [], []
    for i, sample in enumerate(samples.values()):
        save_tensors(folder / f"sample-{i}.npz", sample)
        started_ns = time.process_time_ns()  # the wall clock would count pauses
        outputs.append({name: tensor.shape for name, tensor in runner.run(sample).items()})
        runs_ns.append((time.process_time_ns() - started_ns) // catalog.threads + 1)
    row = next(iter(samples.values()))
    if (
        sequences := None
        if has_loop or config.generate
        else find_sequences(spec, runner, row, tokens)
    ):
        attends = any(name.endswith(("Softmax", "Attention")) for name in operators)
        packing = replace(sequences.packing, is_batchable=batching.enabled, attends=attends)
        padded = prove_padding(spec, runner, samplers[0], packing) if batching.enabled else None
        # A model that counts its own positions may take more tokens, if some are padding.
        is_limit = sequences.is_limit and "CumSum" not in operators
        sequences = Sequences(padded or packing, sequences.longest, is_limit)
    return Findings(
        spec,
        batching,
        tuple(runs_ns),
        None,
        adapted,
        sequences,
        tuple(outputs),
        drawing,
        lacks_tokens,
    )


def _in_plain_words(error: BadInput, shapes: Shapes) -> str:
    """ONNX Runtime's trace of a failure on a guess is long, and is no fault of the model's."""
    if not str(error).startswith(RUN_FAILED):
        return str(error)
    tried = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    nested = FAILED_NODE.findall(str(error))  # an If, say, and then the node within it
    place = f", which its {nested[-1]} node refused" if nested else ""
    return f"The model failed on every guess, such as {tried or 'no input at all'}{place}."


def _read(
    given: Path, config: ModelConfig, folder: Path, lacks_kernel: bool = False
) -> tuple[Path, ModelSpec, set[str]]:
    """The adapted file, the model's signature, and the operators in it."""
    model = read_model(given)
    known = {name for node in model.graph.node for name in (node.name, *node.output)}
    if unknown := set(config.host_nodes) - known:
        raise BadConfig(f"host_nodes names {sorted(unknown)}, but the model has no such node.")
    file = adapt(model, given, config, folder, lacks_kernel)
    return file, describe_model(model), {node.op_type for node in all_nodes(model)}


def _try_tokenizer(
    tokenizer: Tokenizer, spec: ModelSpec, runner: Runner, config: ModelConfig
) -> int:
    """Try the tokenizer here, where a crash or a hang cannot hurt. Returns the config's length."""
    tokenizer.encode("Some text, 123 and ünïcödé. " * 100, LONGEST_PROBE)
    with suppress(BadInput):  # a request would be told, but a crash must happen here
        tokenizer.template(1)
        tokenizer.template(2)
    if config.text:
        texts = TextReader(config.text, spec, tokenizer)
        highest = tokenizer.highest_id()
        count = 1 if config.generate else min(texts.max_tokens, LONGEST_PROBE)
        try:
            runner.run(texts.tensors([highest] * count, [0] * count))
        except BadInput as error:
            raise BadConfig(
                f"The model cannot run {count} tokens with ids up to {highest}. Lower "
                f"text.max_tokens, or upload the model's own tokenizer. {error}"
            ) from error
        return texts.max_tokens
    return 0


def _with_head_width(spec: ModelSpec, file: Path) -> ModelSpec:
    """onnxruntime-genai's builder leaves the last side of the cache open, though only one fits."""
    if not any(map(_is_open, spec.inputs)) or not (width := survey_decoder(file).head_width):
        return spec
    inputs = (
        replace(tensor, shape=(*tensor.shape[:3], width))
        if tensor.shape and _is_open(tensor)
        else tensor
        for tensor in spec.inputs
    )
    return replace(spec, inputs=tuple(inputs))


def _is_open(tensor: TensorSpec) -> bool:
    return is_past(tensor) and (tensor.shape or ())[3:] == (VARIABLE,)


def _try_last_position(context: int, tokenizer: Tokenizer, spec: ModelSpec, runner: Runner) -> None:
    """A model with a table of positions would otherwise fail in the middle of a long answer."""
    has_positions = any(tensor.name == "position_ids" for tensor in spec.inputs)
    if not has_positions or why_no_decoder(spec.inputs, spec.outputs):
        return
    inputs = dict(TextReader(TextConfig(), spec, tokenizer).tensors([0], [0]))
    runner.run(inputs)
    inputs["position_ids"] += context - 1
    try:
        runner.run(inputs)
    except BadInput as error:
        raise BadConfig(
            f"The model has fewer than {context} positions. Lower generate.context."
        ) from error


def _lacks_tokens(tokenizer: Tokenizer, spec: ModelSpec, runner: Runner) -> bool:
    """Whether the model runs on the tokenizer's lowest id, but not on its highest."""
    try:
        texts = TextReader(TextConfig(), spec, tokenizer)
        runner.run(texts.tensors([0], [0]))
    except (BadConfig, BadInput):
        return False
    try:
        runner.run(texts.tensors([tokenizer.highest_id()], [0]))
    except BadInput:
        return True
    return False


def _for_listed_shapes(spec: ModelSpec, runner: Runner, config: ModelConfig) -> list[Sampler]:
    listed = config.listed_shapes(spec)
    if config.image:
        listed.insert(0, ImageReader(config.image, spec, max_pixels=0).shapes)
    samplers = []
    for shapes in listed:
        try:
            samplers.append(made_up(spec, runner, guess_shapes(spec, shapes)))
        except BadInput as error:
            raise BadConfig(f"The config asks for the shapes {shapes}. {error}") from error
    return samplers
