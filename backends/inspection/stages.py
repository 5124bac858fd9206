"""A built model as plain data: its stages in running order and, on request, their times."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import prod
from typing import TypeAlias

import numpy as np

from duolane.backends.base import Runner
from duolane.backends.graph.ir import Graph
from duolane.backends.inspection.built_model import BuiltModel
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.backends.opencl.runtime.tiles import TiledRunner
from duolane.models.spec import Shape, Tensors

# For a plan, the median nanoseconds of each launch. For a part on the host, one number.
Times: TypeAlias = Mapping[Runner, Sequence[float]]

_PROFILE_S = 1.0
_MOST_RUNS = 200


@dataclass(frozen=True, slots=True)
class KernelRun:
    kernel: str
    layer: str
    operators: tuple[str, ...]
    flops: int
    time_ns: float | None
    types: str = ""


@dataclass(frozen=True, slots=True)
class DeviceStage:
    kernels: tuple[KernelRun, ...]
    activation_bytes: int
    weight_bytes: int
    tiles: int = 1  # the kernels run once for each
    tile_shape: Shape | None = None
    dot: str | None = None


@dataclass(frozen=True, slots=True)
class HostNode:
    name: str
    reason: str


@dataclass(frozen=True, slots=True)
class HostStage:
    nodes: tuple[HostNode, ...]
    time_ns: float | None


def outline(built: BuiltModel, times: Times) -> Iterator[DeviceStage | HostStage]:
    for part, runner in zip(built.partition.parts, built.runners, strict=True):
        if not part.on_device:
            yield HostStage(_host_nodes(built, part.graph), times.get(runner, [None])[0])
            continue
        layers, types = built.layers(part.graph), built.number_types(part.graph)
        for plan_runner in (
            (runner.tile, runner.rest) if isinstance(runner, TiledRunner) else (runner,)
        ):
            if isinstance(plan_runner, PlanRunner):
                yield _device_stage(plan_runner, layers, types, times)


def profile(
    built: BuiltModel, inputs: Tensors, fewest_runs: int = 1, quantile: float = 0.5
) -> Times:
    """Time every stage for about a second, on the tensors that it would get in a real run."""
    samples: dict[Runner, list[list[int]]] = defaultdict(list)

    def timed(runner: Runner, tensors: Tensors) -> Tensors:
        if isinstance(runner, TiledRunner):
            return runner.run_with(timed, tensors)
        start_ns = time.perf_counter_ns()
        outputs = runner.run(tensors)
        wall_ns = time.perf_counter_ns() - start_ns
        samples[runner].append(
            runner.profile(tensors) if isinstance(runner, PlanRunner) else [wall_ns]
        )
        return outputs

    deadline = time.monotonic() + _PROFILE_S
    for done in range(1, _MOST_RUNS + 1):
        values = dict(inputs)
        for part, runner in zip(built.partition.parts, built.runners, strict=True):
            values.update(timed(runner, {name: values[name] for name in part.graph.inputs}))
        if done >= fewest_runs and time.monotonic() > deadline:
            break
    return {
        runner: np.quantile(runs, quantile, axis=0).tolist() for runner, runs in samples.items()
    }


def _device_stage(
    runner: PlanRunner,
    layers: Mapping[str, tuple[str, ...]],
    types: Mapping[str, str],
    times: Times,
) -> DeviceStage:
    plan = runner.plan
    kernels = tuple(
        KernelRun(
            launch.kernel,
            layer,
            layers.get(layer, ()),
            flops,
            # Layers that share a launch share its time, by their arithmetic.
            time_ns and time_ns * (flops + 1) / (launch.flops + len(launch.layers)),
            types.get(layer, ""),
        )
        for launch, time_ns in zip_longest(plan.launches, times.get(runner, ()))
        for layer, flops in launch.layers
    )
    if not plan.tiling:
        return DeviceStage(kernels, plan.arena_bytes, plan.weight_bytes, dot=plan.dot)
    shape = max((port.shape for port in plan.inputs), key=prod)
    return DeviceStage(
        kernels, plan.arena_bytes, plan.weight_bytes, prod(plan.tiling.counts), shape, plan.dot
    )


def _host_nodes(built: BuiltModel, graph: Graph) -> tuple[HostNode, ...]:
    nodes, reasons = built.model.graph.node, built.partition.reasons
    positions = ((node.origins[0], node.output) for node in graph.nodes)
    return tuple(HostNode(nodes[i].name or output, reasons[i]) for i, output in positions)
