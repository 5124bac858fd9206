"""Message classes for inference.proto, made at import.

Generated stubs would tie us to one release of protobuf, and would register the package `inference`
globally, where tritonclient's and kserve's clash with it. This reads only the syntax that the file
uses, into a pool of its own.
"""

import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_BLOCK = re.compile(r"^(message|enum|service) (\w+) \{(.*?)\}", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(r"(repeated |map<string, )?(\w+)>? (\w+) = (\d+);")
_VALUE = re.compile(r"(\w+) = (\d+);")
_METHOD = re.compile(r"rpc (\w+)\((?:stream )?(\w+)\) returns \((?:stream )?(\w+)\);")


def _parse(text: str) -> FileDescriptorProto:
    file = FileDescriptorProto(name="inference.proto", package="inference", syntax="proto3")
    for kind, name, body in _BLOCK.findall(re.sub(r"//.*", "", text)):
        if kind == "message":
            _fill(file.message_type.add(name=name), body)
        elif kind == "enum":
            values = file.enum_type.add(name=name).value
            for value, number in _VALUE.findall(body):
                values.add(name=value, number=int(number))
        else:
            methods = file.service.add(name=name).method
            for method, request, response in _METHOD.findall(body):
                methods.add(name=method, input_type=request, output_type=response)
    return file


def _fill(message: DescriptorProto, body: str) -> None:
    for prefix, kind, name, number in _FIELD.findall(body):
        if prefix.startswith("map"):
            entry = message.nested_type.add(name=f"{name.title()}Entry")
            entry.options.map_entry = True
            _fill(entry, f"string key = 1; {kind} value = 2;")
            kind = entry.name
        label = Field.LABEL_REPEATED if prefix else Field.LABEL_OPTIONAL
        field = message.field.add(name=name, number=int(number), label=label)
        if kind.islower():
            field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type_name = kind
    if "oneof choice" in body:  # it holds all of its message's fields
        message.oneof_decl.add(name="choice")
        for field in message.field:
            field.oneof_index = 0


_text = resources.files(__package__).joinpath("inference.proto").read_text()
_file = DescriptorPool().AddSerializedFile(_parse(_text).SerializeToString())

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
