"""The graphs on which `make gpu-check` tries the kernels, each with the check that suits it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from duolane.backends.inspection.reference import run_as_written
from tests.backends.engine import Engine
from tests.backends.graphs import Net
from tests.backends.opencl import test_gpu_kernels as heavy
from tests.backends.opencl import test_halves, test_integers
from tests.backends.opencl.odd_shapes import FAMILIES, odd_net
from tests.backends.quantized import check_exactly


def whole_quotients() -> Net:
    """A division that is a little short makes these too small by one."""
    net = Net()
    quotients, divisors = np.mgrid[1:64, 1:64].astype(np.float32)
    net.add("Floor", net.add("Div", net.feed(quotients * divisors), net.feed(divisors)))
    return net


def card_checks(engine: Engine) -> dict[str, Callable[[], object]]:
    makers = heavy.convolutions, heavy.products, heavy.attention, whole_quotients
    nets = {make.__name__: make() for make in makers}
    nets |= {f"odd {family.__name__}": odd_net(family, 4) for family in FAMILIES}
    test_integers.block(integers := test_integers.layers())
    halves = test_halves.classifier()
    (scores,) = run_as_written(halves.model(), halves.feeds, 1).values()
    return {name: partial(engine.check, net) for name, net in nets.items()} | {
        "INT8": partial(check_exactly, engine, integers),
        "FP16": partial(check_exactly, engine, halves, atol=4e-3 * np.abs(scores).max()),
    }
