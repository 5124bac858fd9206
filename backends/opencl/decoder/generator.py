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
        plan = runner.plan
        ports = (*plan.inputs, *plan.outputs) if plan.persistent else ()
        self._in_place = {port.name: runner.in_place(port) for port in ports}

    def run(self, inputs: Tensors) -> Tensors:
        step = Step(**inputs)
        return pick(step, self.logits(step))._asdict()

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Run the step. The rows, one for each sequence that wants a token, last until the next."""
        if self._in_place:
            for name, values in plan_inputs(step, self._limits).items():
                self._in_place[name][: len(values)] = values
            self.runner.run_in_place()
            logits = self._in_place[LOGITS]
        else:
            inputs = plan_inputs(step, self._limits, fewest_wanted=1)  # no grid may be empty
            arrays = {name: np.array(values, np.int32) for name, values in inputs.items()}
            logits = self.runner.run(arrays)[LOGITS]
        rows = len(step.wanted) - step.wanted.tolist().count(NOTHING)
        return logits[:rows, : self._limits.vocabulary]

    def close(self) -> None:
        self._in_place.clear()
        self.runner.close()
