"""Several models that a worker runs in one trip. The tensors between them never leave it."""

from collections.abc import Callable
from time import monotonic_ns

import numpy as np
from msgspec import Struct

from duolane.backends.base import Runner
from duolane.models.errors import BadInput
from duolane.models.spec import Shape, Tensors
from duolane.server.execution.batching import run_in_sizes

TIMES = ""  # the output that has each link's run time. No tensor of a model has this name

# For each tensor, the link that gives it, or -1 for the run's inputs, and its name there.
Sources = dict[str, tuple[int, str]]


class Link(Struct, array_like=True, frozen=True):
    runner: int
    sizes: tuple[int, ...]  # see `run_in_sizes`
    inputs: Sources
    shapes: dict[str, Shape]  # of the inputs: those that it was planned and timed for


class Chain(Struct, array_like=True, frozen=True):
    links: tuple[Link, ...]
    outputs: Sources


def run_chain(chain: Chain, inputs: Tensors, runner: Callable[[int], Runner]) -> Tensors:
    tensors, times_ns = {-1: inputs}, []
    for number, link in enumerate(chain.links):
        started_ns = monotonic_ns()
        own = {name: tensors[place][key] for name, (place, key) in link.inputs.items()}
        if any(own[name].shape != shape for name, shape in link.shapes.items()):
            raise BadInput("A model of the chain would get an unusual shape.")
        tensors[number] = run_in_sizes(runner(link.runner), own, link.sizes)
        times_ns.append(monotonic_ns() - started_ns)
    outputs = {name: tensors[place][key] for name, (place, key) in chain.outputs.items()}
    return outputs | {TIMES: np.array(times_ns)}
