"""The Open Inference Protocol's health and metadata, and Triton's model config."""

from importlib import metadata
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from duolane.models.config import ModelConfig
from duolane.models.errors import NotReady
from duolane.models.spec import VARIABLE, TensorSpec
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.protocols.dependencies import (
    TheIndex,
    TheReconciler,
    provided,
)
from duolane.server.protocols.oip.outputs import has_batch_axis
from duolane.server.protocols.permissions import needs
from duolane.server.telemetry.readiness import Readiness
from duolane.server.transport.status import HTTP_STATUS, OK

router = APIRouter()

VERSION = metadata.version("duolane")
TheReadiness = Annotated[Readiness, provided(Readiness)]
PLATFORM = "onnxruntime_onnx"  # Triton's name for any model in ONNX format
_NOT_READY = HTTP_STATUS[NotReady.code]


class TensorDescription(BaseModel):
    """An input or an output of a model."""

    name: str = Field(description="Its name in the graph.")
    datatype: str = Field(description="Such as `FP32`, `INT64`, `BOOL`, or `BYTES` for strings.")
    shape: list[int] = Field(description="The size of each axis. -1 is any size.")

    @classmethod
    def of(cls, tensor: TensorSpec) -> "TensorDescription":
        shape = [VARIABLE] if tensor.shape is None else list(tensor.shape)
        return cls(name=tensor.name, datatype=tensor.datatype, shape=shape)


class Health(BaseModel):
    """The state of this replica."""

    live: bool = Field(default=True, description="True whenever it answers.")
    ready: bool = Field(description="Whether it should be sent traffic.")


class ServerMetadata(BaseModel):
    """What the server is."""

    name: str = Field(default="duolane", description="The server's name.")
    version: str = Field(default=VERSION, description="Its release.")
    extensions: list[str] = Field(
        default=[
            "binary_tensor_data",
            "classification",
            "model_configuration",
            "model_repository",
            "parameters",
            "schedule_policy",
            "statistics",
        ],
        description="The extensions of Triton's that it has.",
    )


class ModelMetadata(BaseModel):
    """A model's tensors."""

    name: str = Field(description="The model.")
    versions: list[str] = Field(description="The numbers of its versions.")
    platform: str = Field(default=PLATFORM, description="Triton's name for ONNX.")
    inputs: list[TensorDescription] = Field(description="What a request must send.")
    outputs: list[TensorDescription] = Field(description="What it gives.")


class ModelReady(BaseModel):
    """Whether a model answers requests."""

    name: str = Field(description="The model.")
    ready: bool = Field(description="Whether it does.")


class ModelsShape(BaseModel):
    """A shape of the model's own, where callers see another."""

    shape: list[int] = Field(description="The size of each axis.")


class TensorConfig(BaseModel):
    """A tensor, in Triton's words."""

    name: str = Field(description="Its name in the graph.")
    data_type: str = Field(description="Such as `TYPE_FP32`.")
    dims: list[int] = Field(description="Its shape, without any batch axis. -1 is any size.")
    reshape: ModelsShape | None = Field(
        default=None, description="If the model's own shape differs."
    )


class InputConfig(TensorConfig):
    """An input, in Triton's words."""

    format: str = Field(
        description="`FORMAT_NCHW` or `FORMAT_NHWC` for pictures, or else `FORMAT_NONE`."
    )
    optional: bool | None = Field(None, description="It has a default value.")


class Parameter(BaseModel):
    """One of the config's `parameters`."""

    string_value: str = Field(description="Its value.")


class TritonConfig(BaseModel):
    """A model's config, in Triton's words."""

    name: str = Field(description="The model.")
    platform: str = Field(default=PLATFORM, description="Triton's name for ONNX.")
    max_batch_size: int = Field(
        description="The most rows in a shared batch, or 0 without a batch axis."
    )
    input: list[InputConfig] = Field(description="Its inputs.")
    output: list[TensorConfig] = Field(description="Its outputs.")
    parameters: dict[str, Parameter] | None = Field(
        default=None, description="The config's `parameters`."
    )
    dynamic_batching: dict[str, Any] | None = Field(None, description="The queue's timeouts.")


@router.get("/v2/health/live")
@needs("public")
async def live(readiness: TheReadiness) -> Health:
    """Answers as long as the server runs."""
    return Health(ready=readiness.is_ready)


@router.get(
    "/v2/health/ready",
    responses={_NOT_READY: {"model": Health, "description": "It is starting or stopping."}},
)
@needs("public")
async def ready(response: Response, readiness: TheReadiness) -> Health:
    """Ready once each version that takes traffic is warm or has failed, and until SIGTERM."""
    response.status_code = _status(readiness.is_ready)
    return Health(ready=readiness.is_ready)


