"""The `pipeline` section of a config: a graph of steps over other models."""

import re
from graphlib import CycleError, TopologicalSorter
from typing import Self

from pydantic import Field, field_validator, model_validator

from duolane.models.config.section import Section
from duolane.models.names import NAME_PATTERN

MOST_STEPS = 64
REQUEST = "request"  # in place of a step's name, for the pipeline's own inputs
DETECTIONS = "detections"

_STEP_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")


def split_source(source: str) -> tuple[str, str]:
    """The step and the tensor in `STEP.TENSOR`. Only the tensor's name may have dots."""
    step, _, tensor = source.partition(".")
    return step, tensor


class StepConfig(Section):
    """One use of a model. With neither `inputs` nor `each`, it gets the request as it was sent."""

    name: str = Field(description="Letters, digits, `_` and `-`. Other steps refer to it by this.")
    model: str = Field(description="A model on this server, or another pipeline.")
    version: str | None = Field(
        default=None, description="A number or an alias. Without it, the model's default version."
    )
    inputs: dict[str, str] = Field(
        default_factory=dict,
        description="For each of the model's inputs, its source: `request.NAME` or `STEP.OUTPUT`.",
    )
    each: str | None = Field(
        default=None, description="`STEP.detections` runs it on the crop of each detection."
    )

    @field_validator("version", mode="before")
    @classmethod
    def _allow_a_number(cls, value: object) -> object:
        return str(value) if type(value) is int else value

    @property
    def after(self) -> list[str]:
        """The steps that it waits for."""
        sources = [*self.inputs.values(), *filter(None, [self.each])]
        steps = dict.fromkeys(split_source(source)[0] for source in sources)
        return [step for step in steps if step != REQUEST]

    @model_validator(mode="after")
    def _check(self) -> Self:
        step = f"step {self.name!r:.80}"
        if not _STEP_NAME.fullmatch(self.name) or self.name == REQUEST:
            raise ValueError(
                f"{step} needs a name of up to 64 letters, digits, '_' and '-', other than "
                f"{REQUEST!r}"
            )
        for text in (self.model, self.version):
            if text is not None and not re.fullmatch(NAME_PATTERN, text):
                raise ValueError(f"{step} names {text!r:.150}, which no model or version is called")
        if self.each is not None:
            detector, tensor = split_source(self.each)
            if tensor != DETECTIONS or detector == REQUEST:
                raise ValueError(f"the `each` of {step} must be STEP.{DETECTIONS}")
            if self.inputs:
                raise ValueError(f"{step} gets crops by `each`, so it cannot have `inputs` too")
        return self


class PipelineConfig(Section):
    """Several models that answer one request, under one deadline."""

    steps: tuple[StepConfig, ...] = Field(
        min_length=1, description=f"Up to {MOST_STEPS}, in any order."
    )
    outputs: dict[str, str] = Field(
        default_factory=dict,
        description="For each of the pipeline's outputs, its source, as in `STEP.OUTPUT`. Without "
        "it, the outputs of the steps that no other reads.",
    )

    @property
    def in_order(self) -> list[StepConfig]:
        """Each step after those that it waits for."""
        steps = {step.name: step for step in self.steps}
        sorter = TopologicalSorter({step.name: step.after for step in self.steps})
        return [steps[name] for name in sorter.static_order()]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.steps) > MOST_STEPS:
            raise ValueError(
                f"it has {len(self.steps)} steps and the limit is {MOST_STEPS}, so step "
                f"{self.steps[MOST_STEPS].name!r} is one too many"
            )
        names = [step.name for step in self.steps]
        for step in self.steps:
            if names.count(step.name) > 1:
                raise ValueError(f"two steps are named {step.name!r}")
            for source in (*step.inputs.values(), *filter(None, [step.each])):
                _check_source(f"step {step.name!r}", source, [*names, REQUEST])
        for name, source in self.outputs.items():
            _check_source(f"output {name!r:.80}", source, names)
        try:
            TopologicalSorter({step.name: step.after for step in self.steps}).prepare()
        except CycleError as error:
            cycle = " -> ".join(map(repr, error.args[1]))
            raise ValueError(f"the steps {cycle} form a cycle") from None
        return self


def _check_source(reader: str, source: str, steps: list[str]) -> None:
    step, tensor = split_source(source)
    if step not in steps or not tensor:
        raise ValueError(
            f"{reader} reads {source!r:.150}, which is not STEP.TENSOR for any of {steps!r:.500}"
        )
