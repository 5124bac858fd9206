"""A built decoder, loaded."""

import numpy as np
from numpy.typing import NDArray

from duolane.backends.opencl.decoder.table import LOGITS, Limits, plan_inputs
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.backends.sampling import pick
from duolane.backends.steps import NOTHING, Step
from duolane.models.spec import Tensors


class PlanGenerator:
    def __init__(self, runner: PlanRunner, limits: Limits) -> None:
        self.runner = runner
        self._limits = limits

    def run(self, inputs: Tensors) -> Tensors:
        step = Step(**inputs)
        return pick(step, self.logits(step))._asdict()

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Run the step, and give a row for each sequence that wants a token."""
        fewest = 0 if self.runner.plan.persistent else 1  # a driver may refuse an empty grid
        logits = self.runner.run(plan_inputs(step, self._limits, fewest))[LOGITS]
        return logits[: np.count_nonzero(step.wanted != NOTHING), : self._limits.vocabulary]

    def close(self) -> None:
        self.runner.close()