@router.get("/v2")
@router.get("/v2/", include_in_schema=False)
async def server_metadata() -> ServerMetadata:
    """The server's release and extensions."""
    return ServerMetadata()


@router.get("/v2/models/{name}")
@router.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
async def model_metadata(
    name: str, index: TheIndex, reconciler: TheReconciler, version: str | None = None
) -> ModelMetadata:
    """The names, types and shapes of its tensors."""
    _, deployment = await reconciler.ready(name, version)
    return ModelMetadata(
        name=name,
        versions=[str(number) for number in index.models[name]],
        platform=platform_of(deployment),
        inputs=[TensorDescription.of(tensor) for tensor in deployment.spec.inputs],
        outputs=[TensorDescription.of(tensor) for tensor in deployment.spec.outputs],
    )


@router.get(
    "/v2/models/{name}/ready",
    responses={
        _NOT_READY: {"model": ModelReady, "description": "It is loading, unloaded or failed."}
    },
)
@router.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(
    name: str, response: Response, index: TheIndex, version: str | None = None
) -> ModelReady:
    """Whether a request would be answered."""
    is_ready = index.find(name, version).answers
    response.status_code = _status(is_ready)
    return ModelReady(name=name, ready=is_ready)


@router.get("/v2/models/{name}/config", response_model_exclude_none=True)
@router.get(
    "/v2/models/{name}/versions/{version}/config",
    include_in_schema=False,
    response_model_exclude_none=True,
)
async def model_config(
    name: str, reconciler: TheReconciler, version: str | None = None
) -> TritonConfig:
    """As Triton words it. `dims` leave the batch axis out when `max_batch_size` is over 0."""
    _, deployment = await reconciler.ready(name, version, is_timed=True)
    models = [deployment.own_model] if deployment.own_model else deployment.models
    max_rows = min(m.routes.batchers[0].batch_sizes(deployment.config.max_batch)[0] for m in models)
    spec, config = deployment.spec, deployment.config
    is_batched = has_batch_axis(deployment)
    layout = config.image.layout if config.image else "auto"

    def described(tensor: TensorSpec) -> TensorConfig:
        first = 1 if is_batched else 0
        own = config.reshape[tensor.name].shape if tensor.name in config.reshape else None
        return TensorConfig(
            name=tensor.name,
            data_type="TYPE_STRING" if tensor.datatype == "BYTES" else f"TYPE_{tensor.datatype}",
            dims=TensorDescription.of(tensor).shape[first:],
            reshape=None if own is None else ModelsShape(shape=list(own[first:])),
        )

    inputs = [InputConfig(**dict(described(t)), format=_format(t, layout)) for t in spec.inputs]
    for tensor in () if is_batched else spec.listed_optional_inputs:  # Triton's have no batch axis
        inputs.append(InputConfig(**dict(described(tensor)), format="FORMAT_NONE", optional=True))

    return TritonConfig(
        name=name,
        platform=platform_of(deployment),
        max_batch_size=(config.max_batch or max_rows) if is_batched else 0,
        input=inputs,
        output=[described(tensor) for tensor in spec.outputs],
        parameters={k: Parameter(string_value=v) for k, v in config.parameters.items()} or None,
        dynamic_batching=_queue_policies(config),
    )


def platform_of(deployment: Deployment) -> str:
    return PLATFORM if deployment.own_model else "ensemble"


def _queue_policies(config: ModelConfig) -> dict[str, Any] | None:
    """Queue timeouts in Triton's form, so that a config read here and reloaded keeps them."""

    def policy(timeout_ms: float) -> dict[str, int]:
        return {"default_timeout_microseconds": round(timeout_ms * 1000)}

    by_priority = config.queue_timeout_ms_by_priority
    if not (config.queue_timeout_ms or by_priority):
        return None
    return {
        "default_queue_policy": policy(config.queue_timeout_ms),
        "priority_queue_policy": {str(level): policy(ms) for level, ms in by_priority.items()},
    }


def _format(tensor: TensorSpec, layout: str) -> str:
    """The input's `format`, which Triton's image clients need even without an `image` config."""
    match layout, tensor.shape:
        case ("NCHW", _) | ("auto", (_, 1 | 3, _, _)):
            return "FORMAT_NCHW"
        case ("NHWC", _) | ("auto", (_, _, _, 1 | 3)):
            return "FORMAT_NHWC"
    return "FORMAT_NONE"


def _status(is_ready: bool) -> int:
    return OK if is_ready else _NOT_READY
