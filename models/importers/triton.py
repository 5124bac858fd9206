"""A model as Triton keeps it: a config, and a folder for each version."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from duolane.models.bundle import MODEL, Bundle, by_normal_name, check_file_name, gather, read_text
from duolane.models.config import parse_config
from duolane.models.errors import BadConfig, BadModel
from duolane.models.processing.labels import parse_labels
from duolane.models.store.staging import StagedFile

LARGEST_BATCH = 4096
TRITON_CONFIG = "config.pbtxt"
REPEATED = ("input", "output", "versions")  # its fields that are lists even if given once


def is_version_name(name: str) -> bool:
    """As in Triton, a number with a leading zero is none."""
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,17}", name))


class _Message(BaseModel):
    # What is not listed tunes Triton's own engines and scheduler. Duolane measures instead.
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True)


class _Tensor(_Message):
    name: str = ""
    label_filename: str = ""
    reshape: dict[str, Any] | None = None


class _QueuePolicy(_Message):
    default_timeout_microseconds: Annotated[int, Field(ge=0)] = 0


class _DynamicBatching(_Message):
    default_queue_policy: _QueuePolicy = _QueuePolicy()


class _Specific(_Message):
    versions: tuple[int, ...] = ()


class _Latest(_Message):
    num_versions: Annotated[int, Field(ge=0)] = 0


class _VersionPolicy(_Message):
    latest: _Latest = _Latest()
    specific: _Specific = _Specific()


class TritonConfig(_Message):
    platform: str = ""
    backend: str = ""
    default_model_filename: str = ""
    max_batch_size: Annotated[int, Field(ge=0)] | None = None
    input: tuple[_Tensor, ...] = ()
    output: tuple[_Tensor, ...] = ()
    dynamic_batching: _DynamicBatching = _DynamicBatching()
    version_policy: _VersionPolicy = _VersionPolicy()
    sequence_batching: dict[str, Any] | None = None
    ensemble_scheduling: dict[str, Any] | None = None

    @property
    def engine(self) -> str:
        return self.platform or self.backend

    @property
    def labels_file(self) -> str | None:
        """Labels belong to the first output that has any."""
        return next((out.label_filename for out in self.output if out.label_filename), None)

    def settings(self) -> dict[str, Any]:
        """The keys of Duolane's config that say the same."""
        settings: dict[str, Any] = {}
        if self.max_batch_size == 0:
            settings["batching"] = False
        elif self.max_batch_size:
            settings["max_batch"] = min(self.max_batch_size, LARGEST_BATCH)
        if timeout_us := self.dynamic_batching.default_queue_policy.default_timeout_microseconds:
            settings["deadline_ms"] = timeout_us / 1000
        if labelled := next((out.name for out in self.output if out.label_filename), None):
            settings["labels_output"] = labelled
        return settings

    def served_versions(self, numbers: Collection[int]) -> list[int]:
        """In ascending order. Without a policy, all of them."""
        allowed = self.version_policy.specific.versions
        served = sorted(number for number in numbers if not allowed or number in allowed)
        if not served:
            raise BadModel(f"There is no version to serve, as in 1/{MODEL}.")
        return served[-self.version_policy.latest.num_versions :]

    def newest_version(self, folders: Collection[str]) -> str:
        """Of those that Triton would serve."""
        numbered = {int(name): name for name in folders if is_version_name(name)}
        return numbered[self.served_versions(numbered)[-1]]


def read_triton_config(document: object, engines: tuple[str, ...] = ("onnx",)) -> TritonConfig:
    """From its JSON form. What would give other answers here than on Triton is refused."""
    try:
        config = TritonConfig.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise BadConfig(f"Triton's config, at {place!r:.80}: {problem['msg']}.") from error
    for key in ("sequence_batching", "ensemble_scheduling"):
        if getattr(config, key) is not None:
            raise BadConfig(f"Triton's `{key}` is not supported: each request runs one model once.")
    if config.engine and not config.engine.startswith(engines):
        raise BadConfig(f"The model is for Triton's {config.engine!r:.80}. Export it to ONNX.")
    for tensor in (*config.input, *config.output):
        if tensor.reshape is not None:
            raise BadConfig(
                f"Triton's `reshape` of {tensor.name!r:.80} is not supported. Remove it, and use "
                "the model's own shape."
            )
    return config


def triton_settings(document: object) -> dict[str, Any]:
    """With a null for each setting that Triton's config leaves at its default."""
    config = read_triton_config(document)
    resets = ("deadline_ms", *(() if config.max_batch_size is None else ("batching", "max_batch")))
    return dict.fromkeys(resets) | config.settings()


def bundle_from_triton(document: object, files: Mapping[str, StagedFile]) -> Bundle:
    """`files` are by their paths in the model's folder, such as 1/model.onnx."""
    config = read_triton_config(document)
    files = by_normal_name(files)
    version = config.newest_version({name.partition("/")[0] for name in files if "/" in name})
    own = {name: file for name, file in files.items() if name.startswith(f"{version}/")}
    named = f"{version}/{config.default_model_filename or MODEL}"
    bundle = gather(own, named if named in own else None)
    if config.labels_file:
        if (labels := files.get(check_file_name(config.labels_file))) is None:
            raise BadConfig(f"The labels file {config.labels_file!r:.200} is not in the upload.")
        bundle = replace(bundle, labels=parse_labels(read_text(labels, "labels file")))
    return replace(bundle, config=parse_config(orjson.dumps(config.settings()), bundle.config))
