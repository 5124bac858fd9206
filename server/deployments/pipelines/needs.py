"""Which models stored pipelines need: who may store one, what may go, and what loads first."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from duolane.models.config import ModelConfig
from duolane.models.config.pipeline import StepConfig
from duolane.models.errors import Conflict, Forbidden
from duolane.models.registry.routing import DEFAULT_ALIAS
from duolane.models.registry.versions import StoredModel, Version

Stored: TypeAlias = Mapping[str, StoredModel]
Sees: TypeAlias = Callable[[str], bool]  # whether the caller's key is for a model


def sees_none(model: str) -> bool:
    return False


def check_access(config: ModelConfig, sees: Sees) -> None:
    """Whoever may call a pipeline gets its models' answers, so its author must have them all."""
    for step in _steps(config):
        if not sees(step.model):
            raise Forbidden(f"Step {step.name!r}: this key is not for the model {step.model!r}.")


def check_still_stored(models: Stored, config: ModelConfig) -> None:
    for step in _steps(config):
        if step.model not in models:
            raise Conflict(f"Step {step.name!r}: the model {step.model!r} is not stored.")


def refuse_deleting(models: Stored, name: str, version: str | None, sees: Sees) -> None:
    """Raises Conflict if a pipeline needs this model or, with `version`, this number or alias."""
    if version == DEFAULT_ALIAS:
        return  # requests then get the newest version
    stored = models.get(name) or StoredModel()
    if version and version.isdecimal():
        version = None if len(stored.versions) == 1 else str(int(version))
    for user, step in _uses(models, name):
        named = step.version and (
            str(int(step.version)) if step.version.isdecimal() else step.version
        )
        if version in (None, named):
            what = repr(name) if version is None else f"{version!r} of {name!r}"
            who = "a pipeline that this key is not for"
            if sees(user.name):
                who = f"step {step.name!r} of the pipeline {user.name!r}, version {user.number}"
            raise Conflict(f"{what} is needed by {who}. Delete that first.")


def in_loading_order(models: Stored) -> list[str]:
    """Models first, and each pipeline after all that its steps name."""
    depths: dict[str, int] = {}

    def depth(name: str) -> int:
        if name not in depths and name in models:
            depths[name] = 0  # which ends a cycle
            configs = [version.contents.config for version in models[name].versions.values()]
            named = {step.model for config in configs for step in _steps(config)}
            depths[name] = max((1 + depth(model) for model in named), default=0)
        return depths.get(name, 0)

    return sorted(models, key=depth)


def _uses(models: Stored, name: str) -> Iterator[tuple[Version, StepConfig]]:
    for user, model in models.items():
        for version in reversed(model.versions.values()) if user != name else ():
            for step in _steps(version.contents.config):
                if step.model == name:
                    yield version, step


def _steps(config: ModelConfig) -> tuple[StepConfig, ...]:
    return config.pipeline.steps if config.pipeline else ()
