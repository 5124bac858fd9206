import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from duolane.models.config import PRESETS, ImageConfig
from duolane.models.errors import BadInput, TooLarge
from duolane.models.processing.images import ImageReader
from duolane.models.spec import ModelSpec, TensorSpec
from duolane.server.demo import PHOTO
from tests.pictures import oriented, saved

CAT = Image.open(PHOTO).convert("RGB")
GREY, PALETTE = CAT.convert("L"), CAT.quantize()
SPARE = GREY.point(lambda level: min(level, 254)).convert("P")  # its last colour is not used
SPARE.putpalette([level for i in range(256) for level in (i, 0, 255 - i)])
DEEP_GREY = np.asarray(GREY).astype(np.uint16) * 257
AVIF = saved(CAT.resize((64, 64)), "AVIF", speed=10)
LEFT = (0, 0, CAT.width // 2, CAT.height)


def reader(config, shape=(-1, 3, 224, 224), datatype="FP32", max_pixels=10**8):
    spec = ModelSpec((TensorSpec("x", datatype, shape),), (), 1, "fp32", (), False)
    return ImageReader(config, spec, max_pixels)


def levels(file, **keys):
    """What a model would see, from 0 to 255."""
    return reader(ImageConfig(resize=256, scale=1, **keys)).read(file).inputs["x"]


def planes(image):
    return np.asarray(image, np.float32).transpose(2, 0, 1)[np.newaxis]


def left_half(image, colour):
    painted = image.copy()
    painted.paste(colour, LEFT)
    return painted


def png(width, height, depth, colour_type, rows):
    """Pillow cannot write 16-bit colour, nor a header that lies."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(data) + chunk(b"IEND")


def test_imagenet_means_resize_crop_and_normalise():
    cropped = CAT.resize((384, 256), Image.Resampling.BILINEAR).crop((80, 16, 304, 240))
    expected = (np.asarray(cropped) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    actual = reader(PRESETS["image"]["imagenet"]).read(saved(CAT)).inputs["x"]
    np.testing.assert_allclose(actual[0], expected.transpose(2, 0, 1), atol=1e-5)


@pytest.mark.parametrize("name", ["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"])
@pytest.mark.parametrize(("rounding", "left"), [("even", 82), ("down", 81)])
def test_the_pixels_are_those_of_a_resize_and_then_a_crop(name, rounding, left):
    photo = CAT.resize((454, 300))
    resized = photo.resize((387, 256), Image.Resampling[name.upper()])
    actual = levels(saved(photo, "BMP"), resample=name, crop_rounding=rounding)
    np.testing.assert_array_equal(actual, planes(resized.crop((left, 16, left + 224, 240))))


def test_a_large_jpeg_is_decoded_and_resized_with_no_shortcut():
    file = saved(CAT.resize((4200, 4200), Image.Resampling.NEAREST), "JPEG")
    resized = Image.open(io.BytesIO(file)).resize((256, 256), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(levels(file), planes(resized.crop((16, 16, 240, 240))))


def test_a_thin_strip_is_not_enlarged_as_a_whole():
    strip = Image.new("RGB", (9_000_000, 1), "red")  # which would be 1.8 terabytes
    strip.paste("blue", (4_499_990, 0, 4_500_010, 1))
    np.testing.assert_array_equal(levels(saved(strip, "BMP")).mean(axis=(0, 2, 3)), [0, 0, 255])


@pytest.mark.parametrize(("mean", "channels"), [(0, 3), ((0, 0, 0), 3), ((0,), 1)])
def test_an_input_with_every_axis_open_gets_channels_first(mean, channels):
    images = reader(ImageConfig(crop=8, mean=mean), (-1, -1, -1, -1))
    assert images.read(saved(CAT, "BMP")).inputs["x"].shape == (1, channels, 8, 8)


def test_pillows_conversion_keeps_the_colours_under_transparency():
    clear = CAT.copy()
    clear.putalpha(0)
    np.testing.assert_array_equal(levels(saved(clear), convert="pillow"), levels(saved(CAT)))


def test_layout_channel_order_and_type_follow_the_model():
    config = ImageConfig(scale=1, channel_order="BGR")
    item = reader(config, (1, 4, 6, 3), "UINT8").read(saved(Image.new("RGB", (9, 9), (1, 2, 3))))
    np.testing.assert_array_equal(
        item.inputs["x"], np.full((1, 4, 6, 3), (3, 2, 1), np.uint8), strict=True
    )


EXACT = {
    "opaque alpha": (lambda: saved(CAT.convert("RGBA")), CAT),
    "clear alpha": (lambda: saved(left_half(CAT.convert("RGBA"), 0)), left_half(CAT, "white")),
    "grey alpha": (lambda: saved(left_half(CAT.convert("LA"), 0)), left_half(GREY, 255)),
    "palette": (lambda: saved(PALETTE), PALETTE),
    "clear palette": (
        lambda: saved(left_half(SPARE, 255), transparency=255),
        left_half(SPARE.convert("RGB"), "white"),
    ),
    "1-bit": (lambda: saved(CAT.convert("1")), CAT.convert("1")),
    "16-bit grey": (lambda: saved(Image.fromarray(DEEP_GREY)), GREY),
    "16-bit colour": (
        lambda: png(*CAT.size, 16, 2, (np.asarray(CAT).astype(np.uint16) * 257).astype(">u2")),
        CAT,
    ),
    "lossless WebP": (lambda: saved(CAT, "WEBP", lossless=True, method=0), CAT),
    "BMP": (lambda: saved(CAT, "BMP"), CAT),
    "palette BMP": (lambda: saved(PALETTE, "BMP"), PALETTE),
    "GIF": (lambda: saved(PALETTE, "GIF"), PALETTE),
    "animated GIF": (lambda: saved(PALETTE, "GIF", save_all=True, append_images=[GREY]), PALETTE),
    "TIFF": (lambda: saved(CAT, "TIFF", compression="tiff_lzw"), CAT),
    "BigTIFF": (lambda: saved(CAT, "TIFF", big_tiff=True), CAT),
    "CMYK TIFF": (lambda: saved(CAT.convert("CMYK"), "TIFF"), CAT),
    "16-bit TIFF": (lambda: saved(Image.fromarray(DEEP_GREY.astype(">u2")), "TIFF"), GREY),
    "broken EXIF": (lambda: saved(CAT, exif=b"Exif\0\0nonsense"), CAT),
}
LOSSY = {
    "JPEG": (lambda: saved(CAT, "JPEG", quality=95), CAT),
    "progressive": (lambda: saved(CAT, "JPEG", quality=95, progressive=True), CAT),
    "CMYK": (lambda: saved(CAT.convert("CMYK"), "JPEG", quality=95), CAT),
    "greyscale": (lambda: saved(GREY, "JPEG", quality=95), GREY),
    "a phone's": (lambda: saved(CAT, "MPO", quality=95, save_all=True, append_images=[GREY]), CAT),
    "WebP": (lambda: saved(CAT, "WEBP", quality=95), CAT),
    "AVIF": (lambda: saved(CAT, "AVIF", quality=95, speed=10), CAT),
    "Lab TIFF": (lambda: saved(CAT.convert("LAB"), "TIFF"), CAT),
}


@pytest.mark.parametrize("kind", EXACT | LOSSY)
def test_each_kind_gives_what_the_rgb_picture_gives(kind):
    make, shown = (EXACT | LOSSY)[kind]
    error = np.abs(levels(make()) - levels(saved(shown.convert("RGB"), "BMP"))).mean()
    assert error <= (1.5 if kind in LOSSY else 0)


def test_inks_are_read_through_their_profile():
    """This one says that inks are Lab (50, 0, 0), sRGB's grey 119, unless all four are used."""
    ramp, corners = bytes(range(256)), b"\x80\x80\x80" * 15 + b"\0\x80\x80"
    matrix = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + 4 * ramp + corners + 3 * ramp
    header = (
        struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    )
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    inks = Image.new("CMYK", (9, 9), (200, 30, 0, 10))
    np.testing.assert_allclose(levels(saved(inks, "JPEG", icc_profile=profile)), 119, atol=1)
    plain = levels(saved(inks, "JPEG", icc_profile=profile), convert="pillow")
    np.testing.assert_array_equal(plain, levels(saved(inks, "JPEG")))
    with pytest.raises(BadInput, match="colour profile"):
        levels(saved(inks, "JPEG", icc_profile=profile[:100]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright(kind, orientation):
    upright = np.asarray(CAT.resize((150, 100)))
    # EXIF names the sides of the scene that the first row and the first column show.
    rows = upright[::-1] if orientation in (3, 4, 7, 8) else upright
    rows = rows[:, ::-1] if orientation in (2, 3, 6, 7) else rows
    stored = rows.swapaxes(0, 1) if orientation > 4 else rows
    if orientation in (6, 8):
        assert np.array_equal(stored, np.rot90(upright, 1 if orientation == 6 else -1))
    quality = {} if kind == "TIFF" else {"quality": 98, "speed": 10}
    file = saved(Image.fromarray(stored), kind, exif=oriented(orientation), **quality)
    assert np.abs(levels(file) - levels(saved(Image.fromarray(upright)))).mean() < 2


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_a_fast_resize_gives_nearly_what_a_full_decode_gives(orientation):
    file = saved(CAT.resize((3301, 2201)), "JPEG", exif=oriented(orientation))
    in_full = saved(ImageOps.exif_transpose(Image.open(io.BytesIO(file))), "BMP")
    assert 0 < np.abs(levels(file, fast_resize=True) - levels(in_full)).mean() < 1


@pytest.mark.parametrize(
    "encode",
    [
        lambda file: base64.b64encode(file).decode(),
        lambda file: base64.encodebytes(file).replace(b"\n", b"\r\n"),
        lambda file: base64.urlsafe_b64encode(file).rstrip(b"="),
        lambda file: "data:image/png;base64," + base64.b64encode(file).decode(),
    ],
    ids=["plain", "in lines", "URL-safe", "data URL of the wrong type"],
)
def test_base64_gives_what_the_file_gives(encode):
    file = PHOTO.read_bytes()
    np.testing.assert_array_equal(levels(encode(file)), levels(file))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is HEIC, which is not supported"),
        (AVIF[:100], "AVIF file is damaged"),
        (AVIF[:-99] + bytes(range(99, 0, -1))[:50], "damaged"),
        (saved(CAT.resize((16, 16)), "JPEG2000"), "is JPEG 2000"),
        (saved(GREY, "PDF"), "is PDF"),
        (b'<?xml version="1.0"?>\n<svg width="1"/>', "is SVG"),
        (b"<svg/>", "is SVG"),
        ("data:image/svg+xml;utf8,<svg/>", "is SVG"),
        (base64.b64encode(b"%PDF-1.7").decode(), "is PDF"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isomiso2", "video"),
        (saved(GREY.convert("F"), "TIFF"), "floating-point"),
        (saved(GREY, "TIFF", tiffinfo={50706: b"\1\4\0\0"}), "is DNG"),
        ("https://example.invalid/cat.jpg", "never fetches a URL"),
        ("cat.jpg", "'cat.jpg', and is not an image or valid base64"),
        (b"\xff\xd8\xff", "JPEG file is damaged"),
        (saved(CAT)[:5000], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(file, cause):
    with pytest.raises(BadInput, match=cause):
        levels(file)


def test_a_huge_picture_is_refused_from_its_header():
    with pytest.raises(TooLarge, match="3000x3000"):
        reader(ImageConfig(), max_pixels=10**6).read(png(3000, 3000, 8, 2, []))
    with pytest.raises(TooLarge, match="--max-megapixels"):
        levels(png(2**30, 2**30, 8, 2, []))


def test_a_gif_whose_frame_is_larger_than_it_declares_is_refused():
    file = saved(Image.new("P", (7, 9)), "GIF", disposal=2)
    frame = b",\0\0\0\0\x07\0\x09\0"
    with pytest.raises(TooLarge, match="--max-megapixels"):
        levels(file.replace(frame, frame[:5] + b"\xff" * 4))


def test_a_letterbox_has_grey_margins_with_the_odd_pixel_at_the_end():
    config = PRESETS["image"]["yolo"].model_copy(update={"scale": 1})
    item = reader(config, (1, 3, 8, 8)).read(saved(Image.new("RGB", (16, 6), "white")))
    assert item.inputs["x"][0, 0, :, 0].tolist() == [114, 114, 255, 255, 255, 114, 114, 114]
    assert item.view.box == (0, -4, 16, 12)


def test_opencvs_filter_blends_only_neighbours_however_much_a_picture_shrinks():
    stripes = Image.fromarray(np.tile(np.uint8([0, 200, 100, 0]), (4, 2)))
    config = ImageConfig(resample="opencv_linear", scale=1)
    assert reader(config, (1, 1, 1, 2)).read(saved(stripes)).inputs["x"].tolist() == [
        [[[150, 150]]]
    ]


@pytest.mark.parametrize(
    ("size", "resized"),
    [
        ((640, 480), (1066, 800)),
        ((333, 500), (800, 1201)),
        ((1000, 333), (1333, 444)),
        ((9000, 1), (1333, 1)),
    ],
)
def test_a_picture_that_keeps_its_aspect_stays_within_both_sides(size, resized):
    config = ImageConfig(fit="keep_aspect", resize=800, max_side=1333)
    item = reader(config, (-1, -1, -1, -1)).read(saved(Image.new("RGB", size)))
    assert item.inputs["x"].shape[:1:-1] == resized
