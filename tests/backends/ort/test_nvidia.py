"""NVML's answers are made up here: none of this has met a real driver."""

import os
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import onnxruntime
import pytest

from duolane.backends.ort import devices
from duolane.backends.ort.cuda import context
from duolane.backends.ort.nvidia import cuda_gpus, memory_by_hardware
from duolane.backends.ort.session import CUDA
from duolane.models.errors import DeviceLost

pynvml = pytest.importorskip("pynvml")


@dataclass
class Card:
    name: str
    uuid: str
    bus: int = 0
    instances: tuple["Card | None", ...] = ()
    permitted: bool = True
    memory_versions: tuple[int | None, ...] = (pynvml.nvmlMemory_v2, None)


@pytest.fixture
def cards(monkeypatch):
    """Not in the order of their addresses."""
    cards = [Card("C", "GPU-c1", 0xAF), Card("A", "GPU-a1", 0x3B), Card("B", "GPU-a2", 0x5E)]
    opened = []

    def unless(fails, code, value):
        if fails:
            raise pynvml.NVMLError(code)
        return value

    def memory(card, version):
        info = SimpleNamespace(used=card.bus + (0 if version else 500), total=1000)
        return unless(version not in card.memory_versions, pynvml.NVML_ERROR_NOT_SUPPORTED, info)

    for name, function in {
        "Init": lambda: opened.append(True),
        "Shutdown": opened.pop,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": lambda i: unless(
            not cards[i].permitted, pynvml.NVML_ERROR_NO_PERMISSION, cards[i]
        ),
        "DeviceGetPciInfo": lambda card: SimpleNamespace(domain=0, bus=card.bus, device=0),
        "DeviceGetName": lambda card: card.name,
        "DeviceGetUUID": lambda card: card.uuid,
        "SystemGetDriverVersion": lambda: "580.95",
        "DeviceGetCudaComputeCapability": lambda card: (7, 0),
        "DeviceGetMemoryInfo": memory,
        "DeviceGetMigMode": lambda card: unless(
            not card.instances, pynvml.NVML_ERROR_NOT_SUPPORTED, [1, 1]
        ),
        "DeviceGetMaxMigDeviceCount": lambda card: len(card.instances),
        "DeviceGetMigDeviceHandleByIndex": lambda card, i: unless(
            not card.instances[i], pynvml.NVML_ERROR_NOT_FOUND, card.instances[i]
        ),
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield cards
    assert not opened


def names():
    return "".join(gpu.name for gpu in cuda_gpus())


def test_gpus_are_in_the_order_of_their_addresses(cards):
    assert [(gpu.name, gpu.hardware) for gpu in cuda_gpus()] == [
        ("A", "pci:0000:3b:00"),
        ("B", "pci:0000:5e:00"),
        ("C", "pci:0000:af:00"),
    ]


@pytest.mark.parametrize(
    ("variable", "visible"),
    [
        ("2,0", "CA"),
        (" 1 , 2", "BC"),
        ("0,2,-1,1", "AC"),
        ("1,7,0", "B"),
        ("GPU-c1,GPU-a2", "CB"),
        ("GPU-c", "C"),
        ("GPU-c,GPU-a", "C"),
        ("0,0", ""),
        ("", ""),
        ("NoDevFiles", ""),
    ],
)
def test_cuda_visible_devices_hides_and_reorders_them(cards, monkeypatch, variable, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert names() == visible


def test_a_gpu_that_the_process_may_not_open_takes_no_number(cards, monkeypatch):
    cards[1].permitted = False
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert names() == "B"


@pytest.mark.parametrize(("variable", "visible"), [(None, "x"), ("MIG-2,MIG-1", "y"), ("0", "A")])
def test_of_mig_instances_only_the_first_is_used(cards, monkeypatch, variable, visible):
    cards[2].instances = (None, Card("x", "MIG-1"), Card("y", "MIG-2"))
    if variable:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert names() == visible
    assert cuda_gpus()[0].hardware == ("pci:0000:3b:00" if visible == "A" else "pci:0000:5e:00")


def test_the_survey_opens_each_gpu_by_cudas_number(cards, monkeypatch):
    def open_context(index, threads):
        if index == 0:
            raise DeviceLost("It is broken.")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(context, "Context", open_context)
    survey = devices.survey()
    assert [(d.index, d.name, d.hardware) for d in survey.chosen] == [(1, "A", "pci:0000:3b:00")]
    assert survey.notes[-1].startswith("The C cannot be used.")
    assert survey.notes[-1].endswith("driver 580.95 and compute capability 7.0. It is broken.")
    assert survey.problem is None  # since another works
    assert devices.survey("required").problem == survey.notes[-1]


def test_memory_is_reported_for_each_gpu_that_tells_it(cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # OpenCL may still use them
    cards[0].memory_versions, cards[2].memory_versions = (), (None,)
    assert memory_by_hardware() == {
        "pci:0000:3b:00": (0x3B, 1000),
        "pci:0000:5e:00": (0x5E + 500, 1000),
    }


@pytest.mark.parametrize("missing", ["driver", "package"])
def test_without_nvml_there_is_no_memory_and_listing_says_why(monkeypatch, missing):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    if missing == "package":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    assert memory_by_hardware() == {}
    with pytest.raises(OSError, match=missing):
        cuda_gpus()


FRESH = """
import os, sys
from duolane.backends.ort.nvidia import memory_by_hardware
memory_by_hardware()
assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
assert "onnxruntime" not in sys.modules
"""


def test_importing_it_fixes_cudas_order_and_loads_no_onnx_runtime():
    environment = {**os.environ, "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    subprocess.run([sys.executable, "-c", FRESH], check=True, env=environment)
