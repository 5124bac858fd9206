"""Loads and runs models on the CUDA provider."""

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path

from duolane.backends.base import Loading, Runner, WarmingRunner
from duolane.backends.ort.cuda.context import Context
from duolane.backends.ort.cuda.prepare import prepare
from duolane.backends.ort.session import in_steps
from duolane.models.spec import Tensors


class CudaBackend:
    def __init__(self, index: int, threads: int, limit_bytes: int | None = None) -> None:
        self._context = Context(index, threads, limit_bytes)

    def load(self, source: Path) -> Loading:
        model = yield from in_steps(partial(prepare, source))
        opening = partial(self._context.open, model.source, model.has_fp16, source.parent)
        session = yield from in_steps(opening)
        return CudaRunner(session, opening if model.keeps_one_plan else None)


class CudaRunner(WarmingRunner):
    """A session copies the inputs into its own arena, so closing it frees all that it took."""

    def __init__(self, session: Runner, open_another: Callable[[], Runner] | None) -> None:
        """With `open_another`, each batch size over 1 that is warmed gets a session of its own."""
        self._open_another = open_another
        self._sessions = {1: session}  # by their rows. The first also takes all other sizes

    def warm_up(self, inputs: Tensors) -> Generator[None, None, None]:
        if self._open_another and _rows(inputs) not in self._sessions:
            self._sessions[_rows(inputs)] = yield from in_steps(self._open_another)
        yield from in_steps(partial(self.run, inputs))

    def run(self, inputs: Tensors) -> Tensors:
        return self._sessions.get(_rows(inputs), self._sessions[1]).run(inputs)

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()


def _rows(inputs: Tensors) -> int:
    return next((len(tensor) for tensor in inputs.values() if tensor.ndim), 1)
