"""How much of a worker's GPU each of its runners takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from duolane.backends.base import Device
from duolane.backends.catalog import gpu_meter


class GpuFootprint:
    """Charges the changes in a GPU's memory to the load or the run during which they happen."""

    def __init__(self) -> None:
        self._used_bytes: Callable[[], int] = lambda: 0
        self._charged_bytes = 0  # what runs have taken, less what closed runners gave back
        self._largest: dict[int, int] = {}  # each runner's largest inputs so far, in bytes
        self._before_run: int | None = None

    def watch(self, device: Device) -> None:
        """Call once its backend is open, so that no model is charged for the context."""
        if device.kind == "gpu":
            self._used_bytes = gpu_meter(device)

    def uncharged_bytes(self) -> int:
        """Its change over a load is that load's, whatever ran or left between the load's steps."""
        return self._used_bytes() - self._charged_bytes

    def begin_run(self, runner: int, input_bytes: int) -> None:
        """Measuring takes a while, so it is done only for inputs larger than any before."""
        if input_bytes > self._largest.get(runner, -1):
            self._largest[runner], self._before_run = input_bytes, self._used_bytes()

    def end_run(self) -> int:
        """What the run has added."""
        if self._before_run is None:
            return 0
        grown_bytes, self._before_run = max(0, self._used_bytes() - self._before_run), None
        self._charged_bytes += grown_bytes
        return grown_bytes

    @contextmanager
    def freeing(self, runner: int) -> Iterator[None]:
        self._largest.pop(runner, None)
        before_bytes = self._used_bytes()
        yield
        self._charged_bytes += self._used_bytes() - before_bytes
