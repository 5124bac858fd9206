"""Models that are stamped as newer than ONNX Runtime reads, though they use nothing new.

The onnx library stamps a model with its own newest versions, and is often a release ahead.
"""

from collections.abc import Callable
from functools import partial

import onnx
from onnx import defs, helper

from duolane.backends.ort.session import open_session
from duolane.models.errors import BadModel
from duolane.models.onnx_file import all_nodes

# Versions that every ONNX Runtime reads.
_OLD_IR = 7
_OLD_OPSET = 13

# For each domain, the last operator set that they have all implemented.
_SETTLED = {"": 21, defs.ONNX_ML_DOMAIN: 3}


def convert_down(model: onnx.ModelProto, lacks_kernel: bool = False) -> bool:
    """Lower the model's IR and opset versions, and nothing else. Returns whether any changed.

    `lacks_kernel` says that ONNX Runtime reads its operator set, but has not implemented all of it.
    """
    lowered = [_lower_opset(model, domain, lacks_kernel) for domain in ("", defs.ONNX_ML_DOMAIN)]
    return _lower_ir(model) or any(lowered)


def _lower_ir(model: onnx.ModelProto) -> bool:
    if model.ir_version <= _OLD_IR or _is_read(model.ir_version, "", _OLD_OPSET):
        return False
    newest = _newest(lambda ir: _is_read(ir, "", _OLD_OPSET), onnx.IR_VERSION)
    # A new IR version adds fields, or types. ONNX Runtime refuses the types by itself.
    size = model.ByteSize()
    model.DiscardUnknownFields()
    if model.ByteSize() != size:
        raise BadModel(
            f"The model has IR version {model.ir_version}, and uses parts of it that are unknown "
            f"here. ONNX Runtime reads up to {newest}, so make it again with "
            f"`onnx.helper.make_model(graph, ir_version={newest})`."
        )
    model.ir_version = newest
    return True


def _lower_opset(model: onnx.ModelProto, domain: str, lacks_kernel: bool) -> bool:
    imports = [*model.opset_import, *(each for f in model.functions for each in f.opset_import)]
    stamps = [each for each in imports if _domain(each) == domain]
    own = max((stamp.version for stamp in stamps), default=0)
    is_read = partial(_is_read, _OLD_IR, domain)
    if own <= _SETTLED[domain] or (is_read(own) and not lacks_kernel):
        return False
    known = defs.onnx_ml_opset_version() if domain else defs.onnx_opset_version()
    newest = _newest(is_read, known)
    used = {node.op_type for node in all_nodes(model) if _domain(node) == domain}

    def revised(opset: int) -> list[str]:
        return sorted(op for op in used if _since(op, own, domain) != _since(op, opset, domain))

    # The oldest will do best, since kernels for an operator's revision come releases after it.
    for opset in range(_SETTLED[domain], min(own, newest + 1)) if own <= known else ():
        if not revised(opset) or (not domain and _converts_unchanged(model, opset)):
            for stamp in stamps:
                stamp.version = min(stamp.version, opset)
            return True
    if own <= newest:
        return False
    doubtful = revised(newest) if own <= known else sorted(used)
    export = "" if domain else f", or `torch.onnx.export(..., opset_version={newest})`"
    raise BadModel(
        f"The model has version {own} of the operator set {domain or 'ai.onnx'}, and ONNX "
        f"Runtime reads up to {newest}, in which {', '.join(doubtful):.200} may not mean the "
        "same. Make it again with `onnx.helper.make_model(graph, opset_imports="
        f'[onnx.helper.make_opsetid("{domain}", {newest})])`{export}.'
    )


def _converts_unchanged(model: onnx.ModelProto, opset: int) -> bool:
    """Whether ONNX's version converter leaves every node as it is, at this older opset."""
    if model.functions:  # it does not look into them
        return False
    try:
        converted = onnx.version_converter.convert_version(model, opset)
    except Exception:  # its C++ exceptions share no narrower base
        return False
    return list(map(_meaning, all_nodes(converted))) == list(map(_meaning, all_nodes(model)))


def _meaning(node: onnx.NodeProto) -> tuple[object, ...]:
    """What to compare of a node. Not graphs and tensors, which the converter always rewrites."""
    attributes = {
        each.name: None
        if each.HasField("g") or each.HasField("t")
        else helper.get_attribute_value(each)
        for each in node.attribute
    }
    return node.op_type, list(node.input), list(node.output), attributes


def _since(op: str, opset: int, domain: str) -> int | None:
    """The version of the operator that is in this set."""
    try:
        return int(defs.get_schema(op, opset, domain).since_version)
    except defs.SchemaError:
        return None


def _domain(part: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if part.domain == "ai.onnx" else str(part.domain)


def _newest(is_read: Callable[[int], bool], known: int) -> int:
    return next(filter(is_read, range(known, 0, -1)))


def _is_read(ir: int, domain: str, opset: int) -> bool:
    """Whether ONNX Runtime loads these versions. It cannot be asked, so a tiny model is tried."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    stamps = [helper.make_opsetid(*each) for each in {"": _OLD_OPSET, domain: opset}.items()]
    probe = helper.make_model(graph, ir_version=ir, opset_imports=stamps)
    try:
        open_session(probe.SerializeToString(), threads=1)
    except BadModel:
        return False
    return True
