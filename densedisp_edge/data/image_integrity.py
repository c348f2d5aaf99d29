"""Detection of truncated and corrupt image files, for which OpenCV returns wrong pixels without an error."""

import io
import re

from densedisp_edge.limits import MAX_PIXELS

JPEG_SIGNATURE, PNG_SIGNATURE = b"\xff\xd8", b"\x89PNG"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
START_OF_SCAN, END_OF_IMAGE, HUFFMAN_TABLE = b"\xff\xda", b"\xff\xd9", b"\xff\xc4"
# Code length counts of the luminance AC table in ITU-T T.81, annex K.
STANDARD_HUFFMAN_COUNTS = bytes([0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125])
MAX_PADDING_BYTES = 8  # USB cameras pad their scans, which libjpeg reports as extraneous bytes
MAX_ZERO_RUN_BYTES = 64
# libjpeg's messages about metadata, and about valid JPEG variants that simplejpeg cannot decode.
HARMLESS_JPEG_MESSAGE = re.compile("JFIF|Adobe|ICC|SOS parameters|precision|subsampling|color conversion")


def _parse_jpeg_header(content: bytes) -> tuple[int, bytes]:
    """Return the offset of the first scan and the Huffman tables before it, skipping any embedded thumbnail."""
    offset, tables = len(JPEG_SIGNATURE), b""
    while (marker := content[offset : offset + 2]).startswith(b"\xff") and marker not in (START_OF_SCAN, b"\xff\xff"):
        end = offset + 2 + int.from_bytes(content[offset + 2 : offset + 4], "big")
        if marker == HUFFMAN_TABLE:
            tables += content[offset:end]
        offset = end
    return offset, tables


def _find_jpeg_corruption(content: bytes) -> str | None:
    import simplejpeg

    start, tables = _parse_jpeg_header(content)
    if (end := content.find(END_OF_IMAGE, start)) < 0:
        return "no end-of-image marker"
    scan = content[start:end].rstrip(b"\0")
    # With the standard tables, zero bytes are valid codes, but of coefficients that no real image has.
    if (STANDARD_HUFFMAN_COUNTS in tables or not tables) and bytes(MAX_ZERO_RUN_BYTES) in scan:
        return "zero-filled JPEG data"
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
        if width * height <= MAX_PIXELS:  # larger images are rejected by the caller
            # The smallest output scale still decodes every Huffman code.
            simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=True)
    except KeyError:  # simplejpeg has no name for 4:4:1 subsampling
        return None
    except ValueError as error:
        extraneous = re.search(r"([0-9]+) extraneous bytes", str(error))
        is_padding = extraneous and int(extraneous[1]) <= MAX_PADDING_BYTES + end - start - len(scan)
        if not is_padding and not HARMLESS_JPEG_MESSAGE.search(str(error)):
            return str(error)
    return None


def _find_tiff_corruption(content: bytes) -> str | None:
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(content))
    except (OSError, ValueError, Image.DecompressionBombError):  # a sample format that OpenCV may support
        return None
    try:
        if image.width * image.height <= MAX_PIXELS:
            image.load()
    except (OSError, ValueError) as error:
        return f"corrupt TIFF data: {error}"
    return None


def find_corruption(content: bytes) -> str | None:
    """Return a description of the corruption in the image file `content`, or None if none is detectable."""
    if content.startswith(JPEG_SIGNATURE):
        return _find_jpeg_corruption(content)
    if content.startswith(TIFF_SIGNATURES):
        return _find_tiff_corruption(content)
    if content.startswith(PNG_SIGNATURE) and b"IEND" not in content:  # libpng verifies the rest by checksum
        return "no IEND chunk"
    return None
