"""The part of the compiler that needs no device, shared by the OpenCL engine and the overlay.

A model is imported from ONNX as a `Graph`, partitioned between a device and the host, optimised by
passes and, if it is too large, cut into tiles. What depends on the device is passed in.
"""
