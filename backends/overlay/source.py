"""The OpenCL C of one engine or a ring: the files in kernels/, and a design's numbers."""

import textwrap
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from duolane.backends.overlay.design import RING_WORDS, Design
from duolane.backends.overlay.isa import HEADER_ROWS, Unit

MAGIC = int.from_bytes(b"DUOL")
_CHANNEL_DEPTH = 512  # what one block RAM holds, whatever is asked for
_KERNELS = Path(__file__).with_name("kernels")
_INDENT = " " * 20
_GIVE_RESULTS = f"{_INDENT}// Here source.py puts give_bytes.cl, or in a ring give_sums.cl.\n"


def engine_source(design: Design, engines: int = 1, channel_depth: int = _CHANNEL_DEPTH) -> str:
    return _render(design, engines, channel_depth, revision(engines))


def kernel_name(unit: Unit) -> str:
    return unit.name.lower()


def name_in_ring(name: str, engine: int) -> str:
    return f"{name}_{engine}"


@cache
def revision(engines: int = 1) -> int:
    """A checksum of the engine's code. Comments are left out, since a rebuild takes hours."""
    text = _render(Design(), engines, _CHANNEL_DEPTH, stamp=0)
    code = " ".join(line.partition("//")[0] for line in text.splitlines())
    return zlib.crc32(" ".join(code.split()).encode()) >> 1


def _render(design: Design, engines: int, channel_depth: int, stamp: int) -> str:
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
        "CHANNEL_DEPTH": channel_depth,
    }
    texts = [f"// Duolane's overlay, with {design}.\n", _defined(numbers)]
    texts += [_read("isa"), _read("walks")]
    texts += _engine(design, "give_bytes") if engines == 1 else _ring(design, engines)
    return "\n".join(texts)


def _engine(design: Design, main_results: str) -> list[str]:
    texts = [_read("fabric"), _read("units")]
    for unit, array, results in (
        (Unit.CONVOLVE, design.main, main_results),
        (Unit.STEM, design.stem, "give_bytes"),
    ):
        own = {"NAME": kernel_name(unit), "ARRAY": unit.name}
        size = {"ROWS": array.rows, "COLUMNS": array.columns, "DEPTH": array.depth}
        kernel = _read("array").replace(_GIVE_RESULTS, textwrap.indent(_read(results), _INDENT))
        texts += _with_macros(own | size, [kernel])
    return texts


def _ring(design: Design, engines: int) -> list[str]:
    """A copy of the engine for each place in the ring, with its kernels and channels renamed."""
    texts = [_defined({"ENGINES": engines, "RING_WORDS": RING_WORDS}), _read("ring")]
    names = (*map(kernel_name, Unit), "core", "all_reduce", "orders", "operands", "results")
    for engine in range(engines):
        place = {"ENGINE": engine, "PREVIOUS": (engine - 1) % engines}
        renamed = {name: name_in_ring(name, engine) for name in names}
        texts += _with_macros(place | renamed, [*_engine(design, "give_sums"), _read("all_reduce")])
    return texts


def _with_macros(macros: Mapping[str, object], texts: list[str]) -> list[str]:
    return [_defined(macros), *texts, "".join(f"#undef {name}\n" for name in macros)]


def _defined(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def _read(name: str) -> str:
    return (_KERNELS / f"{name}.cl").read_text()
