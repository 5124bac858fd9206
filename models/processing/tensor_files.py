"""Named tensors in a file, without pickle and whatever characters their names hold."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from duolane.models.errors import DuolaneError
from duolane.models.spec import Tensors


class DamagedFile(DuolaneError):
    pass


def save_tensors(path: Path, tensors: Tensors) -> None:
    arrays = [x.astype(str) if x.dtype.kind == "O" else x for x in tensors.values()]
    with path.open("wb") as file:
        np.savez(file, *arrays, names=np.array(list(tensors), dtype=str))


def load_tensors(path: Path) -> Tensors:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: file[f"arr_{i}"] for i, name in enumerate(file["names"].tolist())}
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise DamagedFile(f"The cached file {path.name} is missing or damaged.") from error
    return {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in arrays.items()}
