"""ONNX in, a plan out. Needs no driver."""
