"""The tuner's bookkeeping. Timings are made up, so that the winner is known."""

from pathlib import Path

import pytest

from duolane.backends.graph.passes import optimize
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.opencl.compiler.pipeline import compile_graph
from duolane.backends.opencl.devices import list_devices
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.backends.opencl.tuner import Tuner
from duolane.models.spec import Tensors
from tests.backends.engine import Engine
from tests.backends.graphs import Net


def convolution() -> Net:
    net = Net()
    net.add("Conv", net.input(1, 16, 14, 14), net.weights(16, 16, 3, 3), pads=[1] * 4)
    return net


def test_later_builds_use_the_winner_even_if_most_of_its_runs_were_paused(
    engine: Engine, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    device = next(device for device in list_devices() if device.kind == "cpu")
    own = Engine(OpenCLBackend(device, threads=2, cache_dir=tmp_path), tmp_path)
    measure, runs = PlanRunner.profile, []

    def direct_is_fastest(runner: PlanRunner, inputs: Tensors) -> list[int]:
        times = measure(runner, inputs)
        assert len(times) == len(runner.plan.launches)
        assert sum(times) > 0
        if any(launch.kernel.startswith("winograd") for launch in runner.plan.launches):
            return [100] * len(times)
        runs.append(runner)
        return [10**9 if len(runs) % 3 else 10] * len(times)

    monkeypatch.setattr(PlanRunner, "profile", direct_is_fastest)
    assert "winograd" in (own.build(convolution()) / "program.cl").read_text()
    own.build(convolution(), tune_s=600)
    assert "winograd" not in (own.check(convolution()) / "program.cl").read_text()

    runs.clear()
    own.build(convolution(), tune_s=600)
    assert not runs, "every option was tried already"


@pytest.mark.parametrize("algorithm", ["Direct", "Winograd", "FusedWinograd"])
def test_every_algorithm_gives_the_same_answer(
    engine: Engine, monkeypatch: pytest.MonkeyPatch, algorithm: str
) -> None:
    net = Net()
    for batch, side, height, width in ((2, 3, 29, 27), (1, 5, 21, 23)):
        x, weights = net.input(batch, 20, height, width), net.weights(70, 20, side, side)
        y = net.add("Conv", x, weights, net.weights(70), pads=[side // 2] * 4)
        net.add("Relu", net.add("Add", y, net.input(batch, 70, height, width)))
    decisions = compile_graph(optimize(net.graph()), engine.backend.target).decisions
    offers = [[o for o in d.options if o.startswith(f"{algorithm}(")] for d in decisions]
    assert any(offers)
    for end in (0, -1):  # the largest patch with the best tile, and the smallest with another
        choices = {d.signature: o[end] for d, o in zip(decisions, offers, strict=True) if o}
        monkeypatch.setattr(Tuner, "choices", lambda _, choices=choices: choices)
        engine.check(net)
