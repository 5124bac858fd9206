"""Pictures that several models read, whole or in parts, and that are decoded only once."""

import threading

from duolane.models.processing.image_decoding import ImageDecoder, Picture
from duolane.models.processing.image_files import image_file
from duolane.models.processing.images import ImageReader
from duolane.models.processing.media import NO_OPTIONS, Box, Options, Prepared
from duolane.models.spec import Tensors

BYTES_A_PIXEL = 4  # as Pillow keeps RGB


class Original:
    """A caller's picture. It is decoded at its full size, by whichever thread needs it first."""

    def __init__(self, item: bytes | str) -> None:
        self._item = item
        self._lock = threading.Lock()
        self._decoded: dict[bool, Picture] = {}  # models may differ in how they treat transparency
        self.size_bytes = 0

    def picture(self, decoder: ImageDecoder) -> Picture:
        with self._lock:
            if decoder.is_viewer not in self._decoded:
                picture = decoder.decode(image_file(self._item), lambda size: size)
                self._decoded[decoder.is_viewer] = picture
                self.size_bytes += BYTES_A_PIXEL * picture.image.width * picture.image.height
            return self._decoded[decoder.is_viewer]


class Crop:
    """A part of a picture or, without a `box`, all of it."""

    def __init__(self, original: Original, box: Box | None = None) -> None:
        self.original = original
        self._box = box

    def picture(self, decoder: ImageDecoder) -> Picture:
        """The box is rounded to pixels, and keeps at least one of the picture's."""
        whole = self.original.picture(decoder)
        if self._box is None:
            return whole
        (width, height), (left, top, right, bottom) = whole.original, map(round, self._box)
        left, top = min(max(left, 0), width - 1), min(max(top, 0), height - 1)
        right, bottom = min(max(right, left + 1), width), min(max(bottom, top + 1), height)
        image = whole.image.crop((left, top, right, bottom))
        return Picture(image, image.size, 1, (0, 0))

    def in_original(self, box: list[float]) -> list[float]:
        """A box that was found in this crop, in pixels of the whole picture."""
        if self._box is None:
            return box
        corner = [max(round(side), 0) for side in self._box[:2]]
        return [round(side + shift, 2) for side, shift in zip(box, 2 * corner, strict=True)]


class CropReader:
    """Reads a Crop as the model's own reader would read a file of it."""

    def __init__(self, images: ImageReader, noun: str) -> None:
        self._images = images
        self.noun = noun
        self.most_items = images.most_items

    def read(self, item: Crop, options: Options = NO_OPTIONS) -> Prepared:
        return self._images.prepare(item.picture(self._images.decoder))

    def blank(self) -> Tensors | None:
        return self._images.blank()
