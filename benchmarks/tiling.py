"""A large image through a fully convolutional model, within a budget for intermediates.

python -m benchmarks.tiling --side 4096 --budget-mib 256

ONNX Runtime then runs the image whole as the reference, which takes several GiB. Linux only.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import re
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from duolane.backends.base import Backend, BuildRequest, load_now
from duolane.backends.catalog import OPENCL, Catalog
from duolane.backends.ort.cpu import CpuBackend
from duolane.models.spec import Tensor

MIB = 1 << 20
TOLERANCE = 1e-4  # of the largest output


def segmenter() -> onnx.ModelProto:
    """A small U-Net with seeded weights, from `image` to one score for each pixel."""
    random = np.random.default_rng(0)
    nodes, constants = [], []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{op}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(values: Any) -> str:
        array = np.asarray(values, np.float32)
        constants.append(numpy_helper.from_array(array, f"constant{len(constants)}"))
        return constants[-1].name

    def conv(x: str, inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> str:
        weights = constant(random.normal(0, (4.5 * inputs) ** -0.5, (outputs, inputs, 3, 3)))
        window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [dilation] * 4}
        return add(
            "Relu", add("Conv", x, weights, constant(random.normal(0, 0.1, outputs)), **window)
        )

    fine = conv("image", 3, 16)
    middle = conv(fine, 16, 32, stride=2)
    x = add("MaxPool", middle, kernel_shape=[2, 2], strides=[2, 2])
    for dilation in (1, 2, 4):
        x = add("Add", x, conv(x, 32, 32, dilation=dilation))
    x = add("Resize", x, "", constant([1, 1, 2, 2]), mode="nearest")
    x = conv(add("Concat", x, middle, axis=1), 64, 32)
    weights = constant(random.normal(0, 128**-0.5, (32, 16, 4, 4)))
    x = add("Add", add("ConvTranspose", x, weights, strides=[2, 2], pads=[1] * 4), fine)
    scores = add("Conv", x, constant(random.normal(0, 0.25, (1, 16, 1, 1))))

    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, "H", "W"])
    output = helper.make_tensor_value_info(scores, onnx.TensorProto.FLOAT, [1, 1, "H", "W"])
    graph = helper.make_graph(nodes, "segmenter", [image], [output], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, backend: Backend, source: Path, image: Tensor) -> Tensor:
    """Loads and runs once, and tells how far the process grew besides the output."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
    before = peak_bytes()
    with closing(load_now(backend, source)) as runner:
        start = time.perf_counter()
        (scores,) = runner.run({"image": image}).values()
        seconds = time.perf_counter() - start
    grown = peak_bytes() - before - scores.nbytes
    print(f"{name}: {seconds:.1f} s; the process grew by {grown / MIB:,.0f} MiB")
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="a multiple of 4")
    parser.add_argument("--budget-mib", type=int, default=256)
    arguments = parser.parse_args()
    shape = (1, 3, arguments.side, arguments.side)
    image = np.random.default_rng(1).random(shape, np.float32)

    with tempfile.TemporaryDirectory() as scratch:
        catalog = Catalog(len(os.sched_getaffinity(0)), Path(scratch))
        compiler = catalog.compiler(catalog.survey(OPENCL).chosen[0])
        onnx.save(segmenter(), model := Path(scratch, "model.onnx"))
        (folder := Path(scratch, "plan")).mkdir()
        request = BuildRequest(model, {"image": shape}, (), arguments.budget_mib * MIB)
        report = compiler.build(request, folder)
        print(f"The plan's intermediates take {report.activation_bytes / MIB:,.0f} MiB")
        tiled = measure("OpenCL, in tiles", compiler, folder, image)
        whole = measure("ONNX Runtime, whole", CpuBackend(catalog.threads), model, image)

    error = np.abs(tiled - whole).max() / np.abs(whole).max()
    print(f"The largest difference is {error:.0e} of the largest output")
    if not error < TOLERANCE or report.activation_bytes > request.memory_budget_bytes:
        raise SystemExit("The tiled run is wrong, or over its budget.")


if __name__ == "__main__":
    main()
