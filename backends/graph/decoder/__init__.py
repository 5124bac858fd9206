"""Reads a decoder-only language model out of an ONNX graph, as layers and their weights."""
