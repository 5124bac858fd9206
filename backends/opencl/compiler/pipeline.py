"""An optimised graph to a plan: lower each node, then give every buffer an address."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from duolane.backends.graph.arena import ALIGNMENT, Buffer, end_to_end, ends_first, share_arena
from duolane.backends.graph.ir import Graph
from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.graph.tiling.tiler import Fitted, fit
from duolane.backends.opencl.compiler.families import FAMILIES, decline
from duolane.backends.opencl.compiler.gpu.merging import merge_calls
from duolane.backends.opencl.compiler.liveness import lifetimes
from duolane.backends.opencl.compiler.lowering import Decision, Lowering
from duolane.backends.opencl.compiler.persistent import persistent_kernel
from duolane.backends.opencl.compiler.sharing import SharedWeights
from duolane.backends.opencl.compiler.source import C_TYPES, render_program
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import (
    HUGE_PAGE,
    Indices,
    Launch,
    Plan,
    Port,
    Target,
    TracedTensor,
)
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Tensor


@dataclass(frozen=True, slots=True)
class CompiledPlan:
    plan: Plan
    source: str
    constants: tuple[Tensor, ...]  # in the order in which they lie in memory
    decisions: tuple[Decision, ...]

    @property
    def arena_bytes(self) -> int:
        return self.plan.arena_bytes

    @property
    def traceable(self) -> list[str]:
        return [layer.port.name for layer in self.plan.layers]

    @property
    def weights(self) -> Iterator[memoryview]:
        """The bytes of the plan's own weights, piece by piece."""
        for array in self.constants:
            if array.size:
                yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            if padding := -array.nbytes % ALIGNMENT:
                yield memoryview(bytes(padding))


def compile_graph(
    graph: Graph,
    target: Target,
    choices: Mapping[str, str] | None = None,
    shared: SharedWeights | None = None,
    limits: Mapping[str, int] | None = None,
    merges: bool = True,
) -> CompiledPlan:
    """`choices` holds the option to take for each decision's signature.

    On a GPU, `limits` holds the largest work-group of some layers, and layers that do not depend on
    each other share launches if it `merges`.
    """
    lowering, inputs, outputs = lower_graph(graph, target, choices, shared, limits)
    if merges and target.family == "gpu":
        lowering.calls = merge_calls(lowering.calls)
    return assemble(lowering, inputs, outputs)


def compile_within(
    graph: Graph, budget_bytes: int, compile_: Callable[[Graph], CompiledPlan]
) -> Fitted[CompiledPlan]:
    """Compile an imported graph whole, or as a plan for one tile if it is over the budget."""
    fitted = fit(graph, budget_bytes, compile_)
    if not (tiling := fitted.tiling):
        return fitted
    layers = tuple(layer for layer in fitted.main.plan.layers if layer.port.name in tiling.tensors)
    plan = replace(fitted.main.plan, tiling=tiling, layers=layers)
    return replace(fitted, main=replace(fitted.main, plan=plan))


def lower_graph(
    graph: Graph,
    target: Target,
    choices: Mapping[str, str] | None = None,
    shared: SharedWeights | None = None,
    limits: Mapping[str, int] | None = None,
) -> tuple[Lowering, dict[str, View], dict[str, View]]:
    """The calls, and the views of the inputs and of the outputs. Nothing has an address yet."""
    _check(graph, target)
    lowering, limits = Lowering(graph, target, choices or {}, shared), limits or {}
    inputs = {name: lowering.output(name) for name in graph.inputs}
    for node in graph.nodes:
        lowering.begin(node.output, limits.get(node.output))
        FAMILIES[target.family][node.op].lower(node, lowering)
    outputs = {}
    for name in graph.outputs:
        lowering.begin(name, limits.get(name))
        outputs[name] = lowering.readable(lowering.view(name))
    return lowering, inputs, outputs


def _check(graph: Graph, target: Target) -> None:
    reasons = {reason for node in graph.nodes if (reason := decline(node, graph, target))}
    if reasons:
        raise UnsupportedModel(f"The OpenCL engine cannot run {'; '.join(sorted(reasons))}.")
    for name in (*graph.inputs, *graph.outputs):
        if name not in graph.types or graph.types[name].dtype not in C_TYPES:
            raise UnsupportedModel(f"The OpenCL engine does not support the type of {name!r}.")


