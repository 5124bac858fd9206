"""TensorFlow Serving's model status and metadata. KServe's v1 protocol shares the routes."""

from collections.abc import Sequence

from fastapi import APIRouter
from pydantic import BaseModel, Field

from duolane.models.spec import TensorSpec
from duolane.server.deployments.versions.states import VersionEntry
from duolane.server.protocols.dependencies import (
    TheIndex,
    TheReconciler,
)
from duolane.server.protocols.openai.models import ModelCard
from duolane.server.protocols.permissions import Caller
from duolane.server.protocols.tf.body import SIGNATURE

router = APIRouter(prefix="/v1/models/{name}")

_STATES = {"ready": "AVAILABLE", "loading": "LOADING"}
_TYPES = {"FP16": "HALF", "FP32": "FLOAT", "FP64": "DOUBLE", "BYTES": "STRING"}


class TfFailure(BaseModel):
    """Whether a version has failed."""

    error_code: str = Field(description="`OK`, or `UNKNOWN` if it has failed.")
    error_message: str = Field(description="Why it has failed, or else empty.")


class TfVersionStatus(BaseModel):
    """A version's state, in TensorFlow Serving's words."""

    version: str = Field(description="Its number.")
    state: str = Field(description="`AVAILABLE`, `LOADING`, or `END` if it is unloaded or failed.")
    status: TfFailure = Field(description="Whether it has failed.")


class TfModelStatus(ModelCard):
    """A model's state, for the clients of TensorFlow Serving, KServe and OpenAI."""

    name: str = Field(description="The model.")
    ready: bool = Field(description="Whether a request would be answered.")
    model_version_status: list[TfVersionStatus] = Field(description="The newest first.")


class TfAxis(BaseModel):
    """One axis of a tensor."""

    size: str = Field(description="A number. -1 is any size.")
    name: str = Field(default="", description="Always empty.")


class TfShape(BaseModel):
    """A tensor's shape."""

    dim: list[TfAxis] = Field(description="Its axes.")
    unknown_rank: bool = Field(description="Whether the model leaves their number open.")


class TfTensor(BaseModel):
    """An input or an output."""

    name: str = Field(description="Its name in the graph.")
    dtype: str = Field(description="Such as `DT_FLOAT`.")
    tensor_shape: TfShape = Field(description="Its shape.")


class TfSignature(BaseModel):
    """What a model takes and gives."""

    inputs: dict[str, TfTensor] = Field(description="By name.")
    outputs: dict[str, TfTensor] = Field(description="By name.")
    method_name: str = Field(default="tensorflow/serving/predict", description="Always the same.")


class TfModelSpec(BaseModel):
    """The version that is described."""

    name: str = Field(description="The model.")
    signature_name: str = Field(default="", description="Always empty.")
    version: str = Field(description="The version's number.")


class TfMetadata(BaseModel):
    """A model's tensors, in TensorFlow Serving's words."""

    model_spec: TfModelSpec = Field(description="The model and its version.")
    metadata: dict[str, dict[str, dict[str, TfSignature]]] = Field(
        description="The signature is at `signature_def.signature_def.serving_default`."
    )


@router.get("")
@router.get("/versions/{version}", include_in_schema=False)
@router.get("/labels/{version}", include_in_schema=False)
async def model_status(
    name: str, index: TheIndex, caller: Caller, version: str | None = None
) -> TfModelStatus:
    """Every version, newest first. Add /versions/{version} or /labels/{alias} for one.

    OpenAI's clients ask here too, so the answer also has their keys, and the name may be
    `name:version`.
    """
    id = name
    if version is None and ":" in id:
        name, _, version = id.partition(":")
        caller.require("infer", name)
    found = index.find(name, version)
    listed = [found] if version else reversed(index.models[name].values())
    return TfModelStatus(
        **dict(ModelCard.of(id, found)),
        name=name,
        ready=found.answers,
        model_version_status=[_status(entry) for entry in listed],
    )


@router.get("/metadata")
@router.get("/versions/{version}/metadata", include_in_schema=False)
@router.get("/labels/{version}/metadata", include_in_schema=False)
async def model_signature(
    name: str, reconciler: TheReconciler, version: str | None = None
) -> TfMetadata:
    """The names, types and shapes of its tensors."""
    found, deployment = await reconciler.ready(name, version)
    spec = deployment.spec
    signature = TfSignature(inputs=_tensors(spec.inputs), outputs=_tensors(spec.outputs))
    return TfMetadata(
        model_spec=TfModelSpec(name=name, version=str(found.number)),
        metadata={"signature_def": {"signature_def": {SIGNATURE: signature}}},
    )


def _status(entry: VersionEntry) -> TfVersionStatus:
    code = "UNKNOWN" if entry.failure else "OK"
    return TfVersionStatus(
        version=str(entry.version.number),
        state=_STATES.get(entry.status, "END"),
        status=TfFailure(error_code=code, error_message=entry.failure or ""),
    )


def _tensors(tensors: Sequence[TensorSpec]) -> dict[str, TfTensor]:
    return {
        tensor.name: TfTensor(
            name=tensor.name,
            dtype=f"DT_{_TYPES.get(tensor.datatype, tensor.datatype)}",
            tensor_shape=TfShape(
                dim=[TfAxis(size=str(size)) for size in tensor.shape or ()],
                unknown_rank=tensor.shape is None,
            ),
        )
        for tensor in tensors
    }
