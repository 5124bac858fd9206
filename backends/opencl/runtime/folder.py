"""A built model on disk.

plan.json     the plan
program.bin   the kernels, as the driver compiled them
program.cl    their source, for people to read
weights.bin   the weights, exactly as the device holds them
seal.json     what the folder was built for, and a checksum of each file that is loaded
rest/         for a model in tiles, the same again for the nodes that run on the whole image
"""

import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from duolane.backends.opencl.plan import Plan
from duolane.backends.opencl.runtime.driver import Driver, explained
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.backends.opencl.runtime.tiles import TiledRunner
from duolane.models.errors import UnsupportedModel

REST = "rest"
_CHUNK_BYTES = 2 << 20  # a few milliseconds of reading


@dataclass(frozen=True, slots=True)
class _Seal:
    fingerprint: str
    checksums: dict[str, int]


def write_folder(
    folder: Path,
    fingerprint: str,
    plan: Plan,
    source: str,
    binary: bytes,
    weights: Iterable[memoryview],
) -> None:
    checksums = {
        "plan.json": _write(folder / "plan.json", [msgspec.json.encode(plan)]),
        "program.bin": _write(folder / "program.bin", [binary]),
        "weights.bin": _write(folder / "weights.bin", weights),
    }
    (folder / "program.cl").write_text(source)
    (folder / "seal.json").write_bytes(msgspec.json.encode(_Seal(fingerprint, checksums)))


def load_folder(
    folder: Path, driver: Driver, fingerprint: str
) -> Generator[None, None, PlanRunner | TiledRunner]:
    runner = yield from _load_plan(folder, driver, fingerprint)
    if not (tiling := runner.plan.tiling):
        return runner
    with ExitStack() as unfinished:
        unfinished.callback(runner.close)
        rest = (
            (yield from _load_plan(folder / REST, driver, fingerprint)) if tiling.has_rest else None
        )
        unfinished.pop_all()
    return TiledRunner(runner, rest)


def _load_plan(folder: Path, driver: Driver, fingerprint: str) -> Generator[None, None, PlanRunner]:
    with _reading("seal.json"):
        seal = msgspec.json.decode((folder / "seal.json").read_bytes(), type=_Seal)
    if seal.fingerprint != fingerprint:
        raise UnsupportedModel("The plan was built for another device, driver or compiler.")
    plan = msgspec.json.decode(b"".join(_read(folder, "plan.json", seal)), type=Plan)
    binary = b"".join(_read(folder, "program.bin", seal))
    yield
    with explained("load the model"), ExitStack() as unfinished:
        runner = PlanRunner(driver, plan)
        unfinished.callback(runner.close)
        yield from runner.prepare(binary, _read(folder, "weights.bin", seal))
        unfinished.pop_all()
    return runner


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> int:
    checksum = 0
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _read(folder: Path, name: str, seal: _Seal) -> Iterator[bytes]:
    checksum = 0
    with _reading(name), (folder / name).open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
            yield chunk
    if checksum != seal.checksums.get(name):
        raise UnsupportedModel(f"The built plan is damaged: {name} fails its checksum.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, msgspec.DecodeError) as error:
        raise UnsupportedModel(f"The built plan is damaged: {name} cannot be read.") from error
