"""What the ranks of a group say to each other, and do. Rank 0 leads, and the others follow.

Orders are MessagePack, which MPI carries. All ranks get them in the same order, and so meet in the
same all-reduces.
"""

import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import NoReturn, TypeAlias

import msgspec
import numpy as np
from msgspec import Struct

from duolane.backends.base import Loading
from duolane.backends.catalog import KERNELS, Catalog
from duolane.backends.shards.parts import Manifest, Part, PartLoader, Ranks, part_folder
from duolane.backends.shards.world import LEADER, World
from duolane.models.errors import BadInput, UnsupportedModel
from duolane.models.spec import Shape, Tensors
from duolane.server.execution.workers.child import Failure
from duolane.server.execution.workers.messages import GroupSetup
from duolane.server.execution.workers.worker_main import return_freed_memory

PIECE_BYTES = 2 << 20  # of a file on its way to another host

# A follower sleeps between looks for an order: for this part of the time since the last one.
NAP_SHARE = 0.02
LONGEST_NAP_S = 0.002


class _Message(Struct, tag=True, array_like=True, frozen=True):
    part: int


class Piece(_Message, frozen=True):
    file: str
    data: bytes


class LoadPart(_Message, frozen=True):
    folder: str | None  # None if it came in pieces
    manifest: Manifest


class DropPart(_Message, frozen=True):
    pass


class RunPart(_Message, frozen=True):
    inputs: list[tuple[str, str, Shape, memoryview]]


class PartLoaded(_Message, frozen=True):
    failure: Failure | None = None


_Order: TypeAlias = Piece | LoadPart | DropPart | RunPart
_encode = msgspec.msgpack.Encoder().encode


class Leader:
    """A backend that loads a sharded model's folder in all ranks."""

    def __init__(self, world: World, setup: GroupSetup, give_up: Callable[[], NoReturn]) -> None:
        self.world, self.give_up = world, give_up
        self._setup = setup
        self._numbers = itertools.count()
        self._answers: dict[int, list[PartLoaded]] = {}  # of the loads under way
        self._loader = setup.catalog.part_loader(setup.ranks[LEADER].device)

    def load(self, source: Path) -> Loading:
        number, manifest = next(self._numbers), Manifest.read(source)
        answers = self._answers[number] = []
        with ExitStack() as unfinished, ExitStack() as waiting:
            waiting.callback(self._answers.pop, number)
            unfinished.callback(self.tell_all, DropPart(number))
            for rank in range(1, self.world.size):
                folder, is_local = part_folder(source, rank), not self._setup.ranks[rank].host
                for piece in () if is_local else _pieces(number, folder):
                    self.world.send(_encode(piece), rank)
                    yield
                order = LoadPart(number, str(folder) if is_local else None, manifest)
                self.world.send(_encode(order), rank)
            own = yield from self._loader.load(part_folder(source, LEADER))
            unfinished.callback(own.close)
            while len(answers) < self.world.size - 1:
                self._listen()
                yield
            for failure in filter(None, (answer.failure for answer in answers)):
                raise failure.as_error()
            unfinished.pop_all()
        return _Led(self, number, own, manifest).as_model()

    def tell_all(self, order: _Order) -> None:
        message = _encode(order)
        for rank in range(1, self.world.size):
            self.world.send(message, rank)

    def _listen(self) -> None:
        if (message := self.world.receive()) is None:
            time.sleep(LONGEST_NAP_S)
        else:
            answer = msgspec.msgpack.decode(message, type=PartLoaded)
            self._answers.get(answer.part, []).append(answer)


def _pieces(part: int, folder: Path) -> Iterator[Piece]:
    for path in folder.iterdir():
        with path.open("rb") as file:
            while data := file.read(PIECE_BYTES):
                yield Piece(part, path.name, data)


