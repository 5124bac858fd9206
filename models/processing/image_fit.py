"""The ways to fit a picture of any size to a model's input: `image.fit`."""

from math import floor
from typing import Protocol

from msgspec import Struct

from duolane.models.config import ImageConfig
from duolane.models.errors import BadConfig
from duolane.models.processing.media import Box, PictureView, Size
from duolane.models.spec import VARIABLE

_USUAL_PHOTO = (4000, 3000)
_LONGEST_ASPECT = 4  # without `max_side`, which would let a thin strip take gigabytes


class Placement(Struct, frozen=True):
    """The picture is resized, then cropped, and put in the input with its top left at `corner`."""

    resized: Size
    crop: Box
    view: PictureView
    corner: tuple[int, int] = (0, 0)


class Fit(Protocol):
    usual: Size  # of the model's input
    largest: Size
    is_fixed: bool

    def place(self, original: Size) -> Placement: ...


def choose_fit(config: ImageConfig, declared: Size) -> Fit:
    """Raises BadConfig if `config` does not give the input's `declared` size."""
    if config.fit == "keep_aspect":
        return _KeepAspect(config, declared)
    size = _fixed_size(config, declared)
    return _Letterbox(size) if config.fit == "letterbox" else _Crop(config, size)


class _Crop:
    is_fixed = True

    def __init__(self, config: ImageConfig, size: Size) -> None:
        self._config = config
        self.usual = self.largest = size

    def place(self, original: Size) -> Placement:
        resized, (width, height) = self._resized(original), self.usual
        x, y = (resized[0] - width) / 2, (resized[1] - height) / 2
        is_even = self._config.crop_rounding == "even"
        left, top = (round(x), round(y)) if is_even else (floor(x), floor(y))
        crop = left, top, left + width, top + height
        view = PictureView(in_original(crop, resized, original), self.usual, original)
        return Placement(resized, crop, view)

    def _resized(self, original: Size) -> Size:
        resize = self._config.resize
        if resize is None:
            return self.usual
        if isinstance(resize, int):
            resize = (original[1] * resize // min(original), original[0] * resize // min(original))
        height, width = resize
        growth = max(1, self.usual[0] / width, self.usual[1] / height)  # so that the crop fits
        return round(width * growth), round(height * growth)


class _Letterbox:
    """The whole picture, as large as fits, in the middle. An odd margin is larger at its end."""

    is_fixed = True

    def __init__(self, size: Size) -> None:
        self.usual = self.largest = size

    def place(self, original: Size) -> Placement:
        width, height = self.usual
        gain = min(width / original[0], height / original[1])
        resized = max(1, round(original[0] * gain)), max(1, round(original[1] * gain))
        left, top = (width - resized[0]) // 2, (height - resized[1]) // 2
        box = -left / gain, -top / gain, (width - left) / gain, (height - top) / gain
        view = PictureView(box, self.usual, original)
        return Placement(resized, (0, 0, *resized), view, (left, top))


class _KeepAspect:
    """The whole picture in its own shape, rounded as DETR's processor in Transformers does."""

    is_fixed = False

    def __init__(self, config: ImageConfig, declared: Size) -> None:
        if declared != (VARIABLE, VARIABLE):
            raise BadConfig(
                f"image.fit is keep_aspect, but the input is fixed at {list(declared[::-1])}."
            )
        if not isinstance(config.resize, int) or config.crop:
            raise BadConfig("With keep_aspect, image.resize is the shorter side, and has no crop.")
        self._shorter = config.resize
        self._longer = config.max_side or _LONGEST_ASPECT * config.resize
        self.usual = self.place(_USUAL_PHOTO).resized
        self.largest = self._longer, min(self._shorter, self._longer)

    def place(self, original: Size) -> Placement:
        short, long = sorted(original)
        exact: float = self._shorter
        if long / short * exact > self._longer:
            exact = self._longer * short / long
        if round(exact) != short:
            short, long = max(1, round(exact)), max(1, int(exact * long / short))
        resized = (short, long) if original[0] < original[1] else (long, short)
        view = PictureView((0, 0, *original), resized, original)
        return Placement(resized, (0, 0, *resized), view)


def in_original(crop: Box, resized: Size, original: Size) -> Box:
    (width, height), (left, top, right, bottom) = original, crop
    x, y = width / resized[0], height / resized[1]
    return left * x, top * y, min(right * x, width), min(bottom * y, height)


def _fixed_size(config: ImageConfig, declared: Size) -> Size:
    crop, resize = config.crop, config.resize
    if isinstance(crop, int):
        size = (crop, crop)
    elif crop:
        size = crop[::-1]
    elif VARIABLE not in declared:
        size = declared
    elif isinstance(resize, tuple):
        size = resize[::-1]
    else:
        raise BadConfig(
            "The input's height and width are variable, so set image.crop, or image.fit to "
            "keep_aspect."
        )
    if any(side not in (VARIABLE, chosen) for side, chosen in zip(declared, size, strict=True)):
        raise BadConfig(f"image.crop is {crop}, but the input is {list(declared[::-1])}.")
    return size
