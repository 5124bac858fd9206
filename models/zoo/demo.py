"""The models behind `duolane serve --demo`."""

import json
import os
from pathlib import Path

import onnx

from duolane.models.errors import NotFound
from duolane.models.zoo.resnet import resnet, untrained_weights

WEIGHTS = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # ImageNet's class names; the repository of the weights has none


def trained_resnet18() -> tuple[onnx.ModelProto, list[str]]:
    """ResNet-18 from huggingface.co or its local cache. Raises NotFound with the reason."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read at import
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError as error:
        raise NotFound(
            f"{WEIGHTS} cannot be downloaded without the {error.name} package."
        ) from error
    try:
        weights = load_file(hf_hub_download(WEIGHTS, "model.safetensors"))
        names = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_bytes())["id2label"]
    except Exception as error:  # the hub, the network and the disk each have their own
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise NotFound(f"{WEIGHTS} could not be downloaded: {cause}") from error
    return resnet(weights), [names[str(index)] for index in range(len(names))]


def untrained_resnet10() -> tuple[onnx.ModelProto, list[str]]:
    """A ResNet with random weights, which needs no download and runs as long as a real one."""
    labels = [f"untrained class {index}" for index in range(10)]
    return resnet(untrained_weights((64, 128, 128, 256), len(labels))), labels
