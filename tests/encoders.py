"""Tiny Transformer encoders, with the forms of attention, masks and heads that exporters write."""

import numpy as np

from tests.onnx_models import model, normal

WIDTH, HEADS, WORDS, LIMIT = 24, 2, 50, 160

POSITIONS = {
    "sliced": "places = Slice(positions, zero, length, zero)",
    # As in RoBERTa, which counts the tokens that are not padding.
    "counted": """counts = CumSum(attention_mask, axis_one)
        places = Gather(counted, counts)""",
    "reversed": """start = Slice(positions, zero, length, zero)
        places = Slice(start, minus_one, far_back, zero, minus_one)""",
}
MASKS = {
    "keys": """penalty = Mul(unseen, lowest)
        masked = Add(scores, penalty)""",
    "expanded": """pairs = Concat<axis = 0>(one, one, length, length)
        square = Expand(unseen, pairs)
        hides = Cast<to = 9>(square)
        masked = Where(hides, lowest, scores)""",
    "biased": """both = Concat<axis = 0>(length, length)
        bias = Slice(biases, corner, both, last_two)
        penalty = Mul(unseen, lowest)
        mask = Add(bias, penalty)
        masked = Add(scores, mask)""",
}
SOFTMAXES = {
    "plain": "shares = Softmax(masked)",
    "guarded": """raw = Softmax(masked)
        is_nan = IsNaN(raw)
        shares = Where(is_nan, nothing, raw)""",
}
MEAN = """weights = Unsqueeze(seen, two)
    kept = Mul(hidden, weights)
    total = ReduceSum<keepdims = 0>(kept, one)
    count = ReduceSum<keepdims = 0>(weights, one)
    pooled = Div(total, count)"""
POOLINGS = {
    "mean": MEAN,
    "first": """first = Gather<axis = 1>(hidden, axis_zero)
        pooled = Gemm<transB = 1, alpha = 0.5>(first, wq, shift)""",
    "last": """last = Slice(hidden, minus_one, far, one)
        pooled = Squeeze(last, one)""",
    "centred": """peak = ReduceMax<axes = [1]>(hidden)
        below = Sub(hidden, peak)
        pooled = ReduceMean<axes = [1], keepdims = 0>(below)""",
    # A softmax over the tokens, which has no packed form, but hides padding.
    "attended": """unseen_rows = Reshape(unseen, as_rows)
        penalties = Mul(unseen_rows, lowest)
        logits = Add(hidden, penalties)
        weights = Softmax<axis = 1>(logits)
        kept = Mul(hidden, weights)
        pooled = ReduceSum<keepdims = 0>(kept, one)""",
}


def by_distance():
    distances = np.subtract.outer(np.arange(LIMIT), np.arange(LIMIT))
    return normal(HEADS, 2 * LIMIT, seed=20)[:, distances]


def causal():
    return np.triu(np.full((1, LIMIT, LIMIT), -np.inf, np.float32), 1)


def encoder(
    positions="sliced", mask="keys", softmax="plain", pooling="mean", biases=None, width=WIDTH
):
    text = f"""(int64[N, L] input_ids, int64[N, L] attention_mask)
        => (float[N, L, {width}] hidden, float[N, {width}] pooled) {{
        length = Shape<start = 1>(input_ids)
        {POSITIONS[positions]}
        words = Gather(table, input_ids)
        x = Add(words, places)
        seen = Cast<to = 1>(attention_mask)
        flat = Sub(unit, seen)
        unseen = Unsqueeze(flat, one_two)
        queries = MatMul(x, wq)
        keys = MatMul(x, wk)
        values = MatMul(x, wv)
        q_split = Reshape(queries, split)
        k_split = Reshape(keys, split)
        v_split = Reshape(values, split)
        q = Transpose<perm = [0, 2, 1, 3]>(q_split)
        k = Transpose<perm = [0, 2, 3, 1]>(k_split)
        v = Transpose<perm = [0, 2, 1, 3]>(v_split)
        scaled = Mul(q, half)
        scores = MatMul(scaled, k)
        {MASKS[mask]}
        {SOFTMAXES[softmax]}
        mixed = MatMul(shares, v)
        by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(by_token, join)
        up = MatMul(joined, wu)
        bent = Erf(up)
        down = MatMul(bent, wd)
        residual = Add(down, x)
        hidden = LayerNormalization(residual, gain, shift)
        {POOLINGS[pooling]}
    }}"""
    shapes = {"wq": (width, width), "wk": (width, width), "wv": (width, width)}
    shapes |= {"wu": (width, 3 * width - 1), "wd": (3 * width - 1, width)}
    constants = {
        **{
            n: normal(*s, seed=i) / np.float32(s[0] ** 0.5)
            for i, (n, s) in enumerate(shapes.items())
        },
        "table": normal(WORDS, width, seed=10),
        "positions": normal(LIMIT, width, seed=11),
        "counted": normal(LIMIT + 1, width, seed=12),
        "gain": normal(width, seed=13),
        "shift": normal(width, seed=14),
        "biases": biases,
        "split": [0, 0, HEADS, width // HEADS],
        "join": [0, 0, width],
        "as_rows": [0, -1, 1],
        **{"zero": [0], "one": [1], "two": [2], "minus_one": [-1], "one_two": [1, 2]},
        **{"corner": [0, 0], "last_two": [1, 2], "far": [1 << 40], "far_back": [-(1 << 40)]},
        **{"axis_zero": 0, "axis_one": 1, "unit": np.float32(1), "half": np.float32(0.5)},
        **{"nothing": np.float32(0), "lowest": np.finfo(np.float32).min},
    }
    built = model(text)
    read = {name for node in built.graph.node for name in node.input}
    return model(text, **{name: value for name, value in constants.items() if name in read})


def tokens(length, rows=1, seed=0):
    ids = np.random.default_rng(seed).integers(0, WORDS, (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
