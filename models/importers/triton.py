"""Triton's model config, translated to Duolane's, and Triton's folder for each version.

A load call sends the config as JSON, and pbtxt.py gives a config.pbtxt the same form. A field that
is added here must be added to triton_config.proto too.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from duolane.models.bundle import MODEL, Bundle, by_normal_name, check_file_name, gather, read_text
from duolane.models.config import parse_config
from duolane.models.config.pipeline import REQUEST
from duolane.models.errors import BadConfig, BadModel
from duolane.models.importers.pbtxt import parse_pbtxt
from duolane.models.processing.labels import parse_labels
from duolane.models.registry.store.staging import StagedFile
from duolane.models.spec import VARIABLE

LARGEST_BATCH = 4096
TRITON_CONFIG = "config.pbtxt"


# Triton's settings that change results and that Duolane cannot follow, each with the reason.
_UNSUPPORTED = {
    "sequence_batching": "each request runs one model once",
    "batch_input": "a model gets only what its requests send",
    "batch_output": "outputs are split by their first axis",
    "model_repository_agents": "a model's files are served as they are",
}

# The keys of Duolane's config that a Triton config replaces. Those that it leaves out are reset.
_REPLACED = (
    "deadline_ms",
    "queue_timeout_ms",
    "queue_timeout_ms_by_priority",
    "reshape",
    "outputs",
    "parameters",
)


def is_version_name(name: str) -> bool:
    """Whether a folder's name is a version number. As in Triton, a leading zero rules it out."""
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,17}", name))


class _TritonMessage(BaseModel):
    # What is not listed tunes Triton's own engines and scheduler. Duolane measures instead.
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True)


class _Reshape(_TritonMessage):
    shape: tuple[int, ...] = ()


class _Tensor(_TritonMessage):
    name: str = ""
    dims: tuple[int, ...] = ()
    label_filename: str = ""
    reshape: _Reshape | None = None
    allow_ragged_batch: bool = False


class _Parameter(_TritonMessage):
    string_value: str = ""


class _QueuePolicy(_TritonMessage):
    """`allow_timeout_override` is not read: a request's own `timeout` is always its deadline."""

    timeout_action: Literal["REJECT", "DELAY", "0", "1", 0, 1] = "REJECT"
    default_timeout_microseconds: Annotated[int, Field(ge=0)] = 0

    @property
    def timeout_ms(self) -> float:
        """The queue timeout, or 0 for none. DELAY gives 0, since a delayed request still runs."""
        rejects = self.timeout_action in ("REJECT", "0", 0)
        return min(self.default_timeout_microseconds, 10**12) / 1000 if rejects else 0


class _DynamicBatching(_TritonMessage):
    default_queue_policy: _QueuePolicy = _QueuePolicy()
    priority_queue_policy: dict[int, _QueuePolicy] = {}
    default_priority_level: int = 0

    @property
    def timeouts_ms_by_priority(self) -> dict[str, float]:
        """The queue timeout of each priority. A request that states none has priority 0."""
        policies = dict(self.priority_queue_policy)
        if unstated := policies.get(self.default_priority_level):
            policies[0] = unstated
        return {str(level): policy.timeout_ms for level, policy in policies.items()}


class _Specific(_TritonMessage):
    versions: tuple[int, ...] = ()


class _Latest(_TritonMessage):
    num_versions: Annotated[int, Field(ge=0)] = 0


class _VersionPolicy(_TritonMessage):
    latest: _Latest = _Latest()
    specific: _Specific = _Specific()


class _Step(_TritonMessage):
    model_name: str = ""
    model_version: int = -1  # the latest
    # From the names of the model's tensors to the ensemble's, which all steps share.
    input_map: dict[str, str] = {}
    output_map: dict[str, str] = {}


class _Ensemble(_TritonMessage):
    step: tuple[_Step, ...] = ()

    def as_pipeline(self, inputs: Sequence[_Tensor], outputs: Sequence[_Tensor]) -> dict[str, Any]:
        """Steps are named after their models, and numbered where those repeat."""
        names = [re.sub(r"[^\w-]", "_", step.model_name)[:56] for step in self.step]
        names = [
            f"{name}-{number}" if [*names, REQUEST].count(name) > 1 else name
            for number, name in enumerate(names, 1)
        ]
        sources = {tensor.name: f"{REQUEST}.{tensor.name}" for tensor in inputs}
        for name, step in zip(names, self.step, strict=True):
            for own, shared in step.output_map.items():
                if sources.setdefault(shared, f"{name}.{own}") != f"{name}.{own}":
                    raise BadConfig(f"Step {name!r} gives {shared!r:.150}, which exists already.")

        def source(reader: str, shared: str) -> str:
            if shared not in sources:
                raise BadConfig(f"{reader} needs {shared!r:.150}, which no input or step gives.")
            return sources[shared]

        steps = [
            {
                "name": name,
                "model": step.model_name,
                "version": None if step.model_version < 0 else str(step.model_version),
                "inputs": {k: source(f"Step {name!r}", v) for k, v in step.input_map.items()},
            }
            for name, step in zip(names, self.step, strict=True)
        ]
        return {
            "steps": steps,
            "outputs": {o.name: source("The ensemble", o.name) for o in outputs},
        }


