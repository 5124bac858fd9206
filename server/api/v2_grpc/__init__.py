"""The Open Inference Protocol over gRPC."""

import os

# Read at import. Our children exec at once, and gRPC would halt its threads around every fork.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
