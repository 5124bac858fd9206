"""Preprocessing of pictures and texts into tensors, and postprocessing of the outputs."""
