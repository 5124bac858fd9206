"""A model as Triton keeps it: a config, and a folder for each version."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from duolane.models.bundle import MODEL, Bundle, by_normal_name, check_file_name, gather, read_text
from duolane.models.config import parse_config
from duolane.models.errors import BadConfig, BadModel
from duolane.models.processing.labels import parse_labels
from duolane.models.registry.store.staging import StagedFile
from duolane.models.spec import VARIABLE

LARGEST_BATCH = 4096
TRITON_CONFIG = "config.pbtxt"

# Its fields that are lists even if given once.
REPEATED = ("input", "output", "versions", "dims", "shape", "parameters", "priority_queue_policy")

# Those of its settings that change answers and cannot be followed, and why.
_UNSUPPORTED = {
    "sequence_batching": "each request runs one model once",
    "ensemble_scheduling": "each request runs one model once",
    "batch_input": "a model gets only what its requests send",
    "batch_output": "outputs are split by their first axis",
    "model_repository_agents": "a model's files are served as they are",
}

# The keys of Duolane's config that a config of Triton's speaks for, even by leaving them out.
_REPLACED = (
    "deadline_ms",
    "queue_timeout_ms",
    "queue_timeout_ms_by_priority",
    "reshape",
    "outputs",
    "parameters",
)


def is_version_name(name: str) -> bool:
    """As in Triton, a number with a leading zero is none."""
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,17}", name))


class _Message(BaseModel):
    # What is not listed tunes Triton's own engines and scheduler. Duolane measures instead.
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True)


def _as_map(entries: Any) -> Any:
    """The text format gives a map as a list of entries, and JSON as an object."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return entries
    return {str(entry.get("key", "")): entry.get("value", {}) for entry in entries}


class _Reshape(_Message):
    shape: tuple[int, ...] = ()


class _Tensor(_Message):
    name: str = ""
    dims: tuple[int, ...] = ()
    label_filename: str = ""
    reshape: _Reshape | None = None
    allow_ragged_batch: bool = False


class _Parameter(_Message):
    string_value: str = ""


class _QueuePolicy(_Message):
    """`allow_timeout_override` is not read: a request's own `timeout` is always its deadline."""

    timeout_action: Literal["REJECT", "DELAY", "0", "1", 0, 1] = "REJECT"
    default_timeout_microseconds: Annotated[int, Field(ge=0)] = 0

    @property
    def timeout_ms(self) -> float:
        """0 for none. A request that is only delayed still runs."""
        rejects = self.timeout_action in ("REJECT", "0", 0)
        return min(self.default_timeout_microseconds, 10**12) / 1000 if rejects else 0


class _DynamicBatching(_Message):
    default_queue_policy: _QueuePolicy = _QueuePolicy()
    priority_queue_policy: Annotated[dict[int, _QueuePolicy], BeforeValidator(_as_map)] = {}
    default_priority_level: int = 0

    @property
    def timeouts_ms_by_priority(self) -> dict[str, float]:
        """Priority 0 is that of a request which states none."""
        policies = dict(self.priority_queue_policy)
        if unstated := policies.get(self.default_priority_level):
            policies[0] = unstated
        return {str(level): policy.timeout_ms for level, policy in policies.items()}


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
    parameters: Annotated[dict[str, _Parameter], BeforeValidator(_as_map)] = {}
    sequence_batching: dict[str, Any] | None = None
    ensemble_scheduling: dict[str, Any] | None = None
    batch_input: Any = None
    batch_output: Any = None
    model_repository_agents: Any = None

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
        is_reshaped = any(tensor.reshape for tensor in (*self.input, *self.output))
        if self.max_batch_size == 0 or (is_reshaped and self.max_batch_size is None):
            settings["batching"] = False
        elif self.max_batch_size:
            settings["max_batch"] = min(self.max_batch_size, LARGEST_BATCH)
        others = {
            "queue_timeout_ms": self.dynamic_batching.default_queue_policy.timeout_ms,
            "queue_timeout_ms_by_priority": self.dynamic_batching.timeouts_ms_by_priority,
            "labels_output": next((out.name for out in self.output if out.label_filename), None),
            "reshape": self._reshapes(),
            # Triton fills in the model's other outputs only if the config lists no inputs.
            "outputs": [out.name for out in self.output] if self.input else None,
            "parameters": {key: each.string_value for key, each in self.parameters.items()},
        }
        return settings | {key: value for key, value in others.items() if value}

    def other_labels(self, read: Callable[[str], bytes]) -> dict[str, Any]:
        """The key of Duolane's config for later outputs' labels. `read` gets a file's name."""
        later = [out for out in self.output if out.label_filename][1:]
        found = {out.name: list(parse_labels(read(out.label_filename))) for out in later}
        return {"other_labels": found} if found else {}

    def _reshapes(self) -> dict[str, dict[str, list[int]]]:
        batch, found = [VARIABLE] if self.max_batch_size else [], {}
        for tensor in (*self.input, *self.output):
            if tensor.reshape is not None:
                shape = [*batch, *tensor.reshape.shape]
                found[tensor.name] = {"dims": [*batch, *tensor.dims], "shape": shape}
            elif not batch and set(tensor.dims) == {1}:  # which is how Triton writes a scalar
                found[tensor.name] = {"dims": list(tensor.dims)}
        return found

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
    for key, why in _UNSUPPORTED.items():
        if getattr(config, key) not in (None, []):
            raise BadConfig(f"Triton's `{key}` is not supported: {why}.")
    if config.engine and not config.engine.startswith(engines):
        raise BadConfig(f"The model is for Triton's {config.engine!r:.80}. Export it to ONNX.")
    for tensor in config.input:
        if tensor.allow_ragged_batch:
            raise BadConfig(
                f"Triton's `allow_ragged_batch` of {tensor.name!r:.80} is not supported: requests "
                "are joined by rows."
            )
    parse_config(json.dumps(config.settings()).encode())  # orjson would not write all that is bad
    return config


def triton_settings(document: object) -> dict[str, Any]:
    """With a null for each setting that Triton's config leaves at its default."""
    config = read_triton_config(document)
    resets = (*_REPLACED, *(() if config.max_batch_size is None else ("batching", "max_batch")))
    return dict.fromkeys(resets) | config.settings()


def bundle_from_triton(document: object, files: Mapping[str, StagedFile]) -> Bundle:
    """`files` are by their paths in the model's folder, such as 1/model.onnx."""
    config = read_triton_config(document)
    files = by_normal_name(files)
    version = config.newest_version({name.partition("/")[0] for name in files if "/" in name})
    own = {name: file for name, file in files.items() if name.startswith(f"{version}/")}
    named = f"{version}/{config.default_model_filename or MODEL}"
    bundle = gather(own, named if named in own else None)

    def read_labels(name: str) -> bytes:
        if (labels := files.get(check_file_name(name))) is None:
            raise BadConfig(f"The labels file {name!r:.200} is not in the upload.")
        return read_text(labels, "labels file")

    if config.labels_file:
        bundle = replace(bundle, labels=parse_labels(read_labels(config.labels_file)))
    settings = config.settings() | config.other_labels(read_labels)
    return replace(bundle, config=parse_config(orjson.dumps(settings), bundle.config))
