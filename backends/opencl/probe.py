"""Finds the device's fastest INT8 dot product: the first that compiles and is correct."""

import logging
from contextlib import closing
from dataclasses import replace

import numpy as np

from duolane.backends.graph.ir import Graph
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.pipeline import assemble
from duolane.backends.opencl.dots import DOTS, PORTABLE, dot_of
from duolane.backends.opencl.plan import Target
from duolane.backends.opencl.runtime.driver import Driver, explained
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.models.errors import UnsupportedModel

log = logging.getLogger(__name__)

_VECTORS = 64


def find_dot(driver: Driver, target: Target) -> str:
    """Try only those that the device lists, since an unknown instruction kills the process."""
    for name, dot in DOTS.items():
        if target.lanes in dot.lanes and any(need in target.abilities for need in dot.needs):
            if not (problem := check_dot(driver, replace(target, dot=name))):
                return name
            log.info("The OpenCL driver cannot use %s dot products: %s", name, problem)
    return PORTABLE


def check_dot(driver: Driver, target: Target) -> str | None:
    """What is wrong with the target's dot products on this device, if anything."""
    dot, random, shape = dot_of(target), np.random.default_rng(0), (_VECTORS, target.lanes, 4)
    limit = 64 if dot.narrow else 127
    a = random.integers(0, 255, shape, np.uint8, endpoint=True)
    w = random.integers(-limit, limit, shape, np.int8, endpoint=True)
    a[:2], w[0], w[1] = 255, limit, -limit
    pairs = (
        (a.astype(np.int64) - dot.shift, w),
        (a.view(np.int16).astype(np.int64), w.view(np.int16)),
    )
    sums = np.stack([(left * right).sum(-1) for left, right in pairs], -1)
    expected = (sums + np.arange(_VECTORS)[:, None, None]).astype(np.int32)

    lowering = Lowering(Graph((), (), (), {}, {}, 0), target, {})
    reads = {"a": lowering.constant(a.view(np.int32)), "w": lowering.constant(w.view(np.int32))}
    y = lowering.scratch(expected.shape, expected.dtype)
    lowering.launch("quantized/probe.cl", reads, {"y": y}, _VECTORS)
    compiled = assemble(lowering, {}, {"y": y})
    try:
        with (
            explained("run them"),
            driver.watched(),
            closing(PlanRunner(driver, compiled.plan)) as runner,
        ):
            for _ in runner.prepare(driver.compile(compiled.source), compiled.weights):
                pass
            actual = runner.run({})["y"]
    except UnsupportedModel as error:
        return str(error)
    return None if np.array_equal(actual, expected) else "their answers are wrong"
