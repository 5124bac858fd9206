"""A model's graph as it runs, as `outline` reports it."""

from typing import Literal

from msgspec import Struct

from duolane.models.spec import Shape


class Layer(Struct, omit_defaults=True):
    """Nodes of the model that run as one, or one of its inputs or outputs."""

    place: Literal["input", "output", "device", "host"]
    nodes: list[tuple[str, str]]  # each one's operator and name
    sources: list[int] = []  # the earlier layers that it reads
    shape: Shape | None = None
    ms: float | None = None
    flops: int = 0
    kernels: list[str] = []
    reason: str | None = None  # why it is on the host
    shares_ms_with: int = 0  # the other layers on the host that `ms` covers too


class Outlined(Struct, frozen=True):
    backend: str  # that of the layers on the device
    layers: list[Layer]
    folded_nodes: int  # those that depend on no input, or lead to no output
