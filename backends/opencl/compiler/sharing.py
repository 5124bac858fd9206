"""Lets a plan for another shape use the weights that an earlier plan of its model has packed."""

import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from duolane.backends.opencl.plan import Plan
from duolane.models.spec import Tensor

_GLANCE_BYTES = 256
_TILE_HEIGHT = re.compile(r"rows=\d+")  # all that options may differ in, and still pack alike


class SharedWeights:
    def __init__(self, plan: Plan, memory: Tensor) -> None:
        """`memory` has the bytes of the earlier `plan`'s first file of weights."""
        self.size_bytes = len(memory)
        self._memory = memory
        self._options = plan.options
        self._offsets: dict[int, list[int]] = defaultdict(list)  # by size
        for offset, size_bytes in plan.constants:
            self._offsets[size_bytes].append(offset)

    def option_for(self, layer: str, options: Collection[str]) -> str | None:
        """The first of the options that packs the layer's weights as the earlier plan did."""
        wanted = _TILE_HEIGHT.sub("", self._options.get(layer, ""))
        return next((each for each in options if _TILE_HEIGHT.sub("", each) == wanted), None)

    def find(self, array: Tensor) -> int | None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for offset in self._offsets[data.size]:
            stored = self._memory[offset : offset + data.size]
            if all(np.array_equal(stored[:n], data[:n]) for n in (_GLANCE_BYTES, data.size)):
                return offset
        return None
