"""The gRPC service and its message classes, loaded from the descriptor set of inference.proto.

Generated stubs would tie us to one release of protobuf, and would register the package `inference`
globally, where tritonclient's and kserve's clash with it. So the pool is private.
"""

from collections.abc import Mapping
from importlib import resources
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_set = FileDescriptorSet.FromString((resources.files(__package__) / "inference.binpb").read_bytes())
_file = DescriptorPool().AddSerializedFile(_set.file[0].SerializeToString())

SERVICE: ServiceDescriptor = _file.services_by_name["GRPCInferenceService"]
MESSAGES: Mapping[str, Any] = {
    name: GetMessageClass(message) for name, message in _file.message_types_by_name.items()
}


def values_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A message's `parameters`, as plain values."""
    return {
        key: getattr(parameter, kind) if (kind := parameter.WhichOneof("choice")) else None
        for key, parameter in parameters.items()
    }
