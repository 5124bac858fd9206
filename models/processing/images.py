"""From a picture file to a model's inputs."""

from collections.abc import Sequence
from math import prod

import numpy as np

from duolane.models.config import ImageConfig
from duolane.models.errors import BadConfig
from duolane.models.processing.image_decoding import ImageDecoder, Picture
from duolane.models.processing.image_files import image_file
from duolane.models.processing.image_fit import choose_fit
from duolane.models.processing.media import (
    MOST_ITEMS,
    NO_OPTIONS,
    Options,
    PictureView,
    Prepared,
    Size,
)
from duolane.models.processing.synthetic import is_mask
from duolane.models.spec import VARIABLE, ModelSpec, Shape, Tensor, Tensors, TensorSpec

# A file of a few bytes makes a whole tensor, so the limit on a request's body does not bound this.
LARGEST_BATCH_BYTES = 256 << 20
TARGET_SIZES = "orig_target_sizes"  # RT-DETR's graph scales its boxes to this width and height
LETTERBOX_GREY = 114


class ImageReader:
    noun = "image"

    def __init__(self, config: ImageConfig, spec: ModelSpec, max_pixels: int) -> None:
        """Raises BadConfig if `config` cannot make this model's inputs."""
        self._config = config
        self._inputs = spec.inputs
        if (found := picture_input(spec.inputs)) is None:
            shapes = {tensor.name: list(tensor.shape or ()) for tensor in spec.inputs}
            raise BadConfig(
                "`image` needs a model with one 4-D input, and besides only a mask or "
                f"{TARGET_SIZES}, but this has {shapes}."
            )
        self._input, shape = found, found.shape or ()
        looks_planar = shape[1] in (1, 3) or shape[1] == shape[3] == VARIABLE
        self._planar = config.layout == "NCHW" or (config.layout == "auto" and looks_planar)
        self._channels, height, width = shape[1:] if self._planar else (shape[3], *shape[1:3])
        if self._channels == VARIABLE:  # Optimum leaves every axis open
            self._channels = 1 if np.shape(config.mean) == (1,) else 3
        if self._channels not in (1, 3):
            raise BadConfig(f"`image` needs 1 or 3 channels, but the input is {list(shape)}.")
        self._fit = choose_fit(config, (width, height))
        self.decoder = ImageDecoder(config, "RGB" if self._channels == 3 else "L", max_pixels)
        largest_bytes = 4 * self._channels * prod(self._fit.largest)
        self.most_items = min(MOST_ITEMS, LARGEST_BATCH_BYTES // largest_bytes or 1)
        for key in ("mean", "std"):
            if np.size(getattr(config, key)) not in (1, self._channels):
                raise BadConfig(f"image.{key} must have 1 or {self._channels} values.")
        per_channel = (-1, 1, 1) if self._planar else (-1,)
        mean, std = np.reshape(config.mean, per_channel), np.reshape(config.std, per_channel)
        self._gain = (config.scale / std).astype(np.float32)
        self._offset = (-mean / std).astype(np.float32)
        if found.dtype.kind == "u" and (config.scale != 1 or mean.any() or (std != 1).any()):
            raise BadConfig("This input takes whole pixel values: set image.scale to 1, alone.")

    @property
    def shapes(self) -> dict[str, Shape]:
        """Those of the inputs for one picture. If they vary, for a photo of 4:3."""
        return {tensor.name: self._shape(tensor, self._fit.usual) for tensor in self._inputs}

    def example(self) -> Prepared:
        """Stands for a picture of the usual size, without taking its memory."""
        size, shapes = self._fit.usual, self.shapes
        inputs = {t.name: np.broadcast_to(t.dtype.type(1), shapes[t.name]) for t in self._inputs}
        return Prepared(inputs, PictureView((0, 0, *size), size, size))

    def blank(self) -> Tensors | None:
        return self.example().inputs if self._fit.is_fixed else None

    def read(self, item: bytes | str, options: Options = NO_OPTIONS) -> Prepared:
        picture = self.decoder.decode(image_file(item), lambda size: self._fit.place(size).resized)
        return self.prepare(picture)

    def prepare(self, picture: Picture) -> Prepared:
        placed = self._fit.place(picture.original)
        pixels = np.atleast_3d(np.asarray(self.decoder.part(picture, placed.resized, placed.crop)))
        if pixels.shape[1::-1] != placed.view.seen_at:
            (left, top), (height, width) = placed.corner, pixels.shape[:2]
            shape = (*placed.view.seen_at[::-1], self._channels)
            letterbox = np.full(shape, LETTERBOX_GREY, pixels.dtype)
            letterbox[top : top + height, left : left + width] = pixels
            pixels = letterbox
        if self._config.channel_order == "BGR":
            pixels = pixels[..., ::-1]
        row = (pixels.transpose(2, 0, 1) if self._planar else pixels).astype(np.float32, order="C")
        row *= self._gain
        row += self._offset
        inputs = {tensor.name: self._filled(tensor, row, placed.view) for tensor in self._inputs}
        return Prepared(inputs, placed.view)

    def _filled(self, tensor: TensorSpec, row: Tensor, view: PictureView) -> Tensor:
        if tensor is self._input:
            return row[np.newaxis].astype(tensor.dtype, copy=False)
        if tensor.name == TARGET_SIZES:
            left, top, right, bottom = view.box
            sides = np.maximum(1, np.round([[right - left, bottom - top]]))
            return np.asarray(sides, tensor.dtype)
        return np.ones(self._shape(tensor, view.seen_at), tensor.dtype)

    def _shape(self, tensor: TensorSpec, size: Size) -> Shape:
        (width, height), channels = size, self._channels
        if tensor is self._input:
            return (1, channels, height, width) if self._planar else (1, height, width, channels)
        if tensor.name == TARGET_SIZES:
            return 1, 2
        sides = zip(tensor.shape or (), (1, height, width), strict=True)
        return tuple(side if declared == VARIABLE else declared for declared, side in sides)


def picture_input(inputs: Sequence[TensorSpec]) -> TensorSpec | None:
    """The input for pixels, or None unless a picture can supply all of `inputs`."""
    others = [tensor for tensor in inputs if not _is_fillable(tensor)]
    is_pixels = len(others) == 1 and len(others[0].shape or ()) == 4
    return others[0] if is_pixels and others[0].dtype.kind in "fu" else None


def _is_fillable(tensor: TensorSpec) -> bool:
    if tensor.shape is None or tensor.datatype == "BYTES":
        return False
    if tensor.name == TARGET_SIZES:
        return tensor.accepts((1, 2))
    return is_mask(tensor.name) and len(tensor.shape) == 3
