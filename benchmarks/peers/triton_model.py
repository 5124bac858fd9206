"""The model as Triton's Python backend calls it."""

from typing import Any

import triton_python_backend_utils as triton
from served_model import ServedModel


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = ServedModel()

    def execute(self, requests: list[Any]) -> list[Any]:
        model = self._model
        rows = [request.inputs()[0].as_numpy() for request in requests]
        return [
            triton.InferenceResponse([triton.Tensor(model.output_name, output)])
            for output in model.run(rows)
        ]
