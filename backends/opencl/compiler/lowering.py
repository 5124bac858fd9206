"""The state that operators share while they lower nodes to kernel calls.

Layouts are chosen here, lazily. A producer writes the order that suits it, and a consumer that
needs another asks for it and gets a copy. A network of convolutions thus stays channels-last from
its first layer to its last.

A tensor whose rows are counted at run time has room for the most, with the rows outermost. A kernel
is right if it computes all of them, and fast if its launch has an extent that leaves out the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from duolane.backends.graph.arena import Buffer, Rows
from duolane.backends.graph.ir import FLOAT, Graph, Node
from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.opencl.compiler.sharing import SharedWeights
from duolane.backends.opencl.compiler.source import Kernel, render_kernel
from duolane.backends.opencl.compiler.view import View, dense_strides, innermost, merge_axes
from duolane.backends.opencl.plan import Extent, Target
from duolane.models.spec import Shape, Tensor

Option = TypeVar("Option")

_ELEMENTS_PER_ITEM = 8192  # on a CPU: enough work to hide the cost of handing it out
_PACKED_ELEMENTS_PER_ITEM = 3072  # less, since the last item runs on past the rows in use
GROUP_ITEMS = 256  # on a GPU: the same for most kernels, so that they can share a launch


class Grid(NamedTuple):
    size: tuple[int, ...]
    group: tuple[int, ...] | None = None
    extent: Extent | Rows | None = None  # Rows, if the items take equal shares of them, in order


@dataclass(frozen=True, slots=True)
class KernelCall:
    """A launch whose operands have no addresses yet."""

    kernel: Kernel
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    grid: tuple[int, ...]
    group: tuple[int, ...] | None
    layer: str
    flops: int
    extent: Extent | None = None
    parts: tuple["KernelCall", ...] = ()  # the calls that were merged into this one

    @property
    def operands(self) -> tuple[View, ...]:
        """In the order of the kernel's arguments."""
        return tuple(view for part in self.parts or (self,) for view in part.reads + part.writes)


@dataclass(frozen=True, slots=True)
class Decision:
    """A choice between kernels that give the same result."""

    signature: str  # equal for layers that behave alike, in whichever model
    options: tuple[str, ...]
    chosen: str
    layer: str
    first_call: int


class _ConcatSlot(NamedTuple):
    whole: str
    axis: int
    start: int


def _concat_parts(graph: Graph) -> dict[str, _ConcatSlot]:
    parts: dict[str, _ConcatSlot] = {}
    for node in graph.nodes:
        if node.op == "Concat":
            axis, start = node.attributes["axis"], 0
            for name in node.inputs:
                parts.setdefault(name, _ConcatSlot(node.output, axis, start))
                start += graph.shape(name)[axis]
    return parts


