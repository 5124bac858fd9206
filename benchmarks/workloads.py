"""The models that the benchmarks run, built or downloaded once into the user's cache."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from platformdirs import user_cache_path
from safetensors.numpy import load_file

from duolane.models.zoo.resnet import resnet

TEXT_MODELS = ("minilm", "e5-small", "bert-base")
EXPORTS = user_cache_path("duolane") / "benchmarks" / "exports"  # `make text-models` fills it

_MINILM = "Xenova/all-MiniLM-L6-v2"


def mlp(widths: Sequence[int]) -> onnx.ModelProto:
    """Seeded dense layers with ReLU between them, from `x` to `y`."""
    random = np.random.default_rng(0)
    nodes, weights, value = [], [], "x"
    for i, (inputs, outputs) in enumerate(pairwise(widths)):
        if i:
            nodes.append(helper.make_node("Relu", [value], [value := f"relu{i}"]))
        for name, shape in ((f"w{i}", (inputs, outputs)), (f"b{i}", (outputs,))):
            values = random.normal(0, inputs**-0.5, shape).astype(np.float32)
            weights.append(numpy_helper.from_array(values, name))
        result = "y" if i == len(widths) - 2 else f"dense{i}"
        nodes.append(helper.make_node("Gemm", [value, f"w{i}", f"b{i}"], [value := result]))
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", widths[0]])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", widths[-1]])
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _timm_resnet(name: str) -> onnx.ModelProto:
    return resnet(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))


def light(name: str) -> onnx.ModelProto:
    """A network from the onnx wheel, with seeded random weights in place of its constant ones."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, random = model.graph, np.random.default_rng(0)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    norms = [node for node in graph.node if node.op_type == "BatchNormalization"]
    positive = {name for node in norms for name in (node.input[1], node.input[4])}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = numpy_helper.to_array(stored[node.input[0]])
        if node.output[0] in positive:
            values = 0.5 + random.random(shape, np.float32)
        else:  # scaled so that activations neither die out nor blow up
            fan_in = max(np.prod(shape[1:]) if shape[0] > 1 else shape[-1], 1)
            scale = (1.5 / fan_in) ** 0.5 if len(shape) > 1 else 0.1
            values = random.standard_normal(shape, np.float32) * np.float32(scale)
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.initializer.remove(stored[node.input[0]])
        graph.node.remove(node)
    # An initializer that is also an input may be overridden, which keeps engines from folding it.
    for value in [value for value in graph.input if value.name in stored]:
        graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return model


def _ultraface() -> onnx.ModelProto:
    path = user_cache_path("duolane") / "benchmarks" / "version-RFB-320.onnx"
    if not path.exists():
        raise FileNotFoundError(f"UltraFace is not downloaded for you: put it at {path}.")
    model = onnx.load(path)
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in stored]:
        model.graph.input.remove(value)
    return model


BUILDERS: dict[str, Callable[[], onnx.ModelProto]] = {
    "resnet18": partial(_timm_resnet, "resnet18"),
    "resnet50": partial(_timm_resnet, "resnet50"),
    "googlenet": partial(light, "inception_v1"),
    "squeezenet": partial(light, "squeezenet"),
    "ultraface": _ultraface,
    "minilm": lambda: onnx.load(hf_hub_download(_MINILM, "onnx/model.onnx")),
    "wide": partial(mlp, (512, 2048, 2048, 2048, 16)),
    "tiny": partial(mlp, (16, 32, 4)),
}


def model_file(name: str, builder: Callable[[], onnx.ModelProto] | None = None) -> Path:
    """`builder` is for a model that is not one of BUILDERS."""
    path = user_cache_path("duolane") / "benchmarks" / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_suffix(".partial")
        staged.write_bytes((builder or BUILDERS[name])().SerializeToString())
        staged.replace(path)
    return path


def text_files(name: str) -> dict[str, Path]:
    """A text model's files, by the names that Transformers gives them."""
    settings = ("config.json", "tokenizer.json", "tokenizer_config.json")
    if name == "minilm":
        files = {file: Path(hf_hub_download(_MINILM, file)) for file in settings}
        return files | {"model.onnx": model_file(name)}
    if not (EXPORTS / name / "model.onnx").exists():
        raise SystemExit(f"{name} is not exported yet. Run `make text-models`.")
    return {file: EXPORTS / name / file for file in (*settings, "model.onnx")}
