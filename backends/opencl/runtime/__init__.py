"""Binds a plan to a device and replays it. Knows nothing of graphs or ONNX."""
