"""The steps of sentence-transformers that a config cannot express, added to an encoder's graph.

These are dense layers, layer norms and several poolings side by side.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import onnx

from duolane.models.errors import BadModel
from duolane.models.library import Document, ModelFiles
from duolane.models.library.files import CONFIG, MODULES
from duolane.models.library.text import (
    POOLED,
    POOLINGS,
    WEIGHTED_MODULES,
    pooling_modes,
    read_modules,
)
from duolane.models.onnx_file import declared_shape
from duolane.models.processing.synthetic import is_mask
from duolane.models.signature import OnnxSignature
from duolane.models.spec import VARIABLE, Tensor, Tensors

_WEIGHTS = "model.safetensors"
_OLDEST_OPSET = 11
_AXES_ARE_INPUTS_FROM = {"ReduceSum": 13, "Unsqueeze": 13, "ReduceMax": 18, "ReduceMean": 18}
_FLOATS = {
    "F64": onnx.TensorProto.DOUBLE,
    "F32": onnx.TensorProto.FLOAT,
    "F16": onnx.TensorProto.FLOAT16,
    "BF16": onnx.TensorProto.BFLOAT16,
}


@dataclass(frozen=True, slots=True)
class Layer:
    kind: str
    config: Document
    weights: str | None  # the file


@dataclass(frozen=True, slots=True)
class Layers:
    poolings: list[str]
    after: list[Layer]
    files: list[str]  # that they are read from


class _Builder:
    """Appends nodes to a graph. A float or an array among a node's inputs becomes a constant."""

    def __init__(self, graph: onnx.GraphProto, opset: int) -> None:
        self._graph, self._opset = graph, opset

    def __call__(self, op: str, *inputs: str | float | Tensor, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        if "axes" in attributes and self._opset >= _AXES_ARE_INPUTS_FROM[op]:
            names.append(self._constant(np.array(attributes.pop("axes"), np.int64)))
        output = f"{POOLED}/{op}_{len(self._graph.node)}"
        self._graph.node.append(onnx.helper.make_node(op, names, [output], output, **attributes))
        return output

    def _constant(self, value: float | Tensor) -> str:
        name = f"{POOLED}/constant_{len(self._graph.initializer)}"
        array = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        self._graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name


def _gelu(add: _Builder, x: str) -> str:
    return add("Mul", add("Mul", x, add("Add", add("Erf", add("Div", x, 2**0.5)), 1.0)), 0.5)


_ACTIVATIONS: Mapping[str, Callable[[_Builder, str], str]] = {
    "Identity": lambda add, x: x,
    "Tanh": lambda add, x: add("Tanh", x),
    "ReLU": lambda add, x: add("Relu", x),
    "Sigmoid": lambda add, x: add("Sigmoid", x),
    "SiLU": lambda add, x: add("Mul", x, add("Sigmoid", x)),
    "GELU": _gelu,
}


def needs_layers(files: ModelFiles, model: OnnxSignature) -> bool:
    """Whether the model has steps that neither its graph nor a config's `text` section does."""
    modules = dict(read_modules(files))
    if model.output(POOLED) or "Pooling" not in modules:
        return False
    pooling = files.document(str(PurePosixPath(modules["Pooling"], CONFIG)))
    return len(pooling_modes(pooling)) > 1 or not modules.keys().isdisjoint(WEIGHTED_MODULES)


def read_layers(files: ModelFiles) -> Layers:
    """The steps after the encoder, without their weights. Raises BadModel if one is unknown."""
    steps = [step for step in read_modules(files) if step[0] not in ("Transformer", "Dropout")]
    kinds = [kind for kind, _ in steps]
    if kinds[:1] != ["Pooling"] or not {*kinds[1:]} <= {*WEIGHTED_MODULES, "Normalize"}:
        raise BadModel(
            f"{MODULES} has the steps {kinds!r:.200}. Duolane follows a Pooling, and then any of "
            "Dense, LayerNorm and Normalize."
        )
    layers, needed = [], []
    for kind, folder in steps:
        config, weights = (str(PurePosixPath(folder, name)) for name in (CONFIG, _WEIGHTS))
        if kind in ("Pooling", "Dense") and config not in files.names:
            raise BadModel(f"The {CONFIG} of the {kind} in {MODULES} is missing.")
        if kind in WEIGHTED_MODULES and weights not in files.names:
            raise BadModel(
                f"The {kind} in {MODULES} has no {weights:.100}, and Duolane never opens pickled "
                "weights. Saving the model again with sentence-transformers writes that file."
            )
        layer = Layer(kind, files.document(config), weights if kind in WEIGHTED_MODULES else None)
        _check(layer)
        layers.append(layer)
        needed += [file for file in (config, layer.weights) if file and file in files.names]
    modes = pooling_modes(layers[0].config)
    if not POOLINGS.keys() >= {*modes}:
        raise BadModel(f"The pooling is {modes!r:.200}, which Duolane lacks.")
    return Layers([POOLINGS[mode] for mode in modes], layers[1:], needed)


def append_layers(model: onnx.ModelProto, layers: Layers, files: ModelFiles) -> None:
    """Give the model one more output, `sentence_embedding`. Its external data is not read."""
    graph = model.graph
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if opset < _OLDEST_OPSET:
        raise BadModel(f"Pooling in the graph needs opset {_OLDEST_OPSET}, and it has {opset}.")
    outputs = {output.name: output for output in graph.output}
    tokens = outputs.get("token_embeddings") or outputs.get("last_hidden_state") or graph.output[0]
    shape = declared_shape(tokens) or (VARIABLE,) * 3
    if len(shape) != 3:
        raise BadModel(f"Output {tokens.name!r} is {list(shape)}, not a vector for each token.")

    add = _Builder(graph, opset)
    x = add("Cast", tokens.name, to=onnx.TensorProto.FLOAT)
    if masks := [value.name for value in graph.input if is_mask(value.name)]:
        mask = add("Unsqueeze", add("Cast", masks[0], to=onnx.TensorProto.FLOAT), axes=[2])
    else:  # every token counts
        mask = add("Add", add("Mul", add("ReduceMax", x, axes=[2]), 0.0), 1.0)
    pooled = [_pool(add, mode, x, mask) for mode in layers.poolings]
    x = add("Concat", *pooled, axis=1) if len(pooled) > 1 else pooled[0]
    width = shape[2] if shape[2] == VARIABLE else shape[2] * len(pooled)
    for layer in layers.after:
        weights = _read_weights(layer, files, width)
        if layer.kind == "Dense":
            x, width = _dense(add, x, layer.config, weights), len(weights["linear.weight"])
        elif layer.kind == "LayerNorm":
            x = _layer_norm(add, x, weights)
        else:
            length = add("Sqrt", add("ReduceSum", add("Mul", x, x), axes=[1]))
            x = add("Div", x, add("Max", length, 1e-12))
    graph.node.append(onnx.helper.make_node("Identity", [x], [POOLED]))
    rows = graph.input[0].type.tensor_type.shape.dim[:1]
    batch = (rows[0].dim_param or rows[0].dim_value or None) if rows else None
    sizes = [batch, None if width == VARIABLE else width]
    graph.output.append(onnx.helper.make_tensor_value_info(POOLED, onnx.TensorProto.FLOAT, sizes))


def _activation(config: Document) -> str:
    """A name from a table: the library would import whatever the config says."""
    path = str(config.get("activation_function", "torch.nn.Tanh"))
    return path.rpartition(".")[2] if path.startswith("torch.nn.") else path


def _check(layer: Layer) -> None:
    if layer.kind == "Dense" and _activation(layer.config) not in _ACTIVATIONS:
        raise BadModel(
            f"The Dense in {MODULES} has the activation {_activation(layer.config)!r:.100}. "
            f"Duolane has {', '.join(_ACTIVATIONS)}."
        )
    for key in ("module_input_name", "module_output_name"):
        if (name := layer.config.get(key)) not in (None, POOLED):
            raise BadModel(f"The {layer.kind} in {MODULES} works on {name!r:.100}, not {POOLED}.")


def _read_weights(layer: Layer, files: ModelFiles, width: int) -> Tensors:
    """In FP32. `width` is that of the layer's input."""
    if not layer.weights:
        return {}
    from safetensors import SafetensorError, deserialize

    try:
        stored = deserialize(files.fetch(layer.weights).read_bytes())  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise BadModel(f"{layer.weights} is damaged: {error}") from error
    weights = {}
    for name, tensor in stored:
        if tensor["dtype"] not in _FLOATS:
            raise BadModel(f"{name!r:.100} in {layer.weights} is {tensor['dtype']}, not a float.")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(_FLOATS[tensor["dtype"]])
        values = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
        weights[name] = values.astype(np.float32)
    shapes = _shapes(layer, width)
    for name, shape in shapes.items():
        found = list(weights[name].shape) if name in weights else "missing"
        if found != shape:
            raise BadModel(f"{name} in {layer.weights} should be {shape}, but it is {found}.")
    return {name: weights[name] for name in shapes}


def _shapes(layer: Layer, width: int) -> Mapping[str, Sequence[int]]:
    config = layer.config
    if width == VARIABLE:
        width = config["in_features" if layer.kind == "Dense" else "dimension"]
    if layer.kind == "LayerNorm":
        return {"norm.weight": [width], "norm.bias": [width]}
    shapes = {"linear.weight": [config["out_features"], width]}
    if config.get("bias", True):
        shapes["linear.bias"] = [config["out_features"]]
    if config.get("use_residual") and config["out_features"] != width:
        shapes["residual.weight"] = shapes["linear.weight"]
    return shapes


def _pool(add: _Builder, mode: str, x: str, mask: str) -> str:
    """From [batch, tokens, width] and a mask of [batch, tokens, 1], in ways that can be packed."""
    if mode == "cls":
        return add("Gather", x, np.array(0, np.int64), axis=1)
    if mode == "max":
        kept = add("Where", add("Greater", mask, 0.0), x, float(np.finfo(np.float32).min))
        return add("ReduceMax", kept, axes=[1], keepdims=0)
    shares = mask
    if mode in ("weighted_mean", "last"):
        shares = add("Mul", add("CumSum", mask, np.array(1, np.int64)), mask)
    if mode == "last":
        is_last = add("Equal", shares, add("ReduceSum", mask, axes=[1]))
        shares = add("Cast", is_last, to=onnx.TensorProto.FLOAT)
    count = add("Max", add("ReduceSum", shares, axes=[1], keepdims=0), 1e-9)
    total = add("ReduceSum", add("Mul", x, shares), axes=[1], keepdims=0)
    return add("Div", total, add("Sqrt", count) if mode == "mean_sqrt_len" else count)


def _dense(add: _Builder, x: str, config: Document, weights: Tensors) -> str:
    y = add("MatMul", x, weights["linear.weight"].T)
    if "linear.bias" in weights:
        y = add("Add", y, weights["linear.bias"])
    y = _ACTIVATIONS[_activation(config)](add, y)
    if "residual.weight" in weights:
        x = add("MatMul", x, weights["residual.weight"].T)
    return add("Add", y, x) if config.get("use_residual") else y


def _layer_norm(add: _Builder, x: str, weights: Tensors) -> str:
    centred = add("Sub", x, add("ReduceMean", x, axes=[1]))
    variance = add("ReduceMean", add("Mul", centred, centred), axes=[1])
    scaled = add("Div", centred, add("Sqrt", add("Add", variance, 1e-5)))
    return add("Add", add("Mul", scaled, weights["norm.weight"]), weights["norm.bias"])
