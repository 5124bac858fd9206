"""The machine's energy counters: RAPL for processors, and NVML for NVIDIA's GPUs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pynvml

POWERCAP = Path("/sys/class/powercap")


@dataclass(frozen=True)
class Counter:
    name: str
    joules: Callable[[], float]
    wraps_at: float = float("inf")

    def since(self, start: float) -> float:
        used = self.joules() - start
        return used if used >= 0 else used + self.wraps_at


def rapl(root: Path = POWERCAP) -> Iterator[Counter]:
    """One for each package that may be read, which since Linux 5.10 takes root."""
    for zone in sorted(root.glob("intel-rapl:*")):  # AMD's go by this name too
        try:
            name, joules = (zone / "name").read_text().strip(), partial(_joules, zone / "energy_uj")
            if name.startswith("package") and joules():
                yield Counter(f"RAPL {name}", joules, _joules(zone / "max_energy_range_uj"))
        except OSError:
            continue


def nvml(gpu: str) -> Iterator[Counter]:
    """The counter of the GPU at this PCI address, if NVIDIA's driver has one."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(f"{gpu}.0")
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError:
        return
    yield Counter(f"NVML {gpu}", lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3)


def _joules(path: Path) -> float:
    return int(path.read_text()) / 1e6
