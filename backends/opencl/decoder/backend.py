"""The OpenCL engine's generators."""

from pathlib import Path

from duolane.backends.base import Device, Loading
from duolane.backends.steps import GeneratorReport, GeneratorRequest
from duolane.models.errors import UnsupportedModel

_REFUSAL = "The OpenCL engine has no kernels for a decoder."


class DecoderBackend:
    def __init__(self, device: Device, *, threads: int, cache_dir: Path) -> None:
        self._device = device

    def build(self, request: GeneratorRequest, folder: Path) -> GeneratorReport:
        raise UnsupportedModel(_REFUSAL)

    def load(self, source: Path) -> Loading:
        raise UnsupportedModel(_REFUSAL)
