"""Text embeddings through the REST API, beside bare ONNX Runtime, OpenVINO and Infinity.

The parts are `latency`, `bulk`, `queries` and `memory`. Each has a module with a `measure`.
"""
