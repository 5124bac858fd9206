"""Runs PyTorch's ONNX exporter, and compares what it wrote with the original."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from duolane.models.errors import BadModel
from duolane.models.importers.checkpoint.loading import Network
from duolane.models.importers.checkpoint.trials import without_padding
from duolane.models.processing.compare import difference

OPSET = 18
LARGEST_INLINE = 1 << 30  # bytes of weights. With more, the ONNX file would near protobuf's limit


class _Graph(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self._network = network.model, network

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        outputs = self._network.call(**dict(zip(self._network.inputs, tensors, strict=True)))
        return tuple(outputs[name] for name in self._network.outputs)


def write_onnx(network: Network, file: Path) -> None:
    example = tuple(torch.tensor(network.trials.inputs[0][name]) for name in network.inputs)
    with torch.no_grad():
        program = torch.onnx.export(
            _Graph(network).eval(),
            example,
            input_names=network.inputs,
            output_names=network.outputs,
            dynamic_shapes=((network.trials.axes,) * len(example),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    # These hold paths and addresses, which would make each export a new version.
    ClearMetadataAndDocStringPass()(program.model)
    size = sum(each.const_value.nbytes for each in program.model.graph.initializers.values())
    program.save(file, external_data=size > LARGEST_INLINE)


def compare(network: Network, file: Path) -> str:
    """A note on how closely the export matches the original. Raises BadModel if it does not."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised too
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch runs next
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    largest = 0.0
    for inputs in network.trials.inputs:
        shape = list(inputs[network.inputs[0]].shape)
        expected = without_padding(network.run(inputs), inputs)
        try:
            outputs = session.run(network.outputs, {name: inputs[name] for name in network.inputs})
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise BadModel(f"The export fails on an input of {shape}: {error!s:.500}") from error
        actual = without_padding(dict(zip(network.outputs, outputs, strict=True)), inputs)
        if problem := difference(expected, actual):
            raise BadModel(f"The export differs from the original on {shape}: {problem}.")
        gaps = (np.nan_to_num(np.abs(actual[name] - x)).max() for name, x in expected.items())
        largest = max(largest, *map(float, gaps))
    count = len(network.trials.inputs)
    return f"It agrees with the original on inputs of {count} shapes, to within {largest:.1e}."