class Lowering:
    def __init__(
        self,
        graph: Graph,
        target: Target,
        choices: Mapping[str, str],
        shared: SharedWeights | None = None,
    ) -> None:
        self.shared = shared
        self.graph = graph
        self.target = self._device = target
        self.calls: list[KernelCall] = []
        self.weights: dict[Buffer, Tensor] = {}
        self.decisions: list[Decision] = []
        self.indices: list[tuple[str, View, int]] = []  # to be checked, each against a size
        self.layer = ""  # labels the calls
        self._choices = choices
        self.views: dict[str, View] = {}
        self._parts = _concat_parts(graph)
        self._places: dict[str, View] = {}
        self._copies: dict[tuple[View, tuple[int, ...]], View] = {}

    def begin(self, layer: str, group_items: int | None = None) -> None:
        """Label the next calls, and keep their work-groups within `group_items`."""
        self.layer, device = layer, self._device
        self.target = replace(device, group_items=group_items) if group_items else device

    def usually(self, count: int, view: View) -> int:
        """How many of `count` things, spread over the view's rows, a usual run has."""
        rows = view.buffer.rows
        return max(1, count * self.graph.usual_rows[rows.kind] // rows.capacity) if rows else count

    def view(self, name: str) -> View:
        """A tensor, in whatever layout it has."""
        if name not in self.views:
            self.views[name] = self.constant(self.graph.constants[name])
        return self.views[name]

    def rows(self, view: View, axis: int) -> View:
        """`view` as a matrix with contiguous rows along `axis`, copied if need be."""
        rows = view.rows(axis) or self.reordered(view, innermost(axis, len(view.shape))).rows(axis)
        assert rows
        return rows

    def row_major(self, view: View) -> View:
        return view if view.is_row_major else self.reordered(view, range(len(view.shape)))

    def readable(self, view: View) -> View:
        """The tensor in a form that the host can download: row-major, and in the arena."""
        if view.buffer.constant:
            return self.reordered(view, range(len(view.shape)))
        return self.row_major(view)

    def reshaped(self, view: View, shape: Shape) -> View:
        reshaped = view.reshape(shape) or self.row_major(view).reshape(shape)
        assert reshaped
        return reshaped

    def reordered(self, view: View, order: Sequence[int]) -> View:
        """A dense copy with its axes in `order`, shared by all who ask for it."""
        key = (view, tuple(order))
        if key not in self._copies:
            rows = view.buffer.rows if rows_in_order(view, order) else None
            self._copies[key] = self.scratch(view.shape, view.dtype, order, rows)
            self.copy(view, self._copies[key])
        return self._copies[key]

    def define(self, name: str, view: View) -> None:
        """Let `name` be a view of memory that exists already."""
        self.views[name] = view

    def output(self, name: str, order: Sequence[int] | None = None) -> View:
        """Dense memory for a node's result, row-major unless `order` is given."""
        self.views[name] = self._memory_for(name, order)
        return self.views[name]

    def output_rows(self, name: str, axis: int) -> View:
        """Memory for a node's result, as `rows` gives it. There may be gaps between the rows."""
        order = innermost(axis, len(self.graph.shape(name)))
        place = self.place(name, order)
        if not place.rows(axis):
            place = self.output(name, order)
        self.views[name] = place
        return self.rows(place, axis)

    def place(self, name: str, order: Sequence[int]) -> View:
        """The best memory for a tensor: its slice of a Concat's result, if it feeds one."""
        if name not in self._places:
            tensor = self.graph.types[name]
            if part := self._parts.get(name):
                whole = self.place(part.whole, order)
                self._places[name] = whole.slice(part.axis, part.start, tensor.shape[part.axis])
            else:
                self._places[name] = self._memory_for(name, order)
        return self._places[name]

    def _memory_for(self, name: str, order: Sequence[int] | None) -> View:
        tensor = self.graph.types[name]
        if tensor.rows is None:
            return self.scratch(tensor.shape, tensor.dtype, order)
        order = order and (0, *(axis for axis in order if axis))
        return self.scratch(tensor.shape, tensor.dtype, order, Rows(tensor.rows, tensor.shape[0]))

    def scratch(
        self,
        shape: Shape,
        dtype: np.dtype[Any] = FLOAT,
        order: Sequence[int] | None = None,
        rows: Rows | None = None,
    ) -> View:
        buffer = Buffer(prod(shape) * dtype.itemsize, rows=rows)
        return View(buffer, dtype, shape, dense_strides(shape, order))

    def constant(self, array: Tensor) -> View:
        buffer = Buffer(array.nbytes, constant=True)
        self.weights[buffer] = array
        return View(buffer, array.dtype, array.shape, dense_strides(array.shape))

    def choose(self, signature: str, options: Sequence[Option]) -> Option:
        """The option whose weights are there to share, or that tuning found, or the first."""
        named = {repr(option): option for option in options}
        # A GPU's blocks all read the same weights.
        shared = self.shared if self.target.family == "cpu" else None
        sharing = shared and shared.option_for(self.layer, named)
        chosen = sharing or self._choices.get(signature, "")
        chosen = chosen if chosen in named else repr(options[0])
        self.decisions.append(Decision(signature, (*named,), chosen, self.layer, len(self.calls)))
        return named[chosen]

    def launch(
        self,
        template: str,
        reads: Mapping[str, View],
        writes: Mapping[str, View],
        work: int | Grid,
        *,
        flops: int = 0,
        **parameters: Any,
    ) -> None:
        """Call a kernel. Each operand becomes a pointer to its first element.

        `work` is a number of items, each of which learns its own from `item`, or a whole grid.
        A kernel may load, but not store, up to one vector past the end of an operand.
        """
        grid, group, extent = Grid((work,)) if isinstance(work, int) else work
        if not prod(grid):
            return
        if self.target.family == "cpu":
            group = (1,)
        elif group is None:
            # Left to itself, a driver must find a group that divides the grid, which may be prime.
            parameters["ITEMS"], group = grid[0], (self.target.group_of(GROUP_ITEMS),)
            grid = (grid[0] + -grid[0] % group[0],)
        if isinstance(extent, Rows):
            extent = Extent(extent.kind, grid[0] // group[0], extent.capacity, group[0])
        kernel = render_kernel(template, {**reads, **writes}, parameters, self.target, group)
        self.calls.append(
            KernelCall(
                kernel,
                (*reads.values(),),
                (*writes.values(),),
                grid,
                group,
                self.layer,
                flops,
                extent,
            )
        )

    def share(self, count: int, elements_each: int) -> tuple[int, int]:
        """Divide `count` small tasks among work-items. Returns the items, and the tasks of each."""
        wanted = _PACKED_ELEMENTS_PER_ITEM if COUNTS in self.graph.inputs else _ELEMENTS_PER_ITEM
        each = max(1, wanted // max(1, elements_each))
        each = each if self.target.family == "cpu" else 1
        return -(-count // each), each

    def copy(self, source: View, destination: View) -> None:
        """Copy between any two layouts of one shape."""
        if not destination.size or source == destination:
            return
        x, y = merge_axes([view.transpose(destination.order) for view in (source, destination)])
        run = min(y.shape[-1], _ELEMENTS_PER_ITEM if self.target.family == "cpu" else 1)
        runs = prod(y.shape[:-1]) * -(-y.shape[-1] // run)
        items, each = self.share(runs, run)
        self.launch(
            "copy.cl",
            {"x": x},
            {"y": y},
            Grid((items,), extent=y.buffer.rows),
            x=x,
            y=y,
            RUN=run,
            RUNS=runs,
            EACH=each,
        )


def rows_in_order(view: View, order: Sequence[int]) -> bool:
    """Whether a walk over the axes in `order` meets the run-time rows one after another."""
    return bool(
        view.buffer.rows and order[0] == 0 and view.shape[0] % view.buffer.rows.capacity == 0
    )


def _accept(node: Node, graph: Graph) -> None:
    return None


@dataclass(frozen=True, slots=True)
class Operator:
    lower: Callable[[Node, Lowering], None]
    # Why this node cannot run on the device, or None if it can. Its types are known by then.
    decline: Callable[[Node, Graph], str | None] = _accept


def floats_only(node: Node, graph: Graph) -> str | None:
    """Decline all but real, non-empty tensors. Passes give quantized ones only where they work."""
    tensors = [graph.types[name] for name in (*node.reads, node.output)]
    if not all(tensor.is_real for tensor in tensors):
        return "only float32 is supported"
    return "a tensor is empty" if any(0 in tensor.shape for tensor in tensors) else None
