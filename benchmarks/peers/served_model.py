"""The model inside each peer: ONNX Runtime with Duolane's options, and the least decoding."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
import orjson

FILE = Path(os.environ["PEER_MODEL"])
ROUTE = f"/v2/models/{FILE.stem}/infer"
SPEAKS_JSON = os.environ.get("PEER_JSON") == "1"


class ServedModel:
    """Has one FP32 input and one output. A request holds one row."""

    def __init__(self) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = int(os.environ["PEER_THREADS"])
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = ort.InferenceSession(FILE, options, providers=["CPUExecutionProvider"])
        (declared,) = self._session.get_inputs()
        self.input_name: str = declared.name
        self.output_name: str = self._session.get_outputs()[0].name
        self._shape = (1, *declared.shape[1:])
        self._input_bytes = 4 * math.prod(self._shape)

    def run(self, rows: Sequence[np.ndarray]) -> list[np.ndarray]:
        batch = rows[0] if len(rows) == 1 else np.concatenate(rows)
        (output,) = self._session.run(None, {self.input_name: batch})
        return [output[row : row + 1] for row in range(len(rows))]

    def decode(self, body: bytes) -> np.ndarray:
        if SPEAKS_JSON:
            (given,) = orjson.loads(body)["inputs"]
            return np.array(given["data"], np.float32).reshape(given["shape"])
        # A binary v2 request ends with its tensor.
        offset = len(body) - self._input_bytes
        return np.frombuffer(body, np.float32, offset=offset).reshape(self._shape)

    def encode(self, output: np.ndarray) -> bytes:
        if not SPEAKS_JSON:
            return output.tobytes()
        described = {"name": self.output_name, "shape": output.shape, "data": output.ravel()}
        return orjson.dumps({"outputs": [described]}, option=orjson.OPT_SERIALIZE_NUMPY)
