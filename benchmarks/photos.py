"""From a 12-megapixel JPEG to an ImageNet tensor: `fast_resize` against a full decode."""

import io
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.figures import Figures, flags, in_turn
from duolane.models.config import PRESETS
from duolane.models.processing.images import ImageReader
from duolane.models.spec import ModelSpec, Tensor, TensorSpec
from duolane.server.demo import PHOTO

IMAGENET = PRESETS["image"]["imagenet"]
SPEC = ModelSpec((TensorSpec("x", "FP32", (1, 3, 224, 224)),), (), 1, "fp32", (), False)

# Reduced scale spares no entropy decoding, so the gain depends on the bytes in the file.
KINDS = {
    "quality 85": {"quality": 85},
    "quality 95": {"quality": 95},
    "quality 85, progressive": {"quality": 85, "progressive": True},
}


def main() -> None:
    parser = flags("photos", __doc__, rounds=5, seconds=0.5)
    parser.add_argument("photos", nargs="*", help="JPEG files to use instead of made-up ones")
    options = parser.parse_args()
    files = {name: Path(name).read_bytes() for name in options.photos} or _made_up()
    reader = ImageReader(IMAGENET.model_copy(update={"fast_resize": True}), SPEC, max_pixels=10**9)
    ways = {"full": _in_full, "Duolane": lambda file: reader.read(file).inputs["x"][0]}

    figures = Figures(options.json, "Photo", "MB")
    for name, file in files.items():
        levels = (
            np.abs(ways["full"](file) - ways["Duolane"](file)).mean() * np.mean(IMAGENET.std) * 255
        )
        for round_ in range(options.rounds):
            ms = {way: _ms(ways[way], file, options.seconds) for way in in_turn(ways, round_)}
            figures.add(
                (name, round(len(file) / 1e6, 1)),
                {
                    "full decode, ms": ms["full"],
                    "Duolane, ms": ms["Duolane"],
                    "ratio": ms["Duolane"] / ms["full"],
                    "mean difference, of 255": float(levels),
                },
            )
    print(figures.markdown())


def _made_up() -> dict[str, bytes]:
    """A small photo enlarged, with grain so that its files are as large as a camera's."""
    smooth = np.asarray(Image.open(PHOTO).resize((4000, 3000)))
    grain = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1))
    photo = Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))
    files = {}
    for name, options in KINDS.items():
        photo.save(file := io.BytesIO(), "JPEG", **options)
        files[name] = file.getvalue()
    return files


def _in_full(file: bytes) -> Tensor:
    """As torchvision's Resize, CenterCrop and Normalize do it, with Pillow."""
    image = Image.open(io.BytesIO(file))
    ImageOps.exif_transpose(image, in_place=True)
    width, height = (side * 256 // min(image.size) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(resized.crop((left, top, left + 224, top + 224)).convert("RGB"), np.float32)
    return ((pixels / 255 - IMAGENET.mean) / IMAGENET.std).transpose(2, 0, 1)


def _ms(prepare: Callable[[bytes], Tensor], file: bytes, seconds: float) -> float:
    started, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds or not runs:
        prepare(file)
        runs += 1
    return elapsed * 1000 / runs


if __name__ == "__main__":
    main()
