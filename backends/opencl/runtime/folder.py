"""A built model on disk.

plan.json     the plan
program.bin   the kernels, as the driver compiled them
program.cl    their source, for people to read
weights.bin   the weights, and perhaps shared.bin: see weights.py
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
from duolane.backends.opencl.runtime.packed import PackedRunner
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.backends.opencl.runtime.tiles import TiledRunner
from duolane.backends.opencl.runtime.weights import OWN, SHARED, in_huge_pages, map_files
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
        OWN: _write(folder / OWN, in_huge_pages(weights)),
    }
    if plan.shared_bytes:
        checksums[SHARED] = zlib.crc32(_map(folder / SHARED))
    else:
        (folder / SHARED).unlink(missing_ok=True)
    (folder / "program.cl").write_text(source)
    (folder / "seal.json").write_bytes(msgspec.json.encode(_Seal(fingerprint, checksums)))


def share_weights(earlier: Path, folder: Path) -> tuple[Plan, memoryview] | None:
    """Link the first weights file of the plan in `earlier` into `folder`, if it can be shared."""
    try:
        plan = msgspec.json.decode((earlier / "plan.json").read_bytes(), type=Plan)
        (folder / SHARED).hardlink_to(earlier / (SHARED if plan.shared_bytes else OWN))
        return plan, _map(folder / SHARED)
    except (OSError, msgspec.DecodeError):  # it has been removed, or it is divided otherwise
        return None


def load_folder(
    folder: Path, driver: Driver, fingerprint: str
) -> Generator[None, None, PlanRunner | TiledRunner | PackedRunner]:
    runner = yield from _load_plan(folder, driver, fingerprint)
    if runner.plan.packed:
        return PackedRunner(runner)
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
    plan = msgspec.json.decode(_read(folder, "plan.json", seal), type=Plan)
    binary = _read(folder, "program.bin", seal)
    weights = yield from _map_weights(folder, plan, seal)
    with explained("load the model"), driver.watched(), ExitStack() as unfinished:
        runner = PlanRunner(driver, plan, weights if driver.is_host else None)
        unfinished.callback(runner.close)
        yield from runner.prepare(binary, () if driver.is_host else _chunks(weights))
        unfinished.pop_all()
    return runner


def _map_weights(folder: Path, plan: Plan, seal: _Seal) -> Generator[None, None, memoryview]:
    """Checking them also brings them into memory, so that the first run is as fast as any."""
    offsets = {SHARED: 0, OWN: plan.shared_bytes} if plan.shared_bytes else {OWN: 0}
    with _reading(OWN):
        sizes = {name: (folder / name).stat().st_size for name in offsets}
        weights = map_files([(folder / n, at) for n, at in offsets.items()], plan.weight_bytes)
    for name, offset in offsets.items():
        checksum = 0
        for chunk in _chunks(weights[offset : offset + sizes[name]]):
            checksum = zlib.crc32(chunk, checksum)
            yield
        _check(name, checksum, seal)
    return weights


def _map(path: Path) -> memoryview:
    return map_files([(path, 0)], path.stat().st_size)


def _chunks(memory: memoryview) -> Iterator[memoryview]:
    return (memory[start : start + _CHUNK_BYTES] for start in range(0, len(memory), _CHUNK_BYTES))


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> int:
    checksum = 0
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _read(folder: Path, name: str, seal: _Seal) -> bytes:
    with _reading(name):
        content = (folder / name).read_bytes()
    _check(name, zlib.crc32(content), seal)
    return content


def _check(name: str, checksum: int, seal: _Seal) -> None:
    if checksum != seal.checksums.get(name):
        raise UnsupportedModel(f"The built plan is damaged: {name} fails its checksum.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, msgspec.DecodeError) as error:
        raise UnsupportedModel(f"The built plan is damaged: {name} cannot be read.") from error
