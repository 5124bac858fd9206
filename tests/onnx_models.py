"""Small models for tests, written in ONNX's text format."""

import io
from itertools import pairwise

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

from duolane.models.zoo.resnet import resnet, untrained_weights


def model(text, **weights):
    parsed = parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]> m {text}'
    )
    parsed.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()
    )
    return parsed


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def scale(factor):
    return model("(float[N, 3] x) => (float[N, 3] y) { y = Mul(x, k) }", k=np.float32(factor))


def mlp(*widths):
    layers = "".join(
        f"d{i} = MatMul(h{i}, w{i}) h{i + 1} = Relu(d{i}) " for i in range(len(widths) - 1)
    )
    weights = {
        f"w{i}": normal(*pair, seed=i) / pair[0] ** 0.5 for i, pair in enumerate(pairwise(widths))
    }
    head = f"(float[N, {widths[0]}] x) => (float[N, {widths[-1]}] y)"
    return model(
        f"{head} {{ h0 = Identity(x) {layers} y = Identity(d{len(widths) - 2}) }}", **weights
    )


def small_resnet():
    return resnet(untrained_weights((32, 64), classes=4))


def attention():
    """Embeds tokens and lets them attend to each other under a mask, as a text encoder does."""
    return model(
        """(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, L, 8] hidden) {
            x = Gather(table, input_ids)
            keys = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(x, keys)
            seen = Cast<to = 1>(attention_mask)
            unseen = Sub(one, seen)
            penalty = Mul(unseen, large)
            bias = Unsqueeze(penalty, axis)
            masked = Add(scores, bias)
            weights = Softmax<axis = -1>(masked)
            hidden = MatMul(weights, x)
        }""",
        table=normal(100, 8) / 2,
        one=np.float32(1),
        large=np.float32(-1e9),
        axis=[1],
    )


def reference(onnx_model, inputs):
    session = onnxruntime.InferenceSession(
        onnx_model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_matches(outputs, onnx_model, inputs):
    """That an answer's outputs are what ONNX Runtime gives for these inputs alone."""
    expected = reference(onnx_model, inputs)
    assert outputs
    for name, values in outputs.items():
        assert np.shape(values) == expected[name].shape
        tolerance = 1e-4 * np.abs(expected[name]).max(initial=1e-6)
        np.testing.assert_allclose(values, expected[name], atol=tolerance, rtol=0)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()
