"""What INT8 costs in top-1, on a folder of labelled ImageNet photos.

A photo's class is the WordNet id in its path, as in n01440764_tench.JPEG or n01440764/1.JPEG.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnxruntime import quantization

from benchmarks.workloads import model_file
from duolane.backends.base import BuildRequest, Runner, load_now
from duolane.backends.catalog import OPENCL, Catalog
from duolane.backends.ort.cpu import CpuBackend
from duolane.models.config import PRESETS, ModelConfig
from duolane.models.onnx_file import describe_model
from duolane.models.processing.images import ImageReader
from duolane.models.quantize.prepare import prepared
from duolane.models.quantize.report import Floor
from duolane.models.quantize.samples import NamedSample
from duolane.models.spec import Tensors
from duolane.server.build.jobs.quantize import quantize
from duolane.server.config.engine import available_cores

CLASSES = 1000
CONFIG = ModelConfig(image=PRESETS["image"]["imagenet"])
RUNS = {
    "onnxruntime": "Duolane's INT8 on ONNX Runtime",
    "opencl": "Duolane's INT8 on OpenCL",
    "peer": "ONNX Runtime's own INT8",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--samples", type=int, default=50, help="photos given to the quantizer")
    parser.add_argument("--seed", type=int, default=0, help="chooses those photos")
    parser.add_argument("--threads", type=int, default=available_cores())
    options = parser.parse_args()

    labels = labelled(options.photos)
    chosen = sorted(Random(options.seed).sample(list(labels), options.samples))
    scored = {photo: label for photo, label in labels.items() if photo not in chosen}
    print(f"{len(chosen)} photos to quantize with, and {len(scored)} others to score.\n")
    print("| Model | Run | Top-1 lost, points | Became wrong | Became right | Agreement, % |")
    print("|---|---|---|---|---|---|")
    # PoCL keeps the first cache folder that it is given, so every model shares one.
    with tempfile.TemporaryDirectory() as scratch:
        catalog = Catalog(options.threads, Path(scratch))
        for name in options.models:
            for row in compare(model_file(name), chosen, scored, options.runs, catalog):
                print(f"| {name} | {row} |", flush=True)


def labelled(folder: Path) -> dict[Path, int]:
    """ImageNet numbers its classes in the order of their ids."""
    photos = (
        path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".jpeg", ".jpg")
    )
    ids = {
        p: found[0] for p in photos if (found := re.search(r"n\d{8}", str(p.relative_to(folder))))
    }
    classes = {id: index for index, id in enumerate(sorted(set(ids.values())))}
    if len(classes) != CLASSES:
        sys.exit(f"{folder} has photos of {len(classes)} classes. All {CLASSES} are needed.")
    return {photo: classes[id] for photo, id in ids.items()}


def compare(
    file: Path,
    chosen: Sequence[Path],
    scored: Mapping[Path, int],
    runs: Sequence[str],
    catalog: Catalog,
) -> Iterator[str]:
    model, scratch, cpu = onnx.load(file), catalog.cache_dir, CpuBackend(catalog.threads)
    reader = ImageReader(CONFIG.image, describe_model(model), max_pixels=10**9)

    def read(photo: Path) -> Tensors:
        return reader.read(photo.read_bytes()).inputs

    def answers(runner: Runner) -> np.ndarray:
        return np.array([next(iter(runner.run(read(photo)).values())).argmax() for photo in scored])

    samples = [NamedSample(photo.name, lambda photo=photo: read(photo)) for photo in chosen]
    made = quantize(model, CONFIG, samples, "int8", Floor(), scratch, catalog.threads)
    print(made.report.model_dump_json(exclude={"worst_layers", "speed"}), file=sys.stderr)
    onnx.save(made.model, ours := scratch / "variant.onnx")
    runners = {
        "onnxruntime": lambda: load_now(cpu, ours),
        "opencl": lambda: on_opencl(ours, read(chosen[0]), catalog),
        "peer": lambda: load_now(cpu, by_onnx_runtime(model, map(read, chosen), scratch)),
    }

    truth, original = np.array(list(scored.values())), answers(load_now(cpu, file))
    print(f"FP32 has {(original == truth).sum()} right.", file=sys.stderr)
    for run in runs:
        found = answers(runners[run]())
        lost = ((original == truth) & (found != truth)).sum()
        gained = ((original != truth) & (found == truth)).sum()
        loss, error = (
            100 * count / len(truth) for count in (lost - gained, (lost + gained) ** 0.5)
        )
        agreement = 100 * (found == original).mean()
        yield f"{RUNS[run]} | {loss:.2f} ± {error:.2f} | {lost} | {gained} | {agreement:.1f}"


def on_opencl(file: Path, inputs: Tensors, catalog: Catalog) -> Runner:
    compiler = catalog.compiler(catalog.survey(OPENCL).chosen[0])
    (plan := catalog.cache_dir / "plan").mkdir()
    shapes = {name: tensor.shape for name, tensor in inputs.items()}
    if on_host := compiler.build(BuildRequest(file, shapes), plan).nodes_on_host:
        sys.exit(f"{on_host} nodes would run on ONNX Runtime, so this would not test OpenCL.")
    return load_now(compiler, plan)


def by_onnx_runtime(model: onnx.ModelProto, samples: Iterator[Tensors], scratch: Path) -> Path:
    """Min-max ranges, and per-channel weights of 7 bits, which its AVX2 kernels need."""

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Tensors | None:
            return next(samples, None)

    quantization.quantize_static(
        prepared(model, scratch),
        file := scratch / "peer.onnx",
        Reader(),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return file


if __name__ == "__main__":
    main()
