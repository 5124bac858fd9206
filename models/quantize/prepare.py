"""Prepares a model for quantizing: folds constants and batch norms, and names every node."""

from pathlib import Path

import onnx
import onnxruntime as ort

from duolane.models.errors import BadModel

PER_CHANNEL_OPSET = 13
_FIRST_IR_WITH_IT = 7
_FATAL_ONLY = 4


def prepared(
    original: onnx.ModelProto, scratch: Path, keep_matmuls: bool = False
) -> onnx.ModelProto:
    """Without `keep_matmuls`, a MatMul and its bias may become one Gemm."""
    model = _folded(_upgraded(original), scratch / "folded.onnx", keep_matmuls)
    used = {"", *(opset.domain for opset in original.opset_import)}
    used.update(node.domain for node in model.graph.node)
    for opset in [opset for opset in model.opset_import if opset.domain not in used]:
        model.opset_import.remove(opset)  # ONNX Runtime lists every domain that it knows
    names: set[str] = set()
    for node in model.graph.node:
        if node.op_type == "Sum" and len(node.input) == 2:
            node.op_type = "Add"  # which engines can do in integers
        node.name = node.name or next(filter(None, node.output), node.op_type)
        while node.name in names:
            node.name += "_"
        names.add(node.name)
    return model


def _upgraded(original: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    # An initializer that is also an input may be overridden, so it would not count as constant.
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in stored]:
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_IT)
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    if min(versions, default=PER_CHANNEL_OPSET) >= PER_CHANNEL_OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    except Exception as error:  # its C++ exceptions share no narrower base
        raise BadModel(
            f"The model has operator set {min(versions)}, and could not be converted to "
            f"{PER_CHANNEL_OPSET}, which quantizing needs. Export it again with a newer one."
        ) from error


def _folded(model: onnx.ModelProto, file: Path, keep_matmuls: bool) -> onnx.ModelProto:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    # The higher levels bring in operators that only ONNX Runtime has.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(file)
    skipped = ["MatMulAddFusion"] if keep_matmuls else []
    try:
        ort.InferenceSession(
            model.SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=skipped,
        )
    except Exception as error:
        raise BadModel(f"ONNX Runtime cannot simplify the model: {error}") from error
    return onnx.load(file)
