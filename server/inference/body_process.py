"""The process that reads large bodies. A thread would not do: a JSON parser holds the GIL."""

import gc
import importlib
import pickle
import resource
import socket
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic_ns
from typing import Any, TypeAlias

import numpy as np

from duolane.models.errors import BadInput, DuolaneError, TooLarge, WorkerFailed
from duolane.models.processing.media import Media
from duolane.models.spec import ModelSpec, Tensors
from duolane.server.execution.workers.child import Child, as_argument, enter_child, from_argument
from duolane.server.execution.workers.faults import describe_ending
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.inference.prompt import Prompt

# Bytes are a body within the body, to be read next.
Inputs: TypeAlias = Tensors | Media | Prompt | bytes
# Parses a body into (its other fields, its inputs).
Parse: TypeAlias = Callable[[bytes, BodyLimits], tuple[Any, Inputs]]
Read: TypeAlias = Callable[[ModelSpec, bytes, BodyLimits], tuple[Any, Inputs]]  # for one model

START_S = 60
SLOWEST_BYTES_PER_S = 1 << 20
LARGEST_REST = 1 << 20
VALUE_BYTES = 128  # the most that a JSON value takes while it is parsed


class ReadingProcess:
    """Used from one thread, which must outlive it. Only `close` may come from another."""

    def __init__(self, limits: BodyLimits, timeout_s: float, modules: Sequence[str]) -> None:
        """The child imports `modules` at start, so that no request waits for that."""
        self._modules = modules
        self._limits = limits
        self._timeout_s = timeout_s
        self._child: Child | None = None

    def start(self) -> None:
        if self._child is None or self._child.has_ended():
            limits = as_argument(self._limits)
            ours, theirs = socket.socketpair()
            ours.settimeout(START_S)
            with ours, theirs:  # the stream keeps ours open
                self._child = Child(
                    __name__, theirs.fileno(), limits, *self._modules, descriptors=[theirs.fileno()]
                )
                self._socket, self._stream = ours, ours.makefile("rwb")
            pickle.load(self._stream)

    def read(self, parse: Parse, body: bytes) -> tuple[Any, Inputs, int]:
        """Parse a body in the child. Returns its other fields, its inputs and the time taken."""
        try:
            self.start()
            self._socket.settimeout(self._timeout_s + len(body) / SLOWEST_BYTES_PER_S)
            started_ns = monotonic_ns()
            # To and from a stream, pickle lets go of the GIL at every 64 KiB.
            _send(self._stream, (parse, body))
            answer = _receive_answer(self._stream)
        except TimeoutError as error:
            self.close()
            raise WorkerFailed(
                "The process that reads large bodies hung (--run-timeout-s). Retry."
            ) from error
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise WorkerFailed(
                f"The process that reads large bodies ended ({self.close()}). Retry, or send less."
            ) from error
        if isinstance(answer, Exception):
            raise answer
        return answer[0], answer[1], monotonic_ns() - started_ns

    def close(self) -> str:
        return describe_ending(self._child.end()) if self._child else "it could not be started"


def main() -> None:
    descriptor, argument, *modules = enter_child()
    for module in modules:
        importlib.import_module(module)
    limits = from_argument(argument, BodyLimits)
    most_bytes = (1 << 30) + VALUE_BYTES * limits.json_values + 4 * limits.body_bytes
    with suppress(ValueError, OverflowError):  # a lower one is set already
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    with suppress(OSError):  # if memory runs out, this is the process that costs least
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.freeze()
    gc.disable()  # or it would walk the lists again and again while they are being made
    with suppress(EOFError, OSError), socket.socket(fileno=int(descriptor)).makefile("rwb") as link:
        _send(link, "ready")
        while True:
            _send_answer(link, _answer(limits, *pickle.load(link)))
            gc.collect()


def read_checked(limits: BodyLimits, parse: Parse, body: bytes) -> tuple[Any, Inputs]:
    rest, inputs = parse(body, limits)
    limits.check_inputs(inputs)
    return rest, inputs


def _answer(limits: BodyLimits, parse: Parse, body: bytes) -> object:
    try:
        rest, inputs = read_checked(limits, parse, body)
        if len(pickle.dumps(rest)) > LARGEST_REST:
            raise BadInput(f"Beside its inputs, the request has over {LARGEST_REST >> 20} MiB.")
    except DuolaneError as error:
        return error
    except MemoryError:
        return TooLarge("The body takes too much memory to read. Send less, or binary tensors.")
    except Exception:  # a fault of ours, which the server logs as it would its own
        return RuntimeError(traceback.format_exc())
    return rest, inputs


def _send(stream: Any, value: object) -> None:
    pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def _send_answer(stream: Any, answer: object) -> None:
    """The arrays' contents go first, apart from the rest."""
    arrays: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(answer, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
    pickle.dump([array.raw().nbytes for array in arrays], stream)
    stream.writelines([*(array.raw() for array in arrays), rest])
    stream.flush()


def _receive_answer(stream: Any) -> Any:
    """Into NumPy's memory, whose huge pages are quick to free."""
    arrays = [np.empty(size, np.uint8) for size in pickle.load(stream)]
    for array in arrays:
        if stream.readinto(array) < len(array):
            raise EOFError
    return pickle.load(stream, buffers=arrays)


if __name__ == "__main__":
    main()
