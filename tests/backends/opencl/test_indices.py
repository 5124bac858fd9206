"""Indices that a request supplies."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pytest

from duolane.backends.base import Runner, load_now
from duolane.models.errors import BadInput, UnsupportedModel
from tests.backends.engine import Engine, assert_agree, reference
from tests.backends.graphs import Net


@pytest.fixture(scope="module")
def net() -> Net:
    net = Net()
    table = net.weights(10, 17)
    net.add("Gather", table, net.feed(np.array([[9, -10, 0]]), "given"))
    doubled = net.add("Mul", net.feed(np.array([[4, -5, 0]]), "halved"), net.constant(2))
    # Later layers must not reuse the memory of the indices before they are checked.
    rows = net.add("Gather", table, doubled)
    net.add("MatMul", net.add("MatMul", rows, net.weights(17, 17)), net.weights(17, 17))
    net.add("GatherElements", table, net.feed(np.array([[9, -10, 0]]), "elements"))
    return net


@pytest.fixture(scope="module")
def runner(engine: Engine, net: Net) -> Iterator[Runner]:
    with closing(load_now(engine.backend, engine.build(net))) as runner:
        yield runner


@pytest.mark.parametrize("name", ["given", "halved", "elements"])
@pytest.mark.parametrize("index", [10, -11, 2**32, -(2**61)])
def test_an_index_out_of_range_fails_that_run_only(
    runner: Runner, net: Net, name: str, index: int
) -> None:
    with pytest.raises(BadInput, match=r"outside the range \[-10, 9\]"):
        runner.run({**net.feeds, name: np.array([[0, index, 0]])})
    assert_agree(runner.run(net.feeds), reference(net))


def test_a_constant_index_out_of_range_is_declined(engine: Engine) -> None:
    net = Net()
    net.add("Gather", net.input(3, 2), net.constant([3]))
    with pytest.raises(UnsupportedModel, match="Gather: an index is out of range"):
        engine.build(net)


def test_integers_are_never_divided_by_what_a_request_sends(engine: Engine) -> None:
    net = Net()
    net.add("Div", net.constant([7]), net.feed(np.array([0])))
    with pytest.raises(UnsupportedModel, match="Div: integers"):
        engine.build(net)
