"""Reads a `Decoder` from an ONNX file, by walking back from the logits to the token ids.

What it returns is a claim. Whoever builds from it must prove the result against ONNX Runtime.
"""

from pathlib import Path

import numpy as np
import onnx

from duolane.backends.graph.decoder import parts
from duolane.backends.graph.decoder.flow import IDS, PAST, PROBE_TOKENS, Flow, Operation
from duolane.backends.graph.decoder.layers import Attention, Decoder, Matrix, Mlp, Norm
from duolane.backends.graph.decoder.parts import expect, linear, with_constant
from duolane.backends.graph.decoder.survey import head_width_of
from duolane.models.errors import UnsupportedModel
from duolane.models.onnx_file import read_model
from duolane.models.spec import Tensor

_Waves = tuple[str, ...]  # the names of a rotation's cosines and sines, or none
_MASKED = -1e4  # what a mask adds at most to a score that it hides


def read_decoder(path: Path, context: int) -> Decoder:
    """For sequences of up to `context` tokens. Raises UnsupportedModel with the reason."""
    model = read_model(path)
    try:
        pasts = [value for value in model.graph.input if value.name.startswith(PAST)]
        if not pasts or not (head_width := head_width_of(model.graph)):
            raise UnsupportedModel(f"it has no inputs {PAST}N.key with a known width")
        has_half_cache = pasts[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        decoder = _decoder(Flow(model, path.parent, context, head_width), has_half_cache)
        _check_sizes(decoder)
    except UnsupportedModel as error:
        raise UnsupportedModel(f"The engine does not know this decoder: {error}.") from error
    except (ValueError, LookupError, ArithmeticError, TypeError, RecursionError) as error:
        raise UnsupportedModel("The engine does not know this decoder: it is malformed.") from error
    return decoder


def _decoder(flow: Flow, has_half_cache: bool) -> Decoder:
    x, head = linear(flow, flow.origin("logits"))
    stream, norm = parts.norm(flow, x)
    layers, rotations = [], set()
    while flow[stream].op == "Add" and not with_constant(flow, stream, "Add"):
        stream, mlp = _mlp(flow, stream)
        stream, attention, waves = _attention(flow, stream)
        layers.append((attention, mlp))
        rotations.add(tuple(map(flow.origin, waves)))
    if len(rotations) != 1:
        raise UnsupportedModel("its layers do not all have the same rotary embedding")
    stream, added = with_constant(flow, stream, "Add") or (stream, "")
    embedding = _embedding(flow, stream)
    return Decoder(
        head if embedding.has_weights_of(head) else embedding,
        _by_position(flow, added)[0] if added else None,
        _rotary(flow, waves) if waves else None,
        tuple(reversed(layers)),
        norm,
        head,
        flow.head_width,
        has_half_cache,
    )


def _embedding(flow: Flow, name: str) -> Matrix:
    def table(name: str) -> str:
        source = expect(flow, name, "the embedding", "Gather")
        if source.inputs[1] != IDS:
            raise UnsupportedModel(f"its embedding is not looked up by {IDS}")
        return source.inputs[0]

    if (source := flow[name]).op == "DequantizeLinear":
        values, scales = (flow.value(table(each)).T for each in source.inputs[:2])
        return parts.quantized(source, values, scales, axis=-1)
    return Matrix(parts.matrix(flow, table(name)).values.T)


def _by_position(flow: Flow, *names: str) -> list[Tensor]:
    """Values that depend only on the position, with a row for each of the context's."""
    computed = flow.evaluate(names, 0) if not all(map(flow.is_stored, names)) else {}
    tables = [computed[name] if computed else flow.value(name) for name in names]
    tables = [table.reshape(-1, table.shape[-1])[: flow.context] for table in tables]
    if any(len(table) < flow.context for table in tables):
        raise UnsupportedModel(f"it has fewer positions than the context of {flow.context}")
    return [table.astype(np.float32) for table in tables]


def _rotary(flow: Flow, waves: _Waves) -> Tensor:
    tables, half = np.stack(_by_position(flow, *waves), axis=1), flow.head_width // 2
    repeats = np.array_equal(tables[..., :half], tables[..., half:])
    if tables.shape[2] != half and not repeats:
        raise UnsupportedModel("its rotary embedding does not turn the two halves of a whole head")
    return tables[..., :half]


def _residual(flow: Flow, name: str) -> tuple[str, str, Matrix]:
    """The stream before a block, and the input and weights of the block's last product."""
    stream, block = expect(flow, name, "a residual sum", "Add").inputs
    if parts.is_linear(flow, stream):
        stream, block = block, stream
    return stream, *linear(flow, block)


def _normed(flow: Flow, stream: str, *inputs: str) -> Norm:
    x, norm = parts.norm(flow, inputs[0])
    if x != stream or len(set(inputs)) > 1:
        raise UnsupportedModel("a block does not start from one norm of the stream that it adds to")
    return norm


def _mlp(flow: Flow, name: str) -> tuple[str, Mlp]:
    stream, inner, down = _residual(flow, name)
    factors = flow[inner].inputs if flow[inner].op == "Mul" else ()
    products = [each for each in factors if parts.is_linear(flow, each)]
    activated = next((each for each in factors if products and each != products[0]), inner)
    try:
        first, activation = parts.activation(flow, inner)
    except UnsupportedModel:
        if activated == inner:
            raise
        first, activation = parts.activation(flow, activated)
        (x, gate), (same, up) = linear(flow, first), linear(flow, products[0])
        return stream, Mlp(_normed(flow, stream, x, same), gate, up, down, activation)
    x, up = linear(flow, first)
    return stream, Mlp(_normed(flow, stream, x), None, up, down, activation)


def _attention(flow: Flow, name: str) -> tuple[str, Attention, _Waves]:
    stream, mixed, output = _residual(flow, name)
    source = expect(flow, mixed, "attention", "MatMul", "GroupQueryAttention")
    read = _spelt_out if source.op == "MatMul" else _grouped
    products, scale, waves = read(flow, source)
    inputs, (query, key, value) = zip(*products, strict=True)
    return (
        stream,
        Attention(_normed(flow, stream, *inputs), query, key, value, output, scale),
        waves,
    )


def _grouped(flow: Flow, source: Operation) -> tuple[list[tuple[str, Matrix]], float, _Waves]:
    settings = source.attributes
    if 0 < settings.get("local_window_size", -1) < flow.context:
        raise UnsupportedModel("it has a sliding window that is shorter than its context")
    for setting in ("softcap", "rotary_interleaved"):
        if settings.get(setting):
            raise UnsupportedModel(f"its attention has {setting}")
    if any(source.inputs[10:]) or settings.get("smooth_softmax", 0) > 0:
        raise UnsupportedModel("its attention has a bias, sinks or norms of its own")
    waves = source.inputs[7:9] if settings.get("do_rotary") else ()
    if source.input(1):
        names = source.inputs[:3]
        if not waves:
            (q, waves), (k, _) = (_rotated(flow, name) for name in names[:2])
            names = (q, k, names[2])
        products = [linear(flow, name) for name in names]
    else:
        x, whole = linear(flow, source.inputs[0])
        keys, values = (
            whole.outputs - n * settings["kv_num_heads"] * flow.head_width for n in (2, 1)
        )
        spans = ((0, keys), (keys, values), (values, whole.outputs))
        products = [(x, whole.columns(*span)) for span in spans]
    return products, settings.get("scale") or flow.head_width**-0.5, waves


def _spelt_out(flow: Flow, mix: Operation) -> tuple[list[tuple[str, Matrix]], float, _Waves]:
    shares, values = mix.inputs
    if flow[shares].op == "Where" and flow[flow[shares].inputs[0]].op == "IsNaN":
        shares = flow[shares].inputs[2]  # for a row that sees nothing, which a causal one never is
    scores = _unmasked(flow, expect(flow, shares, "attention's softmax", "Softmax").inputs[0])
    scores, scale = _scaled(flow, scores)
    product = expect(flow, scores, "attention's scores", "MatMul")
    (q, query_scale), (keys, key_scale) = (_scaled(flow, name) for name in product.inputs)
    k, v = (expect(flow, name, "the KV cache", "Concat").inputs[-1] for name in (keys, values))
    (q, waves), (k, _) = _rotated(flow, q), _rotated(flow, k)
    return [linear(flow, name) for name in (q, k, v)], scale * query_scale * key_scale, waves


def _unmasked(flow: Flow, name: str) -> str:
    """The scores before their masks, which must be causal even at the end of the context."""
    added = np.zeros((PROBE_TOKENS, flow.context))
    while True:
        if masked := with_constant(flow, name, "Add"):
            name, added = masked[0], added + flow.value(masked[1])
        elif flow[name].op == "Where" and flow.is_live(flow[name].inputs[1]):
            is_seen, name, _ = flow[name].inputs
            added = np.where(flow.value(is_seen), added, _MASKED)
        else:
            break
    is_causal = np.tri(PROBE_TOKENS, flow.context, flow.context - PROBE_TOKENS, bool)
    if not np.where(is_causal, added == 0, added <= _MASKED).all():
        raise UnsupportedModel("its attention has a sliding window, or a bias that is not causal")
    return name


def _scaled(flow: Flow, name: str) -> tuple[str, float]:
    for op, power in (("Mul", 1), ("Div", -1)):
        if found := with_constant(flow, name, op):
            name, scale = _scaled(flow, found[0])
            return name, scale * parts.scalar(flow, found[1]) ** power
    return name, 1.0


def _rotated(flow: Flow, name: str) -> tuple[str, _Waves]:
    """x * cos + turned(x) * sin, or just x."""
    source = flow[name]
    if source.op == "RotaryEmbedding":
        return source.inputs[0], tuple(filter(flow.is_stored, source.inputs[1:]))
    terms = [with_constant(flow, each, "Mul") for each in source.inputs]
    if source.op != "Add" or not terms[0] or not terms[1]:
        return name, ()
    (x, cosines), (turned, sines) = terms[0], terms[1]
    expect(flow, turned, "a rotary embedding's two halves", "Concat")
    return x, (cosines, sines)


def _check_sizes(decoder: Decoder) -> None:
    """Kernels trust these, and no one has yet run the graph."""
    width, size = decoder.embedding.inputs, decoder.head_width
    queries, keys = decoder.heads * size, decoder.kv_heads * size
    shapes = [(decoder.head.values.shape, decoder.embedding.values.shape)]
    norms = [decoder.norm]
    for attention, mlp in decoder.layers:
        inner = mlp.up.outputs
        wanted = {
            attention.query: (width, queries),
            attention.key: (width, keys),
            attention.value: (width, keys),
            attention.output: (queries, width),
            mlp.up: (width, inner),
            mlp.gate or mlp.up: (width, inner),
            mlp.down: (inner, width),
        }
        shapes += [(matrix.values.shape, shape) for matrix, shape in wanted.items()]
        norms += [attention.norm, mlp.norm]
    shapes += [(x.shape, (width,)) for n in norms for x in (n.weight, n.bias) if x is not None]
    if decoder.positions is not None:
        shapes.append((decoder.positions.shape[1:], (width,)))
    for matrix in decoder.matrices():
        if matrix.scales is not None:
            shapes.append(
                (matrix.scales.shape, (-(-matrix.inputs // matrix.group), matrix.outputs))
            )
    if any(found != shape or 0 in shape for found, shape in shapes) or queries % keys:
        raise UnsupportedModel("the sizes of its weights do not fit together")
