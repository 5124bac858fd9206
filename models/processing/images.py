"""From a picture file to a model's input."""

import io
import struct
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from duolane.models.config import ImageConfig
from duolane.models.errors import BadConfig, BadInput, TooLarge
from duolane.models.spec import VARIABLE, ModelSpec, Tensor, Tensors

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"BM", b"II*\0", b"MM\0*")
_DAMAGED = (OSError, ValueError, SyntaxError, EOFError, struct.error)

Image.MAX_IMAGE_PIXELS = None  # `max_pixels` takes its place, with a better message
Image.init()  # else the first request would pay for importing the decoders

Size = tuple[int, int]  # width and height, as Pillow has it


def is_image(data: bytes) -> bool:
    return data.startswith(_MAGIC)


class ImageReader:
    def __init__(self, config: ImageConfig, spec: ModelSpec, max_pixels: int) -> None:
        """Raises BadConfig if `config` cannot make this model's input."""
        self._config = config
        self._max_pixels = max_pixels
        shape = spec.inputs[0].shape if len(spec.inputs) == 1 else None
        if shape is None or len(shape) != 4 or spec.inputs[0].dtype.kind not in "fu":
            found = {tensor.name: list(tensor.shape or ()) for tensor in spec.inputs}
            raise BadConfig(f"`image` needs a model with one 4-D input, but this has {found}.")
        self.input = spec.inputs[0]
        self._planar = config.layout == "NCHW" or (config.layout == "auto" and shape[1] in (1, 3))
        self._channels, height, width = shape[1:] if self._planar else (shape[3], *shape[1:3])
        if self._channels not in (1, 3):
            raise BadConfig(f"`image` needs 1 or 3 channels, but the input is {list(shape)}.")
        self._size = self._final_size((width, height))
        for key in ("mean", "std"):
            if np.size(getattr(config, key)) not in (1, self._channels):
                raise BadConfig(f"image.{key} must have 1 or {self._channels} values.")
        per_channel = (-1, 1, 1) if self._planar else (-1,)
        mean, std = np.reshape(config.mean, per_channel), np.reshape(config.std, per_channel)
        self._gain = (config.scale / std).astype(np.float32)
        self._offset = (-mean / std).astype(np.float32)
        if self.input.dtype.kind == "u" and (config.scale != 1 or mean.any() or (std != 1).any()):
            raise BadConfig("This input takes whole pixel values: set image.scale to 1, alone.")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the tensor for one picture."""
        width, height = self._size
        channels = self._channels
        return (1, channels, height, width) if self._planar else (1, height, width, channels)

    def read(self, files: Sequence[bytes]) -> Tensors:
        batch = np.empty((len(files), *self.shape[1:]), np.float32)
        for row, data in zip(batch, files, strict=True):
            pixels = np.atleast_3d(np.asarray(self._decode(data)))
            if self._config.channel_order == "BGR":
                pixels = pixels[..., ::-1]
            row[...] = pixels.transpose(2, 0, 1) if self._planar else pixels
        batch *= self._gain
        batch += self._offset
        tensor: Tensor = batch.astype(self.input.dtype, copy=False)
        return {self.input.name: tensor}

    def _final_size(self, declared: Size) -> Size:
        crop, resize = self._config.crop, self._config.resize
        if isinstance(crop, int):
            size = (crop, crop)
        elif crop:
            size = crop[::-1]
        elif VARIABLE not in declared:
            size = declared
        elif isinstance(resize, tuple):
            size = resize[::-1]
        else:
            raise BadConfig("The input's height and width are variable, so set image.crop.")
        if any(side not in (VARIABLE, chosen) for side, chosen in zip(declared, size, strict=True)):
            raise BadConfig(f"image.crop is {crop}, but the input is {list(declared[::-1])}.")
        return size

    def _decode(self, data: bytes) -> Image.Image:
        try:
            image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > self._max_pixels:
                raise TooLarge(
                    f"The image is {image.width}x{image.height}, over the limit of "
                    f"{self._max_pixels // 10**6} megapixels (--max-megapixels)."
                )
            is_sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            resized = self._resized(image.size[::-1] if is_sideways else image.size)
            # A JPEG decodes faster at reduced scale. Twice what is needed loses nothing visible.
            enough = (2 * resized[0], 2 * resized[1])
            image.draft(None, enough[::-1] if is_sideways else enough)
            ImageOps.exif_transpose(image, in_place=True)
            return self._fit(_opaque(image, "RGB" if self._channels == 3 else "L"), resized)
        except UnidentifiedImageError as error:
            raise BadInput(f"The file is not a readable image ({', '.join(FORMATS)}).") from error
        except _DAMAGED as error:
            raise BadInput(f"The image is damaged or cut short: {error}.") from error

    def _resized(self, original: Size) -> Size:
        resize = self._config.resize
        if resize is None:
            return self._size
        if isinstance(resize, int):
            resize = (original[1] * resize // min(original), original[0] * resize // min(original))
        height, width = resize
        growth = max(1, self._size[0] / width, self._size[1] / height)  # so that the crop fits
        return round(width * growth), round(height * growth)

    def _fit(self, image: Image.Image, resized: Size) -> Image.Image:
        """Resize and crop in one step, so that no pixel is computed only to be cut away."""
        width, height = self._size
        left, top = round((resized[0] - width) / 2), round((resized[1] - height) / 2)
        box = (
            left * image.width / resized[0],
            top * image.height / resized[1],
            (left + width) * image.width / resized[0],
            (top + height) * image.height / resized[1],
        )
        return image.resize(self._size, Image.Resampling.BILINEAR, box)


def _opaque(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
