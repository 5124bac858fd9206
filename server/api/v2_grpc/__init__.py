"""The Open Inference Protocol over gRPC.

The transport is our own. grpcio shows nothing of a message until it is whole, copies it in one step
with the GIL held, and cannot take back an answer, so no limit on time or memory would hold with it.
"""
