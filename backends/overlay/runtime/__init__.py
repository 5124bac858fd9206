"""Runs programs on the engine. Imports neither the compiler nor onnx."""
