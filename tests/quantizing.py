"""Small networks and samples to quantize."""

import numpy as np
from PIL import Image

from duolane.models.zoo.resnet import resnet, untrained_weights
from tests.onnx_models import model, normal
from tests.pictures import saved
from tests.texts import WORDS

SIDE = 32
PICTURES = {"image": {"mean": 0.5, "std": 0.25}, "labels": ["a", "b", "c", "d"]}
VOCABULARY = [*WORDS, *(f"w{i}" for i in range(55))]
MEAN = {"text": {"pooling": "mean"}}


def tiny_resnet():
    return resnet(untrained_weights((16, 32), classes=4), side=SIDE)


def pictures(count):
    """PNG files by name."""
    random = np.random.default_rng(0)
    blotches = random.integers(0, 256, (count, 5, 6, 3), np.uint8)
    return {
        f"{i:03}.png": saved(Image.fromarray(x).resize((48, 40))) for i, x in enumerate(blotches)
    }


def rows(count, *shape, name="x"):
    return [{name: normal(1, *shape, seed=100 + i)} for i in range(count)]


def with_a_fragile_layer():
    """`fragile` reads a tensor whose one huge channel, which it ignores, takes all 256 levels."""
    gain, ignoring = np.ones(32, np.float32), normal(32, 32, seed=2) / 6
    gain[0], ignoring[0] = 300, 0
    return model(
        """(float[N, 32] x) => (float[N, 8] y) {
            first = MatMul(x, w1)
            spiked = Mul(first, gain)
            bent = Abs(spiked)
            fragile = MatMul(bent, w2)
            kept = Relu(fragile)
            y = MatMul(kept, w3)
        }""",
        w1=normal(32, 32, seed=1) / 6,
        gain=gain,
        w2=ignoring,
        w3=normal(32, 8, seed=3) / 6,
    )


def tiny_encoder(shape="N, L", loudness=30, **replaced):
    """One attention block. As in BERT, a channel of its input is far larger than the others."""
    gain = np.ones(32, np.float32)
    gain[0] = loudness
    weights = {f"w{n}": normal(32, 32, seed=i) / 12 / gain[:, None] for i, n in enumerate("qkv")}
    weights |= {"wu": normal(32, 64, seed=3) / 6, "wd": normal(64, 32, seed=4) / 8}
    weights |= {"bv": normal(32, seed=5) / 10, "bd": normal(32, seed=6) / 10}
    inputs = f"int64[{shape}] input_ids, int64[{shape}] attention_mask"
    return model(
        f"""({inputs}) => (float[{shape}, 32] hidden) {{
            x = Gather(table, input_ids)
            query = MatMul(x, wq)
            key = MatMul(x, wk)
            value = MatMul(x, wv)
            values = Add(bv, value)
            keys = Transpose<perm = [0, 2, 1]>(key)
            scores = MatMul(query, keys)
            seen = Cast<to = 1>(attention_mask)
            unseen = Sub(one, seen)
            penalty = Mul(unseen, large)
            bias = Unsqueeze(penalty, axis)
            masked = Add(scores, bias)
            shares = Softmax<axis = -1>(masked)
            mixed = MatMul(shares, values)
            up = MatMul(mixed, wu)
            bent = Relu(up)
            down = MatMul(bent, wd)
            hidden = Add(down, bd)
        }}""",
        table=normal(len(VOCABULARY), 32, seed=7) * gain,
        one=np.float32(1),
        large=np.float32(-1e9),
        axis=[1],
        **weights | replaced,
    )


def texts(count):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(VOCABULARY[4:], random.integers(3, 20))) for _ in range(count)]