class TritonModelConfig(_TritonMessage):
    platform: str = ""
    backend: str = ""
    default_model_filename: str = ""
    max_batch_size: Annotated[int, Field(ge=0)] | None = None
    input: tuple[_Tensor, ...] = ()
    output: tuple[_Tensor, ...] = ()
    dynamic_batching: _DynamicBatching = _DynamicBatching()
    version_policy: _VersionPolicy = _VersionPolicy()
    parameters: dict[str, _Parameter] = {}
    sequence_batching: dict[str, Any] | None = None
    ensemble_scheduling: _Ensemble | None = None
    batch_input: Any = None
    batch_output: Any = None
    model_repository_agents: Any = None

    @property
    def engine(self) -> str:
        return self.platform or self.backend

    @property
    def labels_file(self) -> str | None:
        """The labels file of the first output that has one."""
        return next((out.label_filename for out in self.output if out.label_filename), None)

    def settings(self) -> dict[str, Any]:
        """The equivalent keys of Duolane's config."""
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
        if ensemble := self.ensemble_scheduling:
            pipeline = ensemble.as_pipeline(self.input, self.output)
            others |= {"pipeline": pipeline, "reshape": None, "outputs": None}
        return settings | {key: value for key, value in others.items() if value}

    def other_labels(self, read: Callable[[str], bytes]) -> dict[str, Any]:
        """The `other_labels` key of Duolane's config. `read` gives a labels file by its name."""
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
        """Those of `numbers` that the version policy allows, ascending. By default, all."""
        allowed = self.version_policy.specific.versions
        served = sorted(number for number in numbers if not allowed or number in allowed)
        if not served:
            raise BadModel(f"There is no version to serve, as in 1/{MODEL}.")
        return served[-self.version_policy.latest.num_versions :]

    def newest_version(self, folders: Collection[str]) -> str:
        """The folder of the highest version that the version policy allows."""
        numbered = {int(name): name for name in folders if is_version_name(name)}
        return numbered[self.served_versions(numbered)[-1]]


def read_triton_config(document: object, engines: tuple[str, ...] = ("onnx",)) -> TritonModelConfig:
    """Validate a config in its JSON form, and refuse what would change results if ignored."""
    try:
        config = TritonModelConfig.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise BadConfig(f"Triton's config, at {place!r:.80}: {problem['msg']}.") from error
    for key, why in _UNSUPPORTED.items():
        if getattr(config, key) not in (None, []):
            raise BadConfig(f"Triton's `{key}` is not supported: {why}.")
    if config.ensemble_scheduling:
        if any(tensor.reshape for tensor in (*config.input, *config.output)):
            raise BadConfig("An ensemble's own tensors have no `reshape`. Set it on its models.")
    elif config.engine == "ensemble":
        raise BadConfig("The ensemble has no `ensemble_scheduling`, which lists its steps.")
    elif config.engine and not config.engine.startswith(engines):
        raise BadConfig(f"The model is for Triton's {config.engine!r:.80}. Export it to ONNX.")
    for tensor in config.input:
        if tensor.allow_ragged_batch:
            raise BadConfig(
                f"Triton's `allow_ragged_batch` of {tensor.name!r:.80} is not supported: requests "
                "are joined by rows."
            )
    parse_config(json.dumps(config.settings()).encode())  # orjson would not write all that is bad
    return config


def read_config_file(folder: Path, engines: tuple[str, ...] = ("onnx",)) -> TritonModelConfig:
    """The config.pbtxt in a model's folder, or the defaults if there is none."""
    file = folder / TRITON_CONFIG
    return read_triton_config(parse_pbtxt(file.read_bytes()) if file.is_file() else {}, engines)


def triton_settings(document: object) -> dict[str, Any]:
    """The equivalent keys of Duolane's config, with a null for each one that is to be reset."""
    config = read_triton_config(document)
    resets = (*_REPLACED, *(() if config.max_batch_size is None else ("batching", "max_batch")))
    return dict.fromkeys(resets) | config.settings()


def bundle_from_triton(document: object, files: Mapping[str, StagedFile]) -> Bundle:
    """The newest version in a load call. `files` are keyed by paths such as 1/model.onnx."""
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
