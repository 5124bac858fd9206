"""The operators that ONNX Runtime's optimiser writes, and ONNX's Attention."""

from contextlib import closing
from itertools import product

import numpy as np
import pytest

from duolane.backends.base import load_now
from duolane.backends.graph.passes import optimize
from duolane.backends.opencl.compiler.families import obstacles
from duolane.models.errors import BadInput
from tests.backends.contrib import ContribNet
from tests.backends.engine import Engine

MICROSOFT = {"domain": "com.microsoft"}
PADDED = [[1, 1, 1, 1, 1], [1, 2, 1, 0, -1]]


def attention(net: ContribNet, *optional: str, sizes=(8, 8, 8), **attributes) -> str:
    x, weights, bias = net.input(2, 5, 6), net.weights(6, sum(sizes)), net.weights(sum(sizes))
    if len(set(sizes)) > 1:
        attributes["qkv_hidden_sizes"] = sizes
    return net.fused("Attention", x, weights, bias, *optional, num_heads=2, **attributes)


def embedding(net: ContribNet, ids: list[list[int]], *optional: str) -> list[str]:
    tables = net.weights(9, 8), net.weights(7, 8), net.weights(2, 8)
    inputs = net.integers(ids), net.integers(np.sign(np.abs(ids))), *tables
    affine = net.weights(8), net.weights(8)
    return net.add_several(
        "EmbedLayerNormalization", *inputs, *affine, *optional, outputs=3, **MICROSOFT
    )


def test_attention_takes_every_form_of_mask(engine: Engine) -> None:
    net = ContribNet(opset=11)
    attention(net, sizes=(4, 4, 10), scale=0.7)
    attention(net, unidirectional=1)
    attention(net, net.integers([9, 2]))
    attention(net, net.add("ReduceSum", net.integers(PADDED), axes=[1], keepdims=0))
    attention(net, net.integers([5, 4, 0, 2]), mask_filter_value=-1.5)
    attention(net, net.integers(PADDED), unidirectional=1, mask_filter_value=-1.5)
    attention(net, net.integers(np.arange(50).reshape(2, 5, 5) % 3))
    attention(net, net.integers(PADDED), "", net.input(1, 2, 5, 5))
    attention(net, "", "", net.weights(2, 1, 5, 5), unidirectional=1)
    net.fused("Attention", net.input(1, 1, 4), net.input(4, 12), net.input(12), num_heads=2)
    engine.check(net)


def test_masked_attention_is_one_step_with_a_mask_of_keys() -> None:
    net = ContribNet()
    attention(net, net.integers([5, 2]))
    graph = optimize(net.graph())
    (fused,) = (node for node in graph.nodes if node.op == "FusedAttention")
    assert graph.shape(fused.inputs[3]) == (2, 1, 1, 5)
    products = [node for node in graph.nodes if node.op == "MatMul"]
    assert [node.inputs[1] in graph.constants for node in products] == [True] * 3


def test_multi_head_attention(engine: Engine) -> None:
    net = ContribNet()
    q, k, v, bias = net.input(2, 3, 8), net.input(2, 5, 8), net.input(2, 5, 12), net.weights(28)
    for inputs in (
        (q, k, v),
        (q, k, v, bias, net.integers(PADDED), net.input(2, 2, 3, 5)),
        (q, k, v, "", net.integers([4, 1])),
        (q, net.input(2, 2, 5, 4), net.input(2, 2, 5, 4), net.weights(24)),
    ):
        net.fused("MultiHeadAttention", *inputs, num_heads=2)
    net.fused("MultiHeadAttention", k, k, v, bias, num_heads=4, unidirectional=1, scale=0.3)
    engine.check(net)


def test_the_standard_attention(engine: Engine) -> None:
    net = ContribNet(opset=23)
    q, k, v = net.input(2, 4, 3, 4), net.input(2, 2, 5, 4), net.input(2, 2, 5, 6)
    visible = np.arange(15).reshape(3, 5) % 4 > 0
    visible[1] = False
    net.add("Attention", q, k, v, net.feed(visible), is_causal=1)
    net.add("Attention", q, k, v, net.feed(np.where(visible, 0.5, -np.inf).astype("f")))
    net.add("Attention", q, k, v, net.input(2, 1, 3, 5), softcap=0.8, scale=0.9)
    flat = net.input(2, 5, 8), net.input(2, 5, 4), net.input(2, 5, 3)
    net.add("Attention", *flat, q_num_heads=2, kv_num_heads=1, is_causal=1)
    engine.check(net)


