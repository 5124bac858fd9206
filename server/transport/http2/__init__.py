"""HTTP/2 for gRPC, on the same event loop as HTTP/1.1.

grpcio is not used. It shows nothing of a message until it is whole, copies it with the GIL held,
and cannot drop an unread answer, so no limit on time or memory would hold with it.
"""