class _Led(Ranks):
    def __init__(self, leader: Leader, number: int, own: Part, manifest: Manifest) -> None:
        super().__init__(own.plan, manifest)
        self._leader, self._number, self._own = leader, number, own

    def run(self, inputs: Tensors) -> Tensors:
        arrays = {name: np.asarray(tensor, order="C") for name, tensor in inputs.items()}
        listed = [(name, x.dtype.str, x.shape, x.reshape(-1).data) for name, x in arrays.items()]
        try:
            self._leader.tell_all(RunPart(self._number, listed))
            return self._leader.world.run(self._own, self.manifest, arrays)
        except BadInput:
            raise  # every rank finds the same, at the same point
        except Exception:
            self._leader.give_up()  # the others are waiting in an all-reduce

    def close(self) -> None:
        self._leader.tell_all(DropPart(self._number))
        self._own.close()


class Follower:
    def __init__(self, world: World, catalog: Catalog, setup: GroupSetup) -> None:
        self._world, self._catalog = world, catalog
        self._rank = setup.ranks[world.rank]
        self._parts: dict[int, tuple[Part, Manifest]] = {}
        self._loading: dict[int, Generator[None, None, None]] = {}
        self._received: dict[int, Path] = {}  # the folders of parts that come in pieces
        self._unwritten: dict[int, OSError] = {}

    def follow(self) -> NoReturn:
        decoder, ordered_s = msgspec.msgpack.Decoder(_Order), time.monotonic()
        while True:
            if (message := self._world.receive()) is not None:
                self._obey(decoder.decode(message))
                ordered_s = time.monotonic()
            elif self._loading:
                part, steps = next(iter(self._loading.items()))
                if next(steps, steps) is steps:
                    del self._loading[part]
            else:
                time.sleep(min(NAP_SHARE * (time.monotonic() - ordered_s), LONGEST_NAP_S))

    @cached_property
    def _loader(self) -> PartLoader:
        device = self._rank.device
        if self._rank.host:  # where the same kind of device may have another address
            survey = self._catalog.survey(KERNELS, device.kind)
            device = survey.chosen[0] if survey.chosen else device
        return self._catalog.part_loader(device)

    def _obey(self, order: _Order) -> None:
        match order:
            case RunPart(part, listed):
                inputs = {
                    name: np.frombuffer(data, dtype).reshape(shape)
                    for name, dtype, shape, data in listed
                }
                with suppress(BadInput):  # the leader says so
                    self._world.run(*self._parts[part], inputs)
            case Piece():
                self._write(order)
            case LoadPart(part):
                self._loading[part] = self._load(order)
            case DropPart(part):
                self._loading.pop(part, None)
                self._discard_pieces(part)
                if part in self._parts:
                    self._parts.pop(part)[0].close()
                return_freed_memory()

    def _write(self, piece: Piece) -> None:
        try:
            if piece.part not in self._received:
                self._received[piece.part] = Path(tempfile.mkdtemp(dir=self._catalog.cache_dir))
            with (self._received[piece.part] / Path(piece.file).name).open("ab") as file:
                file.write(piece.data)
        except OSError as error:
            self._unwritten[piece.part] = error

    def _load(self, order: LoadPart) -> Generator[None, None, None]:
        failure = None
        try:
            if order.part in self._unwritten:
                why = self._unwritten[order.part].strerror
                raise UnsupportedModel(f"Its part could not be written to disk: {why}.")
            folder = Path(order.folder) if order.folder else self._received[order.part]
            self._parts[order.part] = (yield from self._loader.load(folder)), order.manifest
        except Exception as error:
            failure = Failure.of(error, self._catalog.cache_dir)
            failure = Failure(failure.kind, f"On {self._rank.place}: {failure.message}")
        self._discard_pieces(order.part)  # what is mapped stays until it is dropped
        return_freed_memory()
        self._world.send(_encode(PartLoaded(order.part, failure)), LEADER)

    def _discard_pieces(self, part: int) -> None:
        self._unwritten.pop(part, None)
        if folder := self._received.pop(part, None):
            shutil.rmtree(folder)
