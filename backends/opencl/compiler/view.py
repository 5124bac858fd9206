"""Where a tensor's elements lie in memory.

A layout is nothing but strides. So channels-last images, transposes, slices, broadcasts and the
parts of a Concat are all views, and cost nothing until a kernel needs another order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np

from duolane.backends.graph.arena import Buffer
from duolane.models.spec import Shape


@dataclass(frozen=True, slots=True)
class View:
    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Shape
    strides: tuple[int, ...]  # in elements, as is the offset
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes, from the outermost in memory to the innermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    @property
    def is_row_major(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in pairs)

    def transpose(self, axes: Sequence[int]) -> Self:
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in axes))

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def broadcast(self, shape: Shape) -> Self:
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + (*own,))

    def reshape(self, shape: Shape) -> Self | None:
        """The same elements in another shape, or None if strides cannot express it."""
        if self.size == 0:
            return replace(self, shape=shape, strides=dense_strides(shape))
        (merged,) = merge_axes([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def rows(self, axis: int) -> Self | None:
        """A matrix whose contiguous rows run along `axis`, or None if the layout is otherwise."""
        if self.strides[axis] != 1 and self.shape[axis] > 1:
            return None
        moved = self.transpose(innermost(axis, len(self.shape)))
        return moved.reshape((prod(moved.shape[:-1]), moved.shape[-1]))


def innermost(axis: int, rank: int) -> tuple[int, ...]:
    """The order that puts `axis` last. With axis 1, that is channels-last."""
    axis %= rank
    return (*range(axis), *range(axis + 1, rank), axis)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def merge_axes(views: Sequence[View]) -> list[View]:
    """Views of one shape, with as few axes as walk them all alike, and at least one."""
    shape: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(views[0].shape):
        step = [view.strides[axis] for view in views]
        if size == 1:
            continue
        if steps and steps[-1] == [stride * size for stride in step]:
            size *= shape.pop()
            steps.pop()
        shape.append(size)
        steps.append(step)
    return [
        replace(view, shape=tuple(shape) or (1,), strides=tuple(s[i] for s in steps) or (1,))
        for i, view in enumerate(views)
    ]
