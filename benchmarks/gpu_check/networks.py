"""GoogLeNet, ResNet-50 and an encoder of BERT's size, with seeded weights and nothing downloaded.

Each is written once, over layers that either write ONNX or run in PyTorch, so all engines get the
same network. Batch norms are left out, as every engine would fold them into their convolutions.
"""

import zlib
from typing import Any

import numpy as np

from duolane.models.spec import Tensor, Tensors

Layers = Any  # OnnxLayers or TorchLayers

CLASSES, WORDS, PLACES = 1000, 30522, 512
ENCODERS = {False: (12, 768, 12), True: (1, 32, 2)}  # layers, width and heads, by `is_small`

# Each module's widths: 1x1, 3x3 with its reduction, 5x5 with its reduction, and after the pool.
# None is a pool between modules.
_INCEPTIONS = (
    *((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64), None),
    *((192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64), (128, 128, 256, 24, 64, 64)),
    *((112, 144, 288, 32, 64, 64), (256, 160, 320, 32, 128, 128), None),
    *((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


def weights(name: str, shape: tuple[int, ...], spread: float, mean: float = 0) -> Tensor:
    random = np.random.default_rng(zlib.crc32(name.encode()))
    return random.standard_normal(shape, np.float32) * np.float32(spread) + np.float32(mean)


def conv_spread(inputs: int, size: int, relu: bool) -> float:
    """So that the input's share of the output neither dies out nor outgrows FP16."""
    return ((2 if relu else 0.25) / (inputs * size * size)) ** 0.5


def googlenet(layers: Layers, x: Any, is_small: bool) -> Any:
    shrink = 8 if is_small else 1
    x = layers.lrn(layers.max_pool(layers.conv("stem", x, 64 // shrink, 7, 2), 2))
    if not is_small:
        x = layers.conv("stem3", layers.conv("stem2", x, 64, 1), 192, 3)
        x = layers.max_pool(layers.lrn(x), 2)
    for i, widths in enumerate(_INCEPTIONS[:1] if is_small else _INCEPTIONS):
        if widths is None:
            x = layers.max_pool(x, 2)
            continue
        one, before_three, three, before_five, five, pooled = (w // shrink for w in widths)
        x = layers.concat(
            layers.conv(f"{i}a", x, one, 1),
            layers.conv(f"{i}c", layers.conv(f"{i}b", x, before_three, 1), three, 3),
            layers.conv(f"{i}e", layers.conv(f"{i}d", x, before_five, 1), five, 5),
            layers.conv(f"{i}f", layers.max_pool(x, 1), pooled, 1),
        )
    return layers.dense("classes", layers.mean_pool(x), CLASSES // shrink)


def resnet50(layers: Layers, x: Any, is_small: bool) -> Any:
    base = 4 if is_small else 64
    x = layers.max_pool(layers.conv("stem", x, base, 7, 2), 2)
    for stage, blocks in enumerate((1,) if is_small else (3, 4, 6, 3)):
        for block in range(blocks):
            name, width, stride = f"{stage}.{block}", base << stage, 2 if stage and not block else 1
            y = layers.conv(f"{name}b", layers.conv(f"{name}a", x, width, 1), width, 3, stride)
            y = layers.conv(f"{name}c", y, 4 * width, 1, relu=False)
            x = x if block else layers.conv(f"{name}d", x, 4 * width, 1, stride, relu=False)
            x = layers.relu(layers.add(x, y))
    return layers.dense("classes", layers.mean_pool(x), 10 if is_small else CLASSES)


def encoder(layers: Layers, ids: Any, mask: Any, is_small: bool) -> Any:
    depth, width, heads = ENCODERS[is_small]
    x, bias = layers.norm("embedded", layers.embed(ids, width)), layers.hiding(mask)
    for i in range(depth):
        q, k, v = (layers.dense(f"{i}{part}", x, width) for part in "qkv")
        mixed = layers.dense(f"{i}out", layers.attention(q, k, v, bias, heads), width)
        x = layers.norm(f"{i}a", layers.add(mixed, x))
        wide = layers.gelu(layers.dense(f"{i}up", x, 4 * width))
        x = layers.norm(f"{i}b", layers.add(layers.dense(f"{i}down", wide, width), x))
    return x


NETWORKS = {"googlenet": googlenet, "resnet50": resnet50, "encoder": encoder}


def sample(name: str, rows: int, is_small: bool) -> Tensors:
    """The first rows of a larger sample are those of a smaller one."""
    random = np.random.default_rng(0)
    if name == "encoder":
        ids = random.integers(0, WORDS, (rows, 12 if is_small else 128))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    side = 32 if is_small else 224
    # Of several contrasts, since all noise of one gets much the same answer.
    contrasts = np.resize(np.float32([1, 0.5, 1.5, 0.75, 1.25]), (rows, 1, 1, 1))
    return {"input": contrasts * random.standard_normal((rows, 3, side, side), np.float32)}