def _borrow(constants: Iterable[Buffer], lowering: Lowering) -> tuple[dict[Buffer, int], int]:
    """The offsets of those that an earlier plan has too, and where this plan's own can begin."""
    if not (shared := lowering.shared):
        return {}, 0
    found = {buffer: shared.find(lowering.weights[buffer]) for buffer in constants}
    borrowed = {buffer: offset for buffer, offset in found.items() if offset is not None}
    return borrowed, shared.size_bytes + -shared.size_bytes % HUGE_PAGE if borrowed else 0


def _ends(inputs: Collection[View], outputs: Iterable[View], read: Iterable[View]) -> list[Buffer]:
    """The buffers that go to and from a GPU, in an order that lets one copy carry many.

    The largest of each direction is last, since a run may use only its start. One that is both an
    input and an output may be state that is never copied, so it lies beyond all the others.
    """
    state = {view.buffer for view in inputs} & {view.buffer for view in outputs}
    ordered = (view for views in (inputs, read) for view in sorted(views, key=lambda v: v.size))
    return sorted((view.buffer for view in ordered), key=state.__contains__)


def assemble(
    lowering: Lowering, inputs: Mapping[str, View], outputs: Mapping[str, View]
) -> CompiledPlan:
    calls = lowering.calls
    read_back = (*outputs.values(), *(view for _, view, _ in lowering.indices))
    if counts := inputs.get(COUNTS):
        read_back += (counts,)  # the persistent kernel reads it before every step
    alive = lifetimes(
        calls, (view.buffer for view in inputs.values()), (view.buffer for view in read_back)
    )
    if lowering.target.family == "gpu":
        arena = ends_first(_ends(inputs.values(), outputs.values(), read_back), alive)
    else:
        arena = share_arena(alive)
    constants = dict.fromkeys(v.buffer for call in calls for v in call.reads if v.buffer.constant)
    borrowed, shared_bytes = _borrow(constants, lowering)
    weights = end_to_end(buffer for buffer in constants if buffer not in borrowed)
    own = {buffer: shared_bytes + offset for buffer, offset in weights.offsets.items()}
    starts = {**arena.offsets, **borrowed, **own}

    def address(view: View) -> int:
        return starts[view.buffer] + view.offset * view.dtype.itemsize

    def ports(views: Mapping[str, View]) -> tuple[Port, ...]:
        return tuple(
            Port(
                name,
                v.dtype.name,
                v.shape,
                address(v),
                v.buffer.rows.kind if v.buffer.rows else None,
            )
            for name, v in views.items()
        )

    launches = tuple(
        Launch(
            call.kernel.name,
            tuple(map(address, call.operands)),
            call.grid,
            call.group,
            call.layer,
            call.flops,
            call.extent,
            tuple((part.layer, part.flops) for part in call.parts),
        )
        for call in calls
    )
    target, persistent = lowering.target, None
    source = render_program((call.kernel for call in calls), target)
    if target.family == "cpu" and target.host_threads and calls:
        persistent, dispatcher = persistent_kernel(
            calls, launches, arena, target, address(counts) if counts else None
        )
        source += dispatcher
    indices = tuple(Indices(ports({name: v})[0], size) for name, v, size in lowering.indices)
    written = {view.buffer: count for count, call in enumerate(calls, 1) for view in call.writes}
    layers = tuple(
        TracedTensor(
            ports({name: v})[0], tuple(n * v.dtype.itemsize for n in v.strides), written[v.buffer]
        )
        for name, v in lowering.views.items()
        if v.size and v.buffer in written
    )
    sizes = (arena.size_bytes, shared_bytes + weights.size_bytes)
    return CompiledPlan(
        Plan(
            ports(inputs),
            ports(outputs),
            launches,
            *sizes,
            persistent,
            indices,
            dot=target.dot,
            layers=layers,
            shared_bytes=shared_bytes,
            constants=tuple(
                (offset, buffer.size_bytes) for buffer, offset in (borrowed or own).items()
            ),
            options={decision.layer: decision.chosen for decision in lowering.decisions},
        ),
        source,
        tuple(lowering.weights[buffer] for buffer in weights.offsets),
        tuple(lowering.decisions),
    )
