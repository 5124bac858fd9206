"""From a picture file to the upright, opaque picture that a viewer would show."""

import io
import logging
import struct
import warnings
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Literal

import numpy as np
from msgspec import Struct
from PIL import AvifImagePlugin, ExifTags, Image, ImageCms, UnidentifiedImageError

from duolane.models.config import ImageConfig
from duolane.models.errors import BadInput, TooLarge
from duolane.models.processing.image_files import FORMATS, format_of, unsupported
from duolane.models.processing.image_fit import in_original
from duolane.models.processing.media import Box, Size

_DAMAGED = (
    OSError,
    ValueError,
    TypeError,
    SyntaxError,
    EOFError,
    OverflowError,
    RuntimeError,
    struct.error,
)

# A strip of a few pixels would take gigabytes once its shorter side is resized.
_MOST_CROPPED = 16  # times the pixels that are kept

_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS, _FROM_THE_RIGHT, _FROM_BELOW = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)

Image.init()  # else the first request would pay for importing the decoders
AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # requests run side by side; other cores are the models'
warnings.filterwarnings("ignore", module=r"PIL\.")  # about callers' files, which is not our log's
logging.getLogger("PIL").setLevel(logging.CRITICAL)


class Picture(Struct, frozen=True):
    """A decoded picture. It is upright, and may be smaller than the original."""

    image: Image.Image
    original: Size
    scale: float
    margin: tuple[float, float]  # a reduced JPEG is rounded up, and turning may put that first


class ImageDecoder:
    def __init__(self, config: ImageConfig, mode: Literal["RGB", "L"], max_pixels: int) -> None:
        self._is_opencv = config.resample == "opencv_linear"
        self._filter = Image.Resampling["BILINEAR" if self._is_opencv else config.resample.upper()]
        self._is_fast = config.fast_resize
        self.is_viewer = config.convert == "viewer"
        self._mode = mode
        self._max_pixels = max_pixels
        # Pillow's own limit stays on, above ours: opening a GIF allocates before we see its size.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, max_pixels)

    def decode(self, data: bytes, needed: Callable[[Size], Size]) -> Picture:
        """Decode a picture. It may be scaled down, but not below the `needed` size."""
        try:
            image = self._open(data)
            width, height = image.size
            is_jpeg = image.format in ("JPEG", "MPO")
            scale = _reduce(image, needed) if self._is_fast and is_jpeg else 1
            image.load()  # this turns a TIFF, and clears its orientation
            orientation = _orientation(image)
            upright = image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
            if orientation in _SIDEWAYS:
                width, height = height, width
            margin = (
                upright.width - width * scale if orientation in _FROM_THE_RIGHT else 0,
                upright.height - height * scale if orientation in _FROM_BELOW else 0,
            )
            return Picture(self._opaque(upright), (width, height), scale, margin)
        except Image.DecompressionBombError as error:
            raise self._too_large("enormous") from error
        except UnidentifiedImageError as error:
            raise BadInput(
                f"The {format_of(data)} file is damaged, cut short, or of a rare kind that is not "
                "supported."
            ) from error
        except _DAMAGED as error:
            raise BadInput(f"The image is damaged or cut short: {error}.") from error

    def part(self, picture: Picture, resized: Size, crop: Box) -> Image.Image:
        """Resize the picture, and crop that."""
        size = int(crop[2] - crop[0]), int(crop[3] - crop[1])
        if not (self._is_fast or self._is_opencv) and prod(resized) <= _MOST_CROPPED * prod(size):
            return self._in_colour(picture.image.resize(resized, self._filter).crop(crop))
        # In one step, which wastes no pixel but rounds a few of them the other way.
        box = in_original(crop, resized, picture.original)
        left, top, right, bottom = (side * picture.scale for side in box)
        x, y = picture.margin
        within = (left + x, top + y, right + x, bottom + y)
        if self._is_opencv:  # which blends four pixels, however much the picture shrinks
            extent = Image.Transform.EXTENT
            return self._in_colour(picture.image.transform(size, extent, within, self._filter))
        gap = 8 if self._is_fast else None
        return self._in_colour(picture.image.resize(size, self._filter, within, gap))

    def _in_colour(self, image: Image.Image) -> Image.Image:
        """Convert CMYK to RGB by its ICC profile. That is slow, so it is the last step."""
        if image.mode == "CMYK":
            try:
                image = _from_inks(image.info["icc_profile"]).apply(image)
            except (ImageCms.PyCMSError, *_DAMAGED) as error:
                raise BadInput(f"The image's colour profile is damaged: {error}.") from error
        return image if image.mode == self._mode else image.convert(self._mode)

    def _open(self, data: bytes) -> Image.Image:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > self._max_pixels:
            raise self._too_large(f"{image.width}x{image.height}")
        if image.mode in ("I", "F"):  # nothing says which of their values is white
            raise unsupported(f"a {image.format} of signed, 32-bit or floating-point samples")
        if image.format == "TIFF" and ExifTags.Base.DNGVersion in image.getexif():
            raise unsupported("DNG raw")
        return image

    def _too_large(self, size: str) -> TooLarge:
        limit = f"{self._max_pixels // 10**6} megapixels (--max-megapixels)"
        return TooLarge(f"The image is {size}, over the limit of {limit}.")

    def _opaque(self, image: Image.Image) -> Image.Image:
        if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them
            samples = np.asarray(image)
            is_clear = samples == image.info.get("transparency", -1)
            return Image.fromarray(np.where(is_clear, 255, samples >> 8).astype(np.uint8))
        if self.is_viewer and image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        has_inks = self.is_viewer and image.mode == "CMYK" and image.info.get("icc_profile")
        return image if image.mode in ("RGB", "L") or has_inks else image.convert("RGB")


def _reduce(jpeg: Image.Image, needed: Callable[[Size], Size]) -> float:
    """Have a JPEG decoded at reduced scale, which is faster, but at twice the needed size."""
    is_sideways = _orientation(jpeg) in _SIDEWAYS
    width, height = needed(jpeg.size[::-1])[::-1] if is_sideways else needed(jpeg.size)
    full_width = jpeg.width
    drafted = jpeg.draft(None, (2 * width, 2 * height))
    return drafted[1][2] / full_width if drafted else 1


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGED:
        return 1  # viewers, too, show a picture whose EXIF is broken


@lru_cache(maxsize=4)
def _from_inks(profile: bytes) -> ImageCms.ImageCmsTransform:
    inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    flags = ImageCms.Flags.NOCACHE  # its cache is not safe to share between threads
    return ImageCms.buildTransform(inks, ImageCms.createProfile("sRGB"), "CMYK", "RGB", flags=flags)
