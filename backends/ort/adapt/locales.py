"""StringNormalizer on a system that has no locales installed.

ONNX Runtime asks for en_US.UTF-8 unless the node names another. It uses a locale only to change
the case of letters, which C.UTF-8 does in the same way, and that one is part of the C library.
"""

import re

import onnx

from duolane.models.onnx_file import all_nodes

_BUILTIN = "C.UTF-8"

# Any language's locale, except those in which I and i are different letters.
_SAME_CASES = re.compile(rb"(?!(?:tr|az|crh|ku|tt)[_-])[a-z]{2,3}[_-][A-Z]{2}\b.*")


def use_builtin_locale(model: onnx.ModelProto) -> bool:
    """Give StringNormalizer nodes the built-in locale. Returns whether the model changed."""
    changed = False
    for node in all_nodes(model):
        if node.op_type != "StringNormalizer":
            continue
        named = next((each for each in node.attribute if each.name == "locale"), None)
        if named is None:
            node.attribute.append(onnx.helper.make_attribute("locale", _BUILTIN))
            changed = True
        elif not named.ref_attr_name and (not named.s or _SAME_CASES.fullmatch(named.s)):
            named.s = _BUILTIN.encode()
            changed = True
    return changed
