"""Tiny Transformer encoders with whole blocks, in the forms that a split must see through."""

import numpy as np

from tests.onnx_models import model, normal

WORDS, LIMIT, HEAD_WIDTH = 201, 64, 8

_HEADS = """q_split = Reshape(queries, split)
    k_split = Reshape(keys, split)
    v_split = Reshape(values, split)
    q = Transpose<perm = [0, 2, 1, 3]>(q_split)
    k_rows = Transpose<perm = [0, 2, 1, 3]>(k_split)
    v = Transpose<perm = [0, 2, 1, 3]>(v_split)"""
PROJECTIONS = {
    "apart": f"""raw = MatMul(x, wq) queries = Add(raw, bq)
        keys = MatMul(x, wk) values = MatMul(x, wv) {_HEADS}""",
    "split": f"""raw = MatMul(x, wqkv) qkv = Add(raw, bqkv)
        queries, keys, values = Split<axis = -1>(qkv) {_HEADS}""",
    "sliced": f"""qkv = MatMul(x, wqkv) queries = Slice(qkv, zero, width, two)
        keys = Slice(qkv, width, widths, two) values = Slice(qkv, widths, far, two) {_HEADS}""",
    "stacked": """qkv = MatMul(x, wqkv) cube = Reshape(qkv, stack)
        all = Transpose<perm = [2, 0, 3, 1, 4]>(cube)
        q = Gather(all, first) k_rows = Gather(all, second) v = Gather(all, third)""",
}
MLPS = {
    "plain": "up = MatMul(y, wu) lifted = Add(up, bu) inner = Erf(lifted)",
    "gated": """both = MatMul(y, wgu) gate, up = Split<axis = -1>(both)
        opened = Sigmoid(gate) inner = Mul(opened, up)""",
}
MASKS = {"keys": "mask = Identity(penalty)", "by head": "mask = Mul(penalty, slopes)"}


def transformer(heads=3, projections="apart", mlp="plain", mask="keys", inner=50, words=WORDS):
    width = heads * HEAD_WIDTH
    text = f"""(int64[N, L] input_ids, int64[N, L] attention_mask)
        => (float[N, L, {width}] hidden) {{
        x = Gather(table, input_ids)
        seen = Cast<to = 1>(attention_mask)
        flat = Sub(seen, unit)
        unseen = Unsqueeze(flat, one_two)
        penalty = Mul(unseen, large)
        {MASKS[mask]}
        {PROJECTIONS[projections]}
        k = Transpose<perm = [0, 1, 3, 2]>(k_rows)
        scores = MatMul(q, k)
        masked = Add(scores, mask)
        shares = Softmax(masked)
        mixed = MatMul(shares, v)
        by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(by_token, join)
        projected = MatMul(joined, wo)
        biased = Add(projected, bo)
        attended = Add(biased, x)
        y = LayerNormalization(attended, gain, bo)
        {MLPS[mlp]}
        down = MatMul(inner, wd)
        residual = Add(down, y)
        hidden = LayerNormalization(residual, gain, bq)
    }}"""
    shapes = dict.fromkeys(("wq", "wk", "wv", "wo"), (width, width))
    shapes |= {"wqkv": (width, 3 * width), "wu": (width, inner), "wgu": (width, 2 * inner)}
    shapes |= {"wd": (inner, width), "bqkv": (3 * width,), "bu": (inner,), "bq": (width,)}
    shapes |= {"bo": (width,)}
    constants = {
        **{
            n: normal(*s, seed=i) * np.float32(s[0] ** -0.5)
            for i, (n, s) in enumerate(shapes.items())
        },
        "table": normal(words, width, seed=20),
        "gain": normal(width, seed=21),
        "slopes": np.float32(10.0 ** -np.arange(2, 2 + heads)).reshape(heads, 1, 1),
        **{"split": [0, 0, heads, HEAD_WIDTH], "stack": [0, 0, 3, heads, HEAD_WIDTH]},
        **{"join": [0, 0, width], "width": [width], "widths": [2 * width], "far": [1 << 40]},
        **{"zero": [0], "two": [2], "one_two": [1, 2], "first": 0, "second": 1, "third": 2},
        **{"unit": np.float32(1), "large": np.float32(1e4)},
    }
    read = {name for node in model(text).graph.node for name in node.input}
    return model(text, **{name: value for name, value in constants.items() if name in read})


def tokens(length, rows=1, seed=0):
    ids = np.random.default_rng(seed).integers(0, WORDS, (rows, length))
    return {"input_ids": ids, "attention_mask": (np.arange(length) < 1 + length * 2 // 3) + 0 * ids}
