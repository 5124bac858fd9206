"""TensorFlow Serving's model status and metadata. KServe's v1 protocol shares the routes."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter

from duolane.models.spec import TensorSpec
from duolane.server.deployments.versions.states import VersionEntry
from duolane.server.protocols.dependencies import (
    TheIndex,
    TheReconciler,
)
from duolane.server.protocols.openai.models import ModelCard
from duolane.server.protocols.tf.body import SIGNATURE

router = APIRouter(prefix="/v1/models/{name}", tags=["TensorFlow Serving"])

_STATES = {"ready": "AVAILABLE", "loading": "LOADING"}
_TYPES = {"FP16": "HALF", "FP32": "FLOAT", "FP64": "DOUBLE", "BYTES": "STRING"}


@router.get("")
@router.get("/versions/{version}", include_in_schema=False)
@router.get("/labels/{version}", include_in_schema=False)
async def model_status(name: str, index: TheIndex, version: str | None = None) -> dict[str, Any]:
    """Every version, newest first. Add /versions/{version} or /labels/{alias} for one.

    OpenAI's clients ask here too, so the answer also has their keys.
    """
    found = index.find(name, version)
    listed = [found] if version else reversed(index.models[name].values())
    return {
        **ModelCard.of(name, found).model_dump(),
        "name": name,
        "ready": found.status == "ready",
        "model_version_status": [_status(entry) for entry in listed],
    }


@router.get("/metadata")
@router.get("/versions/{version}/metadata", include_in_schema=False)
@router.get("/labels/{version}/metadata", include_in_schema=False)
async def model_signature(
    name: str, reconciler: TheReconciler, version: str | None = None
) -> dict[str, Any]:
    found, deployment = await reconciler.ready(name, version)
    signature = {
        "inputs": _tensors(deployment.spec.inputs),
        "outputs": _tensors(deployment.spec.outputs),
        "method_name": "tensorflow/serving/predict",
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(found.number)},
        "metadata": {"signature_def": {"signature_def": {SIGNATURE: signature}}},
    }


def _status(entry: VersionEntry) -> dict[str, Any]:
    return {
        "version": str(entry.version.number),
        "state": _STATES.get(entry.status, "END"),
        "status": {
            "error_code": "UNKNOWN" if entry.failure else "OK",
            "error_message": entry.failure or "",
        },
    }


def _tensors(tensors: Sequence[TensorSpec]) -> dict[str, Any]:
    return {
        tensor.name: {
            "name": tensor.name,
            "dtype": f"DT_{_TYPES.get(tensor.datatype, tensor.datatype)}",
            "tensor_shape": {
                "dim": [{"size": str(size), "name": ""} for size in tensor.shape or ()],
                "unknown_rank": tensor.shape is None,
            },
        }
        for tensor in tensors
    }
