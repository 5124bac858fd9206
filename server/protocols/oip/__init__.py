"""The Open Inference Protocol (KServe v2, Triton), over HTTP and gRPC."""
