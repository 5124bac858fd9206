"""Tensors, and what a model declares about its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tensor: TypeAlias = NDArray[Any]
Tensors: TypeAlias = Mapping[str, Tensor]
Shape: TypeAlias = tuple[int, ...]
Shapes: TypeAlias = Mapping[str, Shape]

VARIABLE = -1
MOST_LISTED_OPTIONAL = 8

# In a variant's metadata. Most of its weights may be in float layers or embeddings.
PRECISION_KEY = "duolane.precision"

# The Open Inference Protocol's names. BYTES tensors are object arrays of `str`.
DTYPES: Mapping[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
DATATYPES: Mapping[np.dtype[Any], str] = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    shape: Shape | None  # None when the model does not even declare the rank
    structured: bool = False  # a sequence or a map, carried as BYTES that each hold JSON
    holds_files: bool = False  # BYTES that are pictures, as `bytes` or as `str` in base64

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.datatype]

    def accepts(self, shape: Shape) -> bool:
        return self.shape is None or _fits(self.shape, shape)


@lru_cache(maxsize=256)  # every request asks
def _fits(declared: Shape, shape: Shape) -> bool:
    sizes = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(want in (size, VARIABLE) for want, size in sizes)


@dataclass(frozen=True, slots=True)
class ModelSpec:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    nodes: int
    precision: str  # fp32, fp16 or int8
    probability_outputs: tuple[str, ...]  # those that come from a Softmax or a Sigmoid
    quantizes_dynamically: bool
    optional_inputs: tuple[TensorSpec, ...] = ()  # those with a default value; not in `inputs`

    @property
    def listed_optional_inputs(self) -> tuple[TensorSpec, ...]:
        """For descriptions. Many are the weights of an export that lists them all."""
        return self.optional_inputs if len(self.optional_inputs) <= MOST_LISTED_OPTIONAL else ()
