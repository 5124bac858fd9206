"""The autotuner: finds the fastest algorithm and tile for each layer, by timing whole plans.

A layer that is timed alone has its weights in the CPU's cache, which it never has in a real run. So
each round builds a challenger, in which every layer takes an option that it has not tried yet, and
profiles it alternately with the best plan so far. Each layer keeps the faster option.
"""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from duolane.backends.graph.ir import Graph
from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.opencl.cache import TUNING, Finding, read_findings, write_findings
from duolane.backends.opencl.compiler.pipeline import CompiledPlan, compile_graph
from duolane.backends.opencl.group_limits import within_group_limits
from duolane.backends.opencl.plan import Plan, Target
from duolane.backends.opencl.runtime.driver import Driver, explained
from duolane.backends.opencl.runtime.packed import bookkeeping
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.models.spec import Tensors

_MIN_TURNS, _MAX_TURNS, _RACE_S = 8, 100, 1.5
_MARGIN = 0.98  # a smaller gain is more likely noise


class Tuner:
    """Tunes graphs. Results are stored by layer signature, so later models reuse them."""

    def __init__(self, driver: Driver, target: Target, cache_dir: Path) -> None:
        self._driver = driver
        self._target = target
        key = hashlib.sha256(f"{driver.identity} {target}".encode()).hexdigest()[:16]
        self._path = cache_dir / TUNING / f"{key}.json"

    def choices(self) -> dict[str, str]:
        return {signature: finding.best for signature, finding in self.findings().items()}

    def findings(self) -> dict[str, Finding]:
        return read_findings(self._path)

    def tune(self, graph: Graph, seconds: float) -> None:
        """Run rounds until the options or the time run out. Each round's results are saved."""
        round_s = 0.0
        while round_s < seconds:
            wall, processor = time.monotonic(), time.process_time()
            if not self._round(graph):
                return
            # The processor's clock stands still while the builder is paused.
            round_s = min(time.monotonic() - wall, max(time.process_time() - processor, _RACE_S))
            seconds -= round_s

    def _round(self, graph: Graph) -> bool:
        findings = self.findings()
        champion = self._compile(graph, self.choices())
        trials = {}
        for decision in champion.decisions:
            known = findings.get(decision.signature)
            tried = {decision.chosen, *(known.tried if known else ())}
            if untried := [option for option in decision.options if option not in tried]:
                trials[decision.signature] = untried[0]
                findings[decision.signature] = Finding(
                    decision.chosen, frozenset({*tried, untried[0]})
                )
        if not trials:
            return False
        challenger = self._compile(graph, self.choices() | trials)
        with explained("time the kernels"), self._driver.watched():
            before, after = self._race(_sample_inputs(graph, champion.plan), champion, challenger)
        for signature, option in trials.items():
            if (after[signature] < _MARGIN * before[signature]).all():
                findings[signature] = Finding(option, findings[signature].tried)
        merged = self.findings() | {signature: findings[signature] for signature in trials}
        write_findings(self._path, merged)
        return True

    def _compile(self, graph: Graph, choices: dict[str, str]) -> CompiledPlan:
        """With a launch for each layer, so that each has a time of its own."""
        compile_ = partial(compile_graph, graph, self._target, choices, None, merges=False)
        return within_group_limits(self._driver, compile_)

    def _race(self, inputs: Tensors, *plans: CompiledPlan) -> list[dict[str, NDArray[np.float64]]]:
        with self._loaded(plans[0]) as first, self._loaded(plans[1]) as second:
            turns: list[tuple[list[int], list[int]]] = []
            deadline = time.monotonic() + _RACE_S
            while len(turns) < (_MAX_TURNS if time.monotonic() < deadline else _MIN_TURNS):
                turns.append((first.profile(inputs), second.profile(inputs)))
        return [_by_signature(plan, [turn[i] for turn in turns]) for i, plan in enumerate(plans)]

    @contextmanager
    def _loaded(self, compiled: CompiledPlan) -> Iterator[PlanRunner]:
        with closing(PlanRunner(self._driver, compiled.plan)) as runner:
            for _ in runner.prepare(self._driver.compile(compiled.source), compiled.weights):
                pass
            yield runner


def _by_signature(
    compiled: CompiledPlan, profiles: list[list[int]]
) -> dict[str, NDArray[np.float64]]:
    """Two independent times for each kind of layer: from the even runs, and from the odd.

    Each is a minimum, since a pause or a busy neighbour can only ever add time.
    """
    times, launches = np.array(profiles), compiled.plan.launches
    starts = [decision.first_call for decision in compiled.decisions]
    totals: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))
    for decision, start, end in zip(
        compiled.decisions, starts, [*starts[1:], len(launches)], strict=True
    ):
        own = [i for i in range(start, end) if launches[i].layer == decision.layer]
        runs = times[:, own].sum(axis=1)
        totals[decision.signature] += (runs[0::2].min(), runs[1::2].min())
    return totals


def _sample_inputs(graph: Graph, plan: Plan) -> Tensors:
    """With run-time sizes, they have the usual counts, in sequences that are equally long."""
    random, inputs = np.random.default_rng(0), {}
    for port in plan.inputs:
        shape = port.shape if port.rows is None else (graph.usual_rows[port.rows], *port.shape[1:])
        # Integers may be indices, for which only zero is sure to be in range.
        inputs[port.name] = np.asarray(random.random(shape) * (port.dtype == "float32"), port.dtype)
    tokens, sequences = graph.usual_rows
    return inputs | bookkeeping([tokens // sequences] * sequences) if COUNTS in inputs else inputs
