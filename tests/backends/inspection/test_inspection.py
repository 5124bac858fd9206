"""Plans as data, their profiles, and the search for the first wrong layer."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from duolane.backends.base import BuildRequest
from duolane.backends.graph import formulas
from duolane.backends.graph.tiling import halos
from duolane.backends.inspection import verification
from duolane.backends.inspection.built_model import BuiltModel, build
from duolane.backends.inspection.reference import reference_for
from duolane.backends.inspection.stages import outline, profile
from duolane.backends.inspection.verification import verify
from duolane.models.errors import BadInput
from duolane.models.processing.compare import difference
from tests.backends.graphs import Net
from tests.backends.hybrid_check import Hybrid
from tests.backends.quantized import QuantizedNet


@contextmanager
def inspected(hybrid: Hybrid, net: Net, folder: Path, **settings: object) -> Iterator[BuiltModel]:
    onnx.save(model := net.model(), path := folder / "model.onnx")
    built = build(hybrid.backend, BuildRequest(path, net.shapes, **settings), model)
    with closing(built.runner):
        yield built


def three_layers() -> Net:
    net = Net()
    x = net.input(1, 8, 40, 40)
    for op, name in (("Relu", "first"), ("Sigmoid", "second"), ("Relu", "third")):
        x = net.add(op, net.add("Conv", x, net.weights(8, 8, 2, 2)), output=name)
    return net


def test_a_sound_engine_agrees_at_every_layer(hybrid: Hybrid, tmp_path: Path) -> None:
    net = three_layers()
    with inspected(hybrid, net, tmp_path) as built:
        checks = verify(built, net.feeds)
    assert [check.tensor for check in checks] == ["first", "second", "third", "third"]
    assert all(check.error < 1e-5 and not check.difference for check in checks)


@pytest.mark.parametrize("bytes_at_once", [1 << 20, 1], ids=["together", "one by one"])
def test_the_layer_with_a_wrong_kernel_is_named(
    hybrid: Hybrid, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, bytes_at_once: int
) -> None:
    monkeypatch.setitem(formulas.FORMULAS, "Sigmoid", "1.0f / (1.0f + vexp({a}))")
    monkeypatch.setattr(verification, "_BYTES_AT_ONCE", bytes_at_once)
    net = three_layers()
    with inspected(hybrid, net, tmp_path) as built:
        sound, wrong = verify(built, net.feeds)
    assert (sound.tensor, sound.difference) == ("first", None)
    assert (wrong.tensor, wrong.operators) == ("second", ("Conv", "Sigmoid"))
    assert wrong.difference and wrong.error > 0.1


def test_a_fault_that_only_the_served_plan_has_is_found(
    hybrid: Hybrid, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    net = Net()
    net.add("Conv", net.input(1, 8, 40, 40), net.weights(8, 8, 2, 2), pads=[1] * 4)
    monkeypatch.setattr(halos, "_slid", lambda halo, axis: replace(halo, before=0, after=1))
    with inspected(hybrid, net, tmp_path, memory_budget_bytes=64 << 10) as built:
        layer, output = verify(built, net.feeds)
    assert not layer.difference and output.difference


def quantized_layers() -> Net:
    net = QuantizedNet()
    x = net.bytes(1, 8, 12, 12)
    for op in ("Abs", "Sigmoid", "Abs"):
        x = net.pair(net.add(op, net.pair(net.conv(x, 8, 8, (2, 2)), 0.031)), 0.017, 0)
    return net


def test_a_quantized_model_is_shown_as_int8_and_agrees(hybrid: Hybrid, tmp_path: Path) -> None:
    net = quantized_layers()
    with inspected(hybrid, net, tmp_path) as built:
        (stage,), checks = outline(built, {}), verify(built, net.feeds)
    assert stage.dot
    assert [run.types for run in stage.kernels if run.kernel.startswith("direct")] == [
        "int8",
        "int8",
        "int8 to float32",
    ]
    assert len(checks) == 5 and not any(check.difference for check in checks)


@pytest.mark.slow
def test_an_int8_kernel_that_is_only_slightly_wrong_is_named(
    hybrid: Hybrid, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(formulas.FORMULAS, "Sigmoid", "1.0f / (1.0f + vexp(-0.7f * {a}))")
    net = quantized_layers()
    with inspected(hybrid, net, tmp_path) as built:
        wrong = verify(built, net.feeds)[-1]
    assert wrong.difference and "Sigmoid" in wrong.operators


@pytest.mark.slow
def test_a_wrong_int8_kernel_is_beyond_the_slack_that_a_server_allows(
    hybrid: Hybrid, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(formulas.FORMULAS, "Sigmoid", "1.0f / (1.0f + vexp({a}))")
    net = quantized_layers()
    reference = reference_for(net.model(), net.feeds, 1)
    with inspected(hybrid, net, tmp_path) as built:
        assert difference(reference.outputs, built.runner.run(net.feeds), reference.slack)


def test_tiles_and_the_host_are_stages_with_times(hybrid: Hybrid, tmp_path: Path) -> None:
    net = three_layers()
    pooled = net.add("MaxPool", "third", kernel_shape=[4, 4], strides=[4, 4])
    head = net.add("Conv", net.add("GlobalMaxPool", pooled), net.weights(8, 8, 1, 1))
    net.add("NonZero", head, output="found")
    with inspected(hybrid, net, tmp_path, memory_budget_bytes=80 << 10) as built:
        tiled, rest, host = outline(built, profile(built, net.feeds))
    assert tiled.tiles > 1 and rest.tiles == 1
    assert [node.name for node in host.nodes] == ["found"] and host.time_ns
    (second,) = (run for run in tiled.kernels if run.operators == ("Conv", "Sigmoid"))
    _, _, height, width = tiled.tile_shape
    assert second.flops == 2 * 8 * 8 * 4 * (height - 2) * (width - 2)
    assert sum(run.time_ns for run in tiled.kernels) > 0


def test_pinning_a_node_that_does_not_exist_is_the_callers_mistake(
    hybrid: Hybrid, tmp_path: Path
) -> None:
    net = three_layers()
    request = BuildRequest(tmp_path, net.shapes, host_nodes=("fourth",))
    with pytest.raises(BadInput, match="fourth"):
        build(hybrid.backend, request, net.model())
