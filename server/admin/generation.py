"""A language model's part of its description."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from duolane.server.deployments.generator import Generator


class GenerationDescription(BaseModel):
    """Where a language model generates, what that costs, and how much of it is in use."""

    backend: str = Field(description="The engine.")
    device: str = Field(description="The device's name.")
    hardware: str = Field(description="What it shares with the lanes: `cpu`, or a GPU's address.")
    workers: int = Field(description="How many devices it is loaded on.")
    reason: str | None = Field(description="Why it is not on OpenCL, if it is not.")
    weights: str = Field(description="The type in which its matrices are kept.")
    weights_mib: float = Field(description="Their size.")
    vocabulary: int = Field(description="How many tokens it knows.")
    context: int = Field(description="The most tokens in a prompt and its answer.")
    cache_tokens: int = Field(description="The size of each worker's KV cache.")
    cache_mib: float = Field(description="The same, in memory.")
    held_cache_tokens: int = Field(description="What the generations under way hold of it.")
    streams: int = Field(description="The generations under way.")
    ms_by_streams: dict[int, float] = Field(description="The time of a step, by its generations.")
    ms_per_cached_token: float = Field(description="What a step adds for each earlier token.")
    ms_per_prompt_token: float = Field(description="What a step adds for each token of a prompt.")
    ms_per_prompt_pair: float = Field(description="And for each token before each of those.")

    @classmethod
    def of(cls, generators: Sequence[Generator]) -> "GenerationDescription | None":
        if not generators or (route := generators[0].route) is None:
            return None
        first, report, profile = generators[0], generators[0].report, route.profile
        return cls(
            backend=first.instance.device.backend,
            device=first.instance.device.name,
            hardware=first.instance.handle.worker.device,
            workers=len(generators),
            reason=first.fallback,
            weights=report.weight_type,
            weights_mib=round(report.weight_bytes / 2**20, 1),
            vocabulary=report.vocabulary,
            context=first.context,
            cache_tokens=first.cache_tokens,
            cache_mib=round(report.cache_bytes / 2**20, 1),
            held_cache_tokens=sum(each.held_tokens for each in generators),
            streams=sum(each.streams for each in generators),
            ms_by_streams={rows: round(ns / 1e6, 3) for rows, ns in profile.ns_by_rows.items()},
            ms_per_cached_token=round(profile.read_ns / 1e6, 9),
            ms_per_prompt_token=round(profile.token_ns / 1e6, 6),
            ms_per_prompt_pair=round(profile.pair_ns / 1e6, 9),
        )
