"""Drives a generator as the scheduler would, and writes decoders as other exporters do."""

import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from duolane.backends.base import load_now
from duolane.backends.ort.session import open_session
from duolane.backends.steps import BLOCK_TOKENS, NOTHING, TOKEN, GeneratorRequest, Step
from duolane.models.quantize.decoder import quantize_decoder
from tests.models.decoders import Reference, imported_decoder

CONTEXT = 600
_BLOCKS_EACH = -(-CONTEXT // BLOCK_TOKENS)


class Unfused(Reference):
    """Fused, ONNX Runtime would round the activations of 8-bit weights."""

    def __init__(self, model):
        self.session = open_session(model, 1, fuse=False)


def decoder_file(scratch, *args, int8=False, **options):
    path = imported_decoder(Path(tempfile.mkdtemp(dir=scratch)), *args, context=CONTEXT, **options)[
        0
    ]
    if int8:
        onnx.save(quantize_decoder(onnx.load(path)), path)
    return path


@contextmanager
def generator_of(backend, device, model, context=CONTEXT, cache_tokens=None):
    """The loaded generator, and its report."""
    folder = Path(tempfile.mkdtemp(dir=model.parent))
    report = backend.build(GeneratorRequest(model, device, context, cache_tokens, 1 << 30), folder)
    with closing(load_now(backend, folder)) as generator:
        yield generator, report


def step_of(sequences, spans):
    """`spans` maps a sequence's number to the positions that it runs. Its blocks are scattered."""
    numbers = np.array([*spans])
    starts, ends = np.array([*spans.values()], np.int32).T
    return Step(
        np.concatenate([sequences[n][a:b] for n, (a, b) in spans.items()]).astype(np.int32),
        ends - starts,
        starts,
        (numbers[:, None] + len(sequences) * np.arange(_BLOCKS_EACH)[::-1]).astype(np.int32),
        np.int32([TOKEN if b == len(sequences[n]) else NOTHING for n, (_, b) in spans.items()]),
        np.zeros((len(spans), 3)),
    )


def alone(generator, sequences):
    """The last logits of each sequence, from one step of its own."""
    steps = (step_of(sequences, {n: (0, len(ids))}) for n, ids in enumerate(sequences))
    return np.stack([row.copy() for step in steps for row in generator.logits(step)])


def in_company(generator, sequences, seed):
    """The same, from steps that mix chunks of random sizes."""
    random, done, last = np.random.default_rng(seed), [0] * len(sequences), {}
    while waiting := [n for n, ids in enumerate(sequences) if done[n] < len(ids)]:
        spans = {}
        for n in random.permutation(waiting)[: random.integers(1, 9)].tolist():
            end = min(len(sequences[n]), done[n] + random.choice([1, 1, 2, 5, 17, 40, 63]))
            spans[n], done[n] = (done[n], end), end
        finished = [n for n in spans if done[n] == len(sequences[n])]
        last |= zip(
            finished, map(np.copy, generator.logits(step_of(sequences, spans))), strict=True
        )
    return np.stack([last[n] for n in range(len(sequences))])


def random_sequences(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(300, size=length) for length in lengths]


def genai_file(path, dtype=np.float32, **attention):
    """A layer of a Llama, in the operators that the builder of onnxruntime-genai writes."""
    random, nodes, weights = np.random.default_rng(0), [], []
    width, heads, size, vocabulary = 64, 4, 16, 300

    def stored(array):
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def normal(*shape):
        return stored((random.standard_normal(shape) * 0.15 + (len(shape) == 1)).astype(dtype))

    def add(op, *inputs, outputs=None, **settings):
        domain = "com.microsoft" if op.startswith(("Skip", "Group")) else ""
        outputs = outputs or [f"x{len(nodes)}"]
        nodes.append(helper.make_node(op, inputs, outputs, domain=domain, **settings))
        return outputs[0]

    def port(name, kind, *shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(kind), shape)

    one, last = stored(np.array([1])), stored(np.array(1))
    seen = add("Sub", add("ReduceSum", "attention_mask", one, keepdims=0), one)
    lengths = [seen, add("Gather", add("Shape", "attention_mask"), last)]
    lengths = [add("Cast", length, to=TensorProto.INT32) for length in lengths]
    angles = np.arange(CONTEXT)[:, None] * 1e4 ** (-np.arange(0, size, 2) / size)
    waves = [stored(wave(angles).astype(dtype)) for wave in (np.cos, np.sin)]
    pasts, presents = ([f"{n}.0.key", f"{n}.0.value"] for n in ("past_key_values", "present"))

    stream = add("Gather", normal(vocabulary, width), "input_ids")
    x = add("SimplifiedLayerNormalization", stream, normal(width), epsilon=1e-6)
    x = add("Add", add("MatMul", x, normal(width, 2 * width)), normal(2 * width))
    settings = {"num_heads": heads, "kv_num_heads": 2, "do_rotary": 1} | attention
    inputs = [x, "", "", *pasts, *lengths, *waves]
    x = add("GroupQueryAttention", *inputs, outputs=["mixed", *presents], **settings)
    x = add("MatMul", x, normal(width, width))
    skip = "SkipSimplifiedLayerNormalization"
    x = add(skip, stream, x, normal(width), outputs=["normed", "", "", "stream"], epsilon=1e-6)
    gate, up = (add("MatMul", x, normal(width, 96)) for _ in range(2))
    x = add("Mul", add("Mul", gate, add("Sigmoid", gate)), up)
    x = add(skip, "stream", add("MatMul", x, normal(96, width)), normal(width), epsilon=1e-6)
    add("MatMul", x, normal(width, vocabulary), outputs=["logits"])

    floats = np.dtype(dtype)
    inputs = [port(n, np.dtype(np.int64), "b", n) for n in ("input_ids", "attention_mask")]
    inputs += [port(name, floats, "b", 2, "past", "kv_cache_dim") for name in pasts]
    outputs = [port("logits", floats, "b", "input_ids", vocabulary)]
    outputs += [port(name, floats, "b", 2, "all", "kv_cache_dim") for name in presents]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "genai", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return path
