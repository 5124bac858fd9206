"""Reads Triton's config.pbtxt with protobuf's text format, by the schema in triton_config.proto."""

import re
from importlib import resources
from typing import Any

from google.protobuf import json_format, message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from pydantic.alias_generators import to_snake

from duolane.models.errors import BadConfig
from duolane.models.json_text import decode_text

_set = (resources.files(__package__) / "triton_config.binpb").read_bytes()
_classes = message_factory.GetMessages(FileDescriptorSet.FromString(_set).file, DescriptorPool())
CONFIG_MESSAGE: type[Message] = _classes["triton.ModelConfig"]

_GAP = r"(?:\s|#.*)*+"
_SPELLINGS = re.compile(
    # text_format cannot skip an unknown list that has no colon, as in `instance_group [ {...} ]`.
    rf"(?P<missing_colon>(?<=\w)(?={_GAP}\[))"
    rf"|(?P<trailing_comma>,(?={_GAP}\]))"
    # It would skip JSON's spelling of a field, such as maxBatchSize, as unknown.
    r"|(?P<camel_case>\b[a-z]+(?:[A-Z][a-z]+)+\b)"
    # Strings and comments are matched so that they stay as they are.
    r"""|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|#.*"""
)


def parse_pbtxt(data: bytes, schema: type[Message] = CONFIG_MESSAGE) -> dict[str, Any]:
    """The config in its JSON form, without the fields that `schema` lacks."""
    text = _SPELLINGS.sub(_respell, decode_text(data, "config.pbtxt", BadConfig))
    try:
        message = text_format.Merge(text, schema(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise BadConfig(f"config.pbtxt cannot be read: {error!s:.500}") from error
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _respell(match: re.Match[str]) -> str:
    if match.lastgroup == "camel_case":
        return to_snake(match[0])
    return {"missing_colon": ":", "trailing_comma": ""}.get(match.lastgroup or "", match[0])
