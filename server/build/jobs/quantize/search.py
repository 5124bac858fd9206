"""Finds the variant that meets the floor with the fewest layers left in float."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import onnx

from duolane.models.quantize.calibration import Calibration, exposing
from duolane.models.quantize.network import Network
from duolane.models.quantize.per_token import (
    STRENGTHS,
    ChannelStatistics,
    per_token_model,
    smoothed_weights,
    switched_per_token_model,
)
from duolane.models.quantize.qdq import CHOSEN_LAYER, qdq_model, scale_and_zero, switched_model
from duolane.models.quantize.ranges import METHODS, Range
from duolane.models.quantize.report import Fidelity, Floor
from duolane.models.quantize.samples import naming
from duolane.models.quantize.weights import Weights, quantize_weights
from duolane.models.spec import Tensors
from duolane.server.build.jobs.quantize.evaluator import Evaluator

# Ranking runs the model once for each layer and sample, so a large model gets few samples.
RANKING_VALUES = 200_000_000
FEWEST_FOR_RANKING, MOST_FOR_RANKING = 2, 32

RANKED_SHARE = 0.85  # of the progress, once that is done


@dataclass(frozen=True, slots=True)
class SearchResult:
    model: onnx.ModelProto
    fidelity: Fidelity
    float_layers: Sequence[str]
    method: str | None = None
    error_by_method: Mapping[str, float] = field(default_factory=dict)
    error_by_layer: Mapping[str, float] = field(default_factory=dict)  # the worst first


def find_fp16(network: Network, evaluator: Evaluator, floor: Floor) -> SearchResult:
    # Imported here because ONNX Runtime's converter changes `sys.path`.
    from duolane.models.quantize.half import half_model, overflowing_nodes, too_large

    tensors = [name for node in network.model.graph.node for name in node.output if name]
    runner, large = evaluator.open(exposing(network.model, tensors)), set[str]()
    for sample in evaluator.with_progress(evaluator.calibration, "measuring ranges", until=0.7):
        with naming(sample.name):
            large |= too_large({**(inputs := sample.read()), **runner.run(inputs)})
    runner.close()
    in_float = overflowing_nodes(network, large)
    model = half_model(network, in_float)
    fidelity = evaluator.measure(model, "measuring the error", until=1)
    return SearchResult(model, fidelity, [name for name in network.layers if name in in_float])


def find_int8(network: Network, evaluator: Evaluator, floor: Floor) -> SearchResult:
    scheme = (_PerToken if network.is_per_token else _FixedRanges)(network, evaluator, until=0.45)
    by_method = {
        method: evaluator.measure(
            scheme.model(method, network.layers),
            f"trying ranges by {method}",
            until=0.45 + 0.25 * done / len(scheme.methods),
        )
        for done, method in enumerate(scheme.methods, start=1)
    }
    errors = {method: floor.error_in(found) for method, found in by_method.items()}
    method = min(errors, key=errors.__getitem__)
    # A text model has so many layers that ranking them only for the report is not worth the wait.
    if network.is_per_token and floor.shortfall(by_method[method]) is None:
        model = scheme.model(method, network.layers)
        return SearchResult(model, by_method[method], [], method, errors)

    values_per_sample = scheme.values_seen / len(evaluator.calibration)
    affordable = int(RANKING_VALUES / max(1, values_per_sample * len(network.layers)))
    count = min(max(affordable, FEWEST_FOR_RANKING), MOST_FOR_RANKING)
    by_layer = _rank(scheme.switched(method), network, evaluator, floor, count)
    ranking = list(by_layer)

    def build(in_float: int) -> onnx.ModelProto:
        return scheme.model(method, ranking[in_float:])

    tried = {0: by_method[method]}

    def is_enough(in_float: int) -> bool:
        if in_float not in tried:
            step = f"trying with {in_float} of {len(ranking)} layers in float"
            # Nobody knows how many tries there will be, so each takes a part of what is left.
            until = 1 - (1 - RANKED_SHARE) / (len(tried) + 1)
            tried[in_float] = evaluator.measure(build(in_float), step, until)
        return floor.shortfall(tried[in_float]) is None

    # If nothing reaches the floor, float layers would only cost speed as well.
    in_float = fewest(is_enough, most=len(ranking) - 1) or 0
    return SearchResult(
        build(in_float), tried[in_float], ranking[:in_float], method, errors, by_layer
    )


def fewest(is_enough: Callable[[int], bool], most: int) -> int | None:
    """Search up to `most` for the smallest number that is enough, trying small ones first."""
    too_few, enough = -1, 0
    while not is_enough(enough):
        if enough == most:
            return None
        too_few, enough = enough, min(most, 2 * enough or 1)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
    return enough


class _FixedRanges:
    """Each activation has one range, which the samples decide."""

    def __init__(self, network: Network, evaluator: Evaluator, until: float) -> None:
        calibration = Calibration(network)
        _observe(network, evaluator, calibration.histograms, calibration.add, until)
        self.methods, self.values_seen = list(METHODS), calibration.values_seen
        self._network = network
        self._ranges = {method: calibration.ranges(method) for method in METHODS}
        self._weights = _weights(network, calibration, list(self._ranges.values()))

    def model(self, method: str, layers: Collection[str]) -> onnx.ModelProto:
        return qdq_model(self._network, layers, self._ranges[method], self._weights)

    def switched(self, method: str) -> onnx.ModelProto:
        return switched_model(self._network, self._ranges[method], self._weights)


class _PerToken:
    """Each token finds its own range at run time. The samples decide how channels are smoothed."""

    def __init__(self, network: Network, evaluator: Evaluator, until: float) -> None:
        statistics = ChannelStatistics(network)
        _observe(network, evaluator, statistics.tensors, statistics.add, until)
        strengths = {f"smoothing {strength}": strength for strength in STRENGTHS}
        self.methods, self.values_seen = list(strengths), statistics.values_seen
        self._network = network
        # Each method has weights of its own, so only the latest are kept.
        self._weights = lru_cache(maxsize=1)(
            lambda method: smoothed_weights(network, statistics, strengths[method])
        )

    def model(self, method: str, layers: Collection[str]) -> onnx.ModelProto:
        return per_token_model(self._network, layers, self._weights(method))

    def switched(self, method: str) -> onnx.ModelProto:
        return switched_per_token_model(self._network, self._weights(method))


def _observe(
    network: Network,
    evaluator: Evaluator,
    tensors: Collection[str],
    add: Callable[[Tensors], None],
    until: float,
) -> None:
    """Run the calibration samples, and pass on the inputs and these tensors of each."""
    given = {value.name for value in network.model.graph.input}
    runner = evaluator.open(exposing(network.model, set(tensors) - given))
    for sample in evaluator.with_progress(evaluator.calibration, "measuring ranges", until):
        with naming(sample.name):
            add({**(inputs := sample.read()), **runner.run(inputs)})


def _weights(
    network: Network, calibration: Calibration, candidates: Sequence[Mapping[str, Range]]
) -> dict[str, Weights]:
    weights = {}
    for name, layer in network.layers.items():
        scale = min(scale_and_zero(ranges[layer.inputs[0]])[0].item() for ranges in candidates)
        weights[name] = quantize_weights(network, layer, calibration.input_means(name), scale)
    return weights


def _rank(
    switched: onnx.ModelProto, network: Network, evaluator: Evaluator, floor: Floor, count: int
) -> dict[str, float]:
    runner, errors = evaluator.open(switched), {}

    def run(layer: int, inputs: Tensors) -> Tensors:
        return runner.run({**inputs, CHOSEN_LAYER: np.array(layer)})

    layers = evaluator.with_progress(
        list(network.layers), "finding the layers that hurt most", RANKED_SHARE
    )
    for index, name in enumerate(layers):
        errors[name] = floor.error_in(evaluator.measure_on_first(count, partial(run, index)))
    return dict(sorted(errors.items(), key=lambda item: -item[1]))
