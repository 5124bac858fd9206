"""The steps in their order, what they share, and the process that runs one.

This needs only the standard library, so that a missing package stops only the steps that use it.
"""

import json
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

from benchmarks.gpu_check.report import Finding, append

TITLES = {"googlenet": "GoogLeNet", "resnet50": "ResNet-50", "encoder": "BERT-sized encoder"}
BATCH = 32

RIGHT = "Every answer right"
GOOGLENET_MS = 1.2  # what Xilinx's WP504 gives for a V100, and for its own U250
ON_TIME = 0.99

UNDER_MS = f"Under {GOOGLENET_MS} ms"
AHEAD = "Ahead of eager PyTorch"
TIGHT_ON_TIME = f"{ON_TIME:.0%} of tight requests on time"


class Lacking(Exception):
    """This machine does not have the engine that a step or a part of one needs."""


@dataclass
class Setup:
    """What the first step has found. Until it finds a GPU, this is a rehearsal."""

    scratch: Path
    must_rehearse: bool = False
    gpu: str | None = None  # its name
    uuid: str | None = None  # if it is NVIDIA's
    hardware: str | None = None  # as in `Device.hardware`
    seconds: float = 0  # that the present step should take

    @classmethod
    def load(cls, scratch: Path) -> Self:
        return cls(scratch, **json.loads((scratch / "setup.json").read_text()))

    def save(self) -> None:
        found = {name: value for name, value in asdict(self).items() if name != "scratch"}
        (self.scratch / "setup.json").write_text(json.dumps(found))

    def note(self, name: str, measured: str) -> None:
        append(self.scratch, Finding(name, measured))

    def check(self, name: str, measured: str, target: str, is_met: bool) -> None:
        append(self.scratch, Finding(name, measured, target, bool(is_met)))

    def race(self, name: str, measured: str, target: str, is_met: bool) -> None:
        """As `check`, for a speed, which only a GPU is held to."""
        append(self.scratch, Finding(name, measured, target, bool(is_met) if self.gpu else None))

    @contextmanager
    def attempt(self, name: str, target: str = "") -> Iterator[None]:
        """Whatever goes wrong in the block is reported, and the step goes on after it."""
        try:
            yield
        except Lacking as lack:
            append(self.scratch, Finding(name, f"Left out: {lack}", target))
        except Exception as error:
            traceback.print_exc()
            self.check(name, f"Failed: {type(error).__name__}: {error}", target, False)


@dataclass(frozen=True)
class Step:
    title: str
    function: str  # in this package. It takes a Setup, and `arguments`
    weight: float  # roughly its seconds
    target: str = ""  # shown if it does not get as far as its own findings
    arguments: tuple[object, ...] = ()


def _model_steps(name: str, weight: float) -> list[Step]:
    title, target = TITLES[name], f"{UNDER_MS}. {AHEAD}" if name == "googlenet" else AHEAD
    return [
        Step(f"{title}, tuning for batch 1", "speed:build", weight, RIGHT, (name, 1)),
        Step(f"{title}, tuning for batches", "speed:build", weight, RIGHT, (name, BATCH)),
        Step(f"{title}, timing", "speed:compare", 25, target, (name,)),
    ]


STEPS = (
    Step("What is here", "machine:survey", 20),
    Step("Kernels", "checks:kernels", 60, RIGHT),
    Step("Language models", "checks:decoders", 20, RIGHT),
    Step("The session's faults", "checks:sessions", 25, RIGHT),
    *_model_steps("googlenet", 35),
    Step("Images per joule", "speed:energy", 20),
    Step("The mixed workload", "serving:mixed", 55, TIGHT_ON_TIME),
    *_model_steps("resnet50", 30),
    *_model_steps("encoder", 30),
)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a server is stopped too
    step, setup = STEPS[int(sys.argv[1])], Setup.load(Path(sys.argv[2]))
    setup.seconds = float(sys.argv[3])
    with setup.attempt(step.title, step.target):
        resolve_name(f"{__package__}.{step.function}")(setup, *step.arguments)


if __name__ == "__main__":
    resolve_name(f"{__spec__.name}:main")()  # by its name, so that there is one class Lacking
