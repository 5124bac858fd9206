"""Small models with ONNX Runtime's own operators."""

from typing import Any

import numpy as np
import onnx

from tests.backends.graphs import Net


class ContribNet(Net):
    def fused(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add(op, *inputs, domain="com.microsoft", **attributes)

    def integers(self, values: Any) -> str:
        return self.feed(np.array(values, np.int32))

    def levels(self, *shape: int, dtype: type = np.int8) -> str:
        limits = np.iinfo(dtype)
        return self.constant(self._random.integers(limits.min, limits.max + 1, shape, dtype))

    def scales(self, *shape: int) -> str:
        return self.constant(np.asarray(self._random.uniform(0.001, 0.003, shape), np.float32))

    def model(self, *outputs: str) -> onnx.ModelProto:
        model = super().model(*outputs)
        for port in [port for port in model.graph.output if not port.name]:
            model.graph.output.remove(port)
        model.opset_import.add(domain="com.microsoft", version=1)
        model.opset_import.add(domain="ai.onnx.ml", version=1)
        return model
