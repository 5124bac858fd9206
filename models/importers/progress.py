"""How an importer tells the user what it is doing, when that takes a while."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

# Given what is about to be done, such as "Exporting to ONNX". The step lasts as long as the block.
ShowStep: TypeAlias = Callable[[str], AbstractContextManager[object]]


def silently(step: str) -> AbstractContextManager[object]:
    return nullcontext()
