"""A quantization's accuracy floor, and its report on accuracy, size and speed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, computed_field

Precision: TypeAlias = Literal["int8", "fp16"]

FEWEST_SAMPLES = 8
MOST_SAMPLES = 1000
MOST_SKIPPED_NAMES = 20

# Near-ties flip under any rounding, and one flip among 25 samples is 4 points already.
DEFAULT_MIN_AGREEMENT = 0.9
DEFAULT_MAX_ERROR = 0.05
DEFAULT_MIN_COSINE = 0.99
CLASSIFIER_MAX_ERROR = 0.25  # loose, since probabilities move far more than their order

CLEARLY_FASTER = 1.05
FEWEST_ROUNDS, MOST_ROUNDS = 7, 31
TIMING_BUDGET_NS = 500_000_000


class Fidelity(BaseModel):
    """How close a variant's outputs are to the original's, on the samples held out."""

    top1_agreement: float | None = Field(
        default=None,
        description="If the output is a list of scores. For a language model, how often the "
        "likeliest next token is the original's.",
    )
    perplexity: float | None = Field(
        default=None, description="A language model's, on the texts. Lower is better."
    )
    original_perplexity: float | None = Field(
        default=None, description="The original's, on the same texts."
    )
    cosine: float | None = Field(
        default=None, description="If the model embeds texts: the mean over their embeddings."
    )
    output_error: float = Field(description="Relative root mean square, of the worst output.")
    is_finite: bool = Field(default=True, description="Wherever the original's outputs are.")


class Floor(BaseModel):
    """The least accuracy that is good enough."""

    model_config = ConfigDict(allow_inf_nan=False)

    min_agreement: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The least share of samples with the original's top class. With no floor "
        "given, 0.9 for a classifier, and of the next tokens for a language model.",
    )
    max_error: float | None = Field(
        default=None,
        ge=0,
        description="The most relative error of any output. With no floor given, 0.25 for a "
        "classifier, none for an embedder or a language model, and otherwise 0.05.",
    )
    min_cosine: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The least mean cosine to the original's embeddings. With no floor given, "
        "0.99 for an embedder.",
    )

    def or_default(self, is_classifier: bool, embeds: bool = False) -> "Floor":
        if (self.min_agreement, self.max_error, self.min_cosine) != (None, None, None):
            return self
        if embeds:
            return Floor(min_cosine=DEFAULT_MIN_COSINE)
        if is_classifier:
            return Floor(min_agreement=DEFAULT_MIN_AGREEMENT, max_error=CLASSIFIER_MAX_ERROR)
        return Floor(max_error=DEFAULT_MAX_ERROR)

    def error_in(self, found: Fidelity) -> float:
        """What methods and layers are ranked by. Agreement on a few samples is mostly luck."""
        if self.min_cosine is None or found.cosine is None:
            return found.output_error
        return float(f"{1 - found.cosine:.4g}")

    def shortfall(self, found: Fidelity) -> str | None:
        agreement, error = found.top1_agreement or 0, found.output_error
        if not found.is_finite:
            return "it gives NaN or infinity where the original does not"
        if self.min_agreement is not None and agreement < self.min_agreement:
            return f"top-1 agreement is {agreement:.3g}, and min_agreement {self.min_agreement:g}"
        if self.min_cosine is not None and (cosine := found.cosine or 0) < self.min_cosine:
            return f"the cosine is {cosine:.6g}, and min_cosine {self.min_cosine:g}"
        if self.max_error is not None and error > self.max_error:
            return f"the output error is {error:.3g}, and max_error {self.max_error:g}"
        return None


@dataclass(frozen=True, slots=True)
class Order:
    """A request to quantize a model."""

    precision: Precision
    floor: Floor
    folder: Path  # scratch space
    samples: Sequence[tuple[str, Path]]  # each file's name as its sender knows it, and its path


class LayerError(BaseModel):
    """What quantizing one layer costs."""

    name: str = Field(description="The layer's name in the graph.")
    op: str = Field(description="Its ONNX operator.")
    error: float = Field(
        description="When this layer alone is quantized: the output error, or 1 - cosine if the "
        "floor has `min_cosine`."
    )
    in_float: bool = Field(description="Whether it stays in FP32.")


class Speed(BaseModel):
    """For one sample, timed in turns. For a language model, one token, as timed at load."""

    original_ms: float = Field(description="The original's time.")
    ms: float = Field(description="The variant's time.")
    speedup: float = Field(description="The original's time / the variant's.")

    @classmethod
    def of(cls, rounds: Sequence[tuple[int, int]]) -> Self:
        """Each round has the original's nanoseconds, then the variant's."""
        # The lower quartile: live requests pause some of the runs.
        before, after = (sorted(ns)[len(ns) // 4] / 1e6 for ns in zip(*rounds, strict=True))
        speedup = round(before / max(after, 1e-6), 2)
        return cls(original_ms=round(before, 4), ms=round(after, 4), speedup=speedup)


def wants_another_round(rounds: Sequence[tuple[int, int]]) -> bool:
    is_brief = sum(map(sum, rounds)) < TIMING_BUDGET_NS
    return len(rounds) < (MOST_ROUNDS if is_brief else FEWEST_ROUNDS)


class Report(Floor, Fidelity):
    """A variant's accuracy, size and speed, and the floor that it was to meet."""

    precision: Precision = Field(description="That of the variant.")
    samples: int = Field(description="How many were used.")
    held_out: int = Field(description="How many of them only measured the accuracy.")
    tokens: int | None = Field(
        default=None, description="For a language model: how many next tokens were compared."
    )
    built_in_text: bool = Field(
        default=False,
        description="Whether no samples came, so that Duolane's own short English text judged it.",
    )
    method: str | None = Field(
        default=None,
        description="How the activations' ranges were chosen, or how they were smoothed.",
    )
    error_by_method: dict[str, float] = Field(
        default={}, description="The output error, or 1 - cosine if the floor has `min_cosine`."
    )
    layers: int = Field(description="Convolutions and matrix products with constant weights.")
    float_layers: list[str] = Field(description="Those that stay in FP32.")
    worst_layers: list[LayerError] = Field(
        default=[], description="The five layers that add the most error."
    )
    size_bytes: int = Field(description="The variant's size.")
    original_size_bytes: int = Field(description="The original's size.")
    speed: dict[str, Speed] = Field(default={}, description="By lane.")
    skipped_files: list[str] = Field(
        default=[], description="The first 20 files of a zip that were passed over, as no samples."
    )
    skipped_count: int = Field(default=0, description="How many files were passed over in all.")

    def note_skipped(self, names: Sequence[str]) -> None:
        self.skipped_files = [name[:200] for name in names[:MOST_SKIPPED_NAMES]]
        self.skipped_count = len(names)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def meets_floor(self) -> bool:
        """Whether it is as accurate as the floor asks."""
        return self.shortfall(self) is None

    @property
    def suits_auto(self) -> bool:
        return self.meets_floor and any(s.speedup >= CLEARLY_FASTER for s in self.speed.values())

    @property
    def warnings(self) -> list[str]:
        found = []
        if shortfall := self.shortfall(self):
            found.append(f"It is under the accuracy floor: {shortfall}.")
        for lane, speed in self.speed.items():
            if speed.speedup < CLEARLY_FASTER:
                how = "slower" if speed.speedup < 1 else "hardly faster"
                found.append(
                    f"It is {how} than the original ({lane}): "
                    f"{speed.ms:.3g} ms against {speed.original_ms:.3g} ms."
                )
        if not self.speed:
            found.append("Its speed was not measured.")
        if not self.suits_auto:
            again = " Quantizing again times it anew." if self.meets_floor and self.speed else ""
            found.append(f"precision=auto does not use it.{again}")
        return found
