"""The model behind Mosec."""

import os
from typing import Any

import numpy as np
from mosec import Server, Worker
from served_model import ROUTE, ServedModel


class Inference(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._model = ServedModel()

    def deserialize(self, data: bytes) -> np.ndarray:
        return self._model.decode(data)

    def forward(self, data: Any) -> Any:
        return self._model.run(data) if self.max_batch_size > 1 else self._model.run([data])[0]

    def serialize(self, data: np.ndarray) -> bytes:
        return self._model.encode(data)


if __name__ == "__main__":
    server = Server()
    max_batch = int(os.environ["PEER_MAX_BATCH"])
    server.append_worker(Inference, max_batch_size=max_batch, max_wait_time=1, route=ROUTE)
    server.run()
