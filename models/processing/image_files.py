"""Recognises the format of a picture that a caller sent, and decodes its base64."""

import binascii
import re

from duolane.models.errors import BadInput

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
HEAD = 512  # bytes that are enough to tell a format by

# The first match wins: a camera's raw file is also a TIFF, which shows only its thumbnail.
_SIGNATURES = {
    "Canon raw": rb"II\*\0.{4}CR|.{4}ftypcrx",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF.{4}WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb".{4}ftyp(?:.{4}){0,6}avi[fs]",
    "HEIC": rb".{4}ftyp(?:he[iv][cxms]|m[is]f1)",
    "MP4 or QuickTime video": rb".{4}ftyp",
    "WebM or Matroska video": rb"\x1a\x45\xdf\xa3",
    "AVI video": rb"RIFF.{4}AVI ",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "SVG": rb"(?:\xef\xbb\xbf)?\s*(?=<).*?<(?:!DOCTYPE )?svg",
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "Photoshop PSD": rb"8BPS",
    "GIMP XCF": rb"gimp xcf",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "DICOM": rb".{128}DICM",
    "ICO": rb"\0\0\x01\0[^\0]\0",
    "Netpbm": rb"P[1-7]\s+[\d#W]",
}
_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in _SIGNATURES.items()}

_URL = re.compile(rb"\s*+(?:[a-z][a-z0-9+.-]{1,15}://|blob:)", re.IGNORECASE)
_DATA_URL = re.compile(rb"\s*+data:([^,]{0,200}),", re.IGNORECASE)
_BASE64 = re.compile(rb"[\sA-Za-z0-9+/_-]{48}")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def format_of(data: bytes) -> str | None:
    head = data[:HEAD]
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(head)), None)


def is_meant_as_image(data: bytes) -> bool:
    """True for unsupported picture formats too, so that `image_file` can name them."""
    return bool(format_of(data) or _DATA_URL.match(data) or _URL.match(data) or _BASE64.match(data))


def image_file(item: bytes | str) -> bytes:
    """The bytes of a file in one of FORMATS, given as they are, in base64 or as a data URL."""
    data = item.encode(errors="replace") if isinstance(item, str) else item
    if isinstance(item, str) or not format_of(data):
        data = from_base64(data)
    found = format_of(data)
    if found not in FORMATS:
        raise unsupported(found or f"of an unknown kind (it starts with {data[:16]!r})")
    return data


def unsupported(kind: str) -> BadInput:
    return BadInput(
        f"The file is {kind}, which is not supported. Send an image: {', '.join(FORMATS)}."
    )


def from_base64(text: bytes | str) -> bytes:
    """Decode strictly, but allow line breaks, the URL-safe alphabet and missing padding."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if _URL.match(data):
        raise BadInput(
            "The server never fetches a URL. Send the image itself: its bytes, or their base64."
        )
    if prefix := _DATA_URL.match(data):
        if not prefix[1].lower().endswith(b"base64"):
            is_svg = b"svg" in prefix[1]
            raise unsupported("SVG") if is_svg else BadInput("A data URL must be in base64.")
        data = data[prefix.end() :]
    digits = data.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise BadInput(
            f"The data starts with {data[:24]!r}, and is not an image or valid base64: {error}."
        ) from error
