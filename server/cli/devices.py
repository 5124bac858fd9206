"""`duolane devices`."""

from typing import Annotated

from typer import Option

from duolane.server.config import read_settings

_NO_OPENCL = """For a CPU device: pip install pocl-binary-distribution (x86-64 Linux), or your
  system's PoCL, such as Debian's pocl-opencl-icd."""
_NO_OPENCL_GPU = """For a GPU: install its vendor's OpenCL driver, which puts a file in
  /etc/OpenCL/vendors. NVIDIA's comes with the display driver."""
_NO_FPGA = """For an FPGA: install its vendor's OpenCL runtime, and see `duolane fpga export`."""
_NO_CUDA = """For an NVIDIA GPU: run `make gpu`, which replaces onnxruntime with onnxruntime-gpu."""


def devices(
    opencl_device: Annotated[str | None, Option(help="As for `duolane serve`.")] = None,
    overlay_device: Annotated[str | None, Option(help="As for `duolane serve`.")] = None,
) -> None:
    """List the devices, which of them the server would use, and how to get a missing one."""
    import tempfile
    from pathlib import Path

    from duolane.backends.catalog import (
        NO_DEVICE,
        ONNX_RUNTIME,
        OPENCL,
        OVERLAY,
        Catalog,
        OverlaySetup,
    )

    settings = read_settings(opencl_device=opencl_device, overlay_device=overlay_device)
    setup = OverlaySetup.of(
        settings.overlay_array,
        settings.overlay_memory_kib,
        settings.overlay_schedule,
        settings.overlay_binary,
    )
    is_off = settings.opencl_device == NO_DEVICE and not setup.binary
    wanted = settings.overlay_device or (NO_DEVICE if is_off else None)
    with tempfile.TemporaryDirectory() as scratch:
        catalog = Catalog(settings.threads, Path(scratch), setup)
        opencl = catalog.survey(OPENCL, settings.opencl_device)
        overlay = catalog.survey(OVERLAY, wanted)
        onnx_runtime = catalog.survey(ONNX_RUNTIME, settings.cuda)

    hints = {
        OPENCL: {"cpu": _NO_OPENCL, "gpu": _NO_OPENCL_GPU},
        OVERLAY: {"accelerator": _NO_FPGA},
        ONNX_RUNTIME: {"gpu": _NO_CUDA},
    }
    for title, backend, survey in (
        ("Latency lane: OpenCL", OPENCL, opencl),
        ("Latency lane: the overlay, for INT8 models that ask for it", OVERLAY, overlay),
        ("Throughput lane: ONNX Runtime", ONNX_RUNTIME, onnx_runtime),
    ):
        print(title)
        for device in survey.found:
            mark = "*" if device in survey.chosen else " "
            print(f"{mark} {device.kind}: {device.name} ({device.driver})")
        kinds = {device.kind for device in survey.found}
        for note in (
            *survey.notes,
            *(h for kind, h in hints[backend].items() if kind not in kinds),
        ):
            print(f"  {note}")
        print()
    if not opencl.chosen:
        print("Without an OpenCL device, the latency lane runs ONNX Runtime at batch 1.")
    if onnx_runtime.problem:
        print("The server would stay unready. To serve without CUDA, pass --cuda none.")
    for device in overlay.preferred:
        print(f"INT8 models go to the overlay on {device.name} without asking.")
    print(f"* would be used, with {settings.threads} threads on the CPU.")
