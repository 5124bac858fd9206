"""From a picture file to a model's input."""

from math import floor, prod

import numpy as np

from duolane.models.config import ImageConfig
from duolane.models.errors import BadConfig
from duolane.models.processing.image_decoding import ImageDecoder
from duolane.models.processing.image_files import image_file
from duolane.models.processing.media import MOST_ITEMS, Box, PictureView, Prepared, Size
from duolane.models.spec import VARIABLE, ModelSpec, Tensors

# A file of a few bytes makes a whole tensor, so the limit on a request's body does not bound this.
LARGEST_BATCH_BYTES = 256 << 20


class ImageReader:
    noun = "image"

    def __init__(self, config: ImageConfig, spec: ModelSpec, max_pixels: int) -> None:
        """Raises BadConfig if `config` cannot make this model's input."""
        self._config = config
        shape = spec.inputs[0].shape if len(spec.inputs) == 1 else None
        if shape is None or len(shape) != 4 or spec.inputs[0].dtype.kind not in "fu":
            found = {tensor.name: list(tensor.shape or ()) for tensor in spec.inputs}
            raise BadConfig(f"`image` needs a model with one 4-D input, but this has {found}.")
        self.input = spec.inputs[0]
        looks_planar = shape[1] in (1, 3) or shape[1] == shape[3] == VARIABLE
        self._planar = config.layout == "NCHW" or (config.layout == "auto" and looks_planar)
        self._channels, height, width = shape[1:] if self._planar else (shape[3], *shape[1:3])
        if self._channels == VARIABLE:  # Optimum leaves every axis open
            self._channels = 1 if np.shape(config.mean) == (1,) else 3
        if self._channels not in (1, 3):
            raise BadConfig(f"`image` needs 1 or 3 channels, but the input is {list(shape)}.")
        self._size = self._final_size((width, height))
        self._decoder = ImageDecoder(config, "RGB" if self._channels == 3 else "L", max_pixels)
        self.most_items = min(MOST_ITEMS, LARGEST_BATCH_BYTES // (4 * prod(self.shape)) or 1)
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
        """The shape of the tensor for one picture."""
        width, height = self._size
        channels = self._channels
        return (1, channels, height, width) if self._planar else (1, height, width, channels)

    def blank(self) -> Tensors:
        zero = self.input.dtype.type(0)
        return {self.input.name: np.broadcast_to(zero, self.shape)}

    def read(self, item: bytes | str) -> Prepared:
        picture = self._decoder.decode(image_file(item), self._resized)
        resized = self._resized(picture.original)
        crop = self._centre(resized)
        pixels = np.atleast_3d(np.asarray(self._decoder.part(picture, resized, crop)))
        if self._config.channel_order == "BGR":
            pixels = pixels[..., ::-1]
        row = (pixels.transpose(2, 0, 1) if self._planar else pixels).astype(np.float32, order="C")
        row *= self._gain
        row += self._offset
        tensor = row[np.newaxis].astype(self.input.dtype, copy=False)
        view = PictureView(picture.box_in_original(resized, crop), self._size)
        return Prepared({self.input.name: tensor}, view)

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

    def _resized(self, original: Size) -> Size:
        resize = self._config.resize
        if resize is None:
            return self._size
        if isinstance(resize, int):
            resize = (original[1] * resize // min(original), original[0] * resize // min(original))
        height, width = resize
        growth = max(1, self._size[0] / width, self._size[1] / height)  # so that the crop fits
        return round(width * growth), round(height * growth)

    def _centre(self, resized: Size) -> Box:
        width, height = self._size
        x, y = (resized[0] - width) / 2, (resized[1] - height) / 2
        is_even = self._config.crop_rounding == "even"
        left, top = (round(x), round(y)) if is_even else (floor(x), floor(y))
        return left, top, left + width, top + height
