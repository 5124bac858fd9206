"""Generates text with kernels of our own, for the decoders that backends/graph/decoder reads."""
