import io

import numpy as np
import pytest
from PIL import Image

from duolane.models.config import IMAGE_PRESETS, ImageConfig
from duolane.models.errors import TooLarge
from duolane.models.processing.images import ImageReader
from duolane.models.spec import ModelSpec, TensorSpec
from duolane.server.demo import PHOTO

CAT = Image.open(PHOTO)


def reader(config, shape=(-1, 3, 224, 224), datatype="FP32", max_pixels=10**8):
    spec = ModelSpec((TensorSpec("x", datatype, shape),), (), 1, "fp32", False, False)
    return ImageReader(config, spec, max_pixels)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_imagenet_means_resize_crop_and_normalise():
    cropped = CAT.resize((384, 256), Image.Resampling.BILINEAR).crop((80, 16, 304, 240))
    expected = (np.asarray(cropped) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    actual = reader(IMAGE_PRESETS["imagenet"]).read([saved(CAT)])["x"]
    np.testing.assert_allclose(actual[0], expected.transpose(2, 0, 1), atol=0.02)


def test_layout_channel_order_and_type_follow_the_model():
    config = ImageConfig(scale=1, channel_order="BGR")
    pixels = reader(config, (1, 4, 6, 3), "UINT8").read(
        [saved(Image.new("RGB", (9, 9), (1, 2, 3)))]
    )
    np.testing.assert_array_equal(
        pixels["x"], np.full((1, 4, 6, 3), (3, 2, 1), np.uint8), strict=True
    )


def test_a_picture_taken_sideways_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = saved(CAT.transpose(Image.Transpose.ROTATE_90), exif=exif)
    turned, upright = reader(IMAGE_PRESETS["imagenet"]).read([sideways, saved(CAT)])["x"]
    np.testing.assert_array_equal(turned, upright)


def test_a_huge_picture_is_refused_from_its_header():
    header = saved(Image.new("1", (3000, 3000)))[:100]
    with pytest.raises(TooLarge, match="3000x3000"):
        reader(ImageConfig(), max_pixels=10**6).read([header])
