"""The engine's OpenCL C: the files in kernels/, and a design's numbers."""

import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import HEADER_ROWS, Unit

MAGIC = int.from_bytes(b"DUOL")
_CHANNEL_DEPTH = 512  # what one block RAM holds, whatever is asked for
_KERNELS = Path(__file__).with_name("kernels")


def engine_source(design: Design) -> str:
    return _render(design, revision())


def _render(design: Design, stamp: int) -> str:
    numbers = {
        "MAGIC": MAGIC,
        "REVISION": stamp,
        "MAIN_ROWS": design.rows,
        "MAIN_COLUMNS": design.columns,
        "STEM_ROWS": design.stem.rows,
        "STEM_COLUMNS": design.stem.columns,
        "MEMORY_KIB": design.memory_kib,
        "LANES": design.lanes,
        "HEADER_ROWS": HEADER_ROWS,
        "CHANNEL_DEPTH": _CHANNEL_DEPTH,
    }
    texts = [f"// Duolane's overlay, with {design}.\n", _defined(numbers)]
    texts += [_read(name) for name in ("isa", "walks", "fabric", "units")]
    for unit, array in ((Unit.CONVOLVE, design.main), (Unit.STEM, design.stem)):
        own = {"NAME": kernel_name(unit), "ARRAY": unit.name}
        size = {"ROWS": array.rows, "COLUMNS": array.columns, "DEPTH": array.depth}
        undefined = "".join(f"#undef {name}\n" for name in (*own, *size))
        texts += [_defined(own) + _defined(size), _read("array"), undefined]
    return "\n".join(texts)


def kernel_name(unit: Unit) -> str:
    return unit.name.lower()


@cache
def revision() -> int:
    """A checksum of the engine's code. Comments are left out, since a rebuild takes hours."""
    text = _render(Design(), stamp=0)
    code = " ".join(line.partition("//")[0] for line in text.splitlines())
    return zlib.crc32(" ".join(code.split()).encode()) >> 1


def _defined(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def _read(name: str) -> str:
    return (_KERNELS / f"{name}.cl").read_text()