def test_normalisations(engine: Engine) -> None:
    net = ContribNet(opset=11)
    x, gamma, beta, bias = net.input(2, 5, 8), net.weights(8), net.weights(8), net.weights(8)
    net.add("LayerNormalization", x, gamma, beta, epsilon=0.1)
    net.add("SimplifiedLayerNormalization", x, net.weights(5, 8), axis=1)
    net.fused("SkipLayerNormalization", x, net.input(5, 8), gamma)
    outputs = []
    for op, rest in (("SkipLayer", (beta, bias)), ("SkipSimplifiedLayer", (bias,))):
        inputs = x, net.input(2, 5, 8), gamma, *rest
        outputs += net.add_several(f"{op}Normalization", *inputs, outputs=4, **MICROSOFT)[1:3]
    engine.check(net, *(port.name for port in net.model().graph.output if port.name not in outputs))


def test_embeddings(engine: Engine) -> None:
    net, ids = ContribNet(), [[3, 8, 0, 1, 2], [4, 4, 7, 0, 0]]
    embedding(net, ids)
    embedding(net, ids, net.integers(PADDED), net.integers([[6, 5, 4, 3, 2]]))
    tables = net.weights(9, 8), net.weights(5, 8), "", net.weights(8), net.weights(8)
    net.add_several(
        "EmbedLayerNormalization", net.integers(ids), "", *tables, outputs=2, **MICROSOFT
    )
    with closing(load_now(engine.backend, engine.check(net))) as runner:
        for wrong in (-1, 9):
            with pytest.raises(BadInput, match="outside the range"):
                runner.run(net.feeds | {"input0": np.full((2, 5), wrong, np.int32)})


def test_activations_and_products(engine: Engine) -> None:
    net = ContribNet(opset=12)
    x, bias = net.input(3, 8), net.weights(8)
    for op, *inputs in (("Gelu",), ("BiasGelu", bias), ("FastGelu",), ("FastGelu", bias)):
        net.fused(op, x, *inputs)
    net.fused("QuickGelu", x)
    net.fused("QuickGelu", x, alpha=-0.5)
    for a, b in product((0, 1), repeat=2):
        flags = {"transA": a, "transB": b, "transBatchA": b, "transBatchB": a}
        net.fused("FusedMatMul", net.input(3, 3, 3, 3), net.input(3, 3, 3, 3), alpha=0.3, **flags)
    net.fused("FusedMatMul", net.input(2, 8, 3), net.weights(5, 8), transA=1, transB=1)
    net.fused("FusedMatMul", net.input(4, 2, 3), net.input(3, 2, 5), transBatchA=1, transBatchB=1)
    net.fused("FusedMatMul", x, net.input(8), transB=1)
    net.fused("FusedGemm", x, net.weights(8, 8), bias, activation="Relu", alpha=0.5, beta=2.0)
    slope = {"activation": "HardSigmoid", "activation_alpha": 0.4, "activation_beta": 0.3}
    net.fused("FusedGemm", x, net.weights(5, 8), transB=1, **slope)
    engine.check(net)


def test_what_is_declined_says_why(engine: Engine) -> None:
    net = ContribNet()
    attention(net, "", net.input(2, 2, 2, 3, 4))
    attention(net, do_rotary=1)
    attention(net, net.integers(np.ones((2, 1, 5, 5))))
    x = net.input(2, 5, 8)
    net.add_several("MultiHeadAttention", x, x, x, outputs=3, num_heads=2, **MICROSOFT)
    net.add_several("SkipLayerNormalization", x, x, net.weights(8), outputs=4, **MICROSOFT)
    embedding(net, [[1] * 8])
    reasons = obstacles(net.graph(), engine.backend.target).values()
    assert [reason.partition(": ")[2] for reason in reasons] == [
        "a cache of past keys and values is not supported",
        "rotary embeddings are not supported",
        "the shape of its mask is not supported",
        "its optional outputs are not supported",
        "its optional outputs are not supported",
        "the input is longer than its table of positions",
    ]
