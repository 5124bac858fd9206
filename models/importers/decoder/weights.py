"""The tensors of a checkpoint's safetensors files, read one at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from duolane.models.errors import BadModel
from duolane.models.spec import Tensor

_FLOATS = ("F32", "F16", "BF16")


class Weights:
    def __init__(self, files: Mapping[str, Path]) -> None:
        self._shards: dict[str, tuple[str, Path]] = {}
        self.bytes = sum(path.stat().st_size for path in files.values())
        for file, path in files.items():
            with _opened(file, path) as shard:
                self._shards |= dict.fromkeys(shard.keys(), (file, path))

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def read(self, name: str, *shape: int) -> Tensor:
        """In its stored type. `shape` is what config.json implies."""
        if name not in self._shards:
            raise BadModel(f"The weights lack {name}. Check that config.json is theirs.")
        with _opened(*self._shards[name]) as shard:
            stored = shard.get_slice(name)
            if stored.get_dtype() not in _FLOATS:
                raise BadModel(f"{name} is {stored.get_dtype()}, not F32, F16 or BF16.")
            if stored.get_shape() != list(shape):
                raise BadModel(
                    f"{name} is {stored.get_shape()}, but config.json implies {list(shape)}."
                )
            tensor: Tensor = shard.get_tensor(name)
        return tensor


@contextmanager
def _opened(file: str, path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as shard:
            yield shard
    except SafetensorError as error:
        raise BadModel(f"{file} is cut short or damaged: {error}.") from error
