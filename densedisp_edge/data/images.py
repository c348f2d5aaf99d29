"""Reading, validating, converting and writing images."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from densedisp_edge.data.image_integrity import TIFF_SIGNATURES, find_corruption
from densedisp_edge.data.orientation import apply_orientation, parse_orientation
from densedisp_edge.errors import InputError
from densedisp_edge.files import write_atomically
from densedisp_edge.limits import MAX_IMAGE_BYTES, MAX_PIXELS, check_size

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".dib", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
    *(".pam", ".pbm", ".pgm", ".pnm", ".ppm"),
}
PAIR_NAMES = ("The left image", "the right image")


class DecodedImage(NamedTuple):
    """An image's pixels, with the file's bit depth and channels, and the EXIF orientation applied to them."""

    pixels: np.ndarray
    orientation: int


def decode_image_file(path: Path) -> DecodedImage:
    """Decode the image at `path` and apply its EXIF orientation.

    Raises:
        InputError: The file is missing, too large, not an image, truncated or detectably corrupt.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise InputError(f"{path} is over {MAX_IMAGE_BYTES >> 20} MB, too large to be an image. Check the path.")
    content = path.read_bytes()
    corruption = find_corruption(content)
    try:
        pixels = None if corruption else cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in str(error):
            raise InputError(f"{path} declares over {MAX_PIXELS // 10**6} megapixels. Resize it.") from error
        pixels = None
    if pixels is None:
        raise InputError(
            f"{path} is not an image, or is truncated or corrupt{f' ({corruption})' if corruption else ''}. "
            "Replace it with an intact PNG, JPEG, TIFF, BMP or PNM file."
        )
    orientation = parse_orientation(content)
    # With IMREAD_UNCHANGED, only OpenCV's TIFF decoder applies the orientation.
    is_oriented = content.startswith(TIFF_SIGNATURES)
    return DecodedImage(pixels if is_oriented else apply_orientation(pixels, orientation), orientation)


def read_raw_image(path: Path) -> np.ndarray:
    """Return the pixels from `decode_image_file`, with the file's bit depth and channels."""
    return decode_image_file(path).pixels


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write `pixels` atomically, in the format that the suffix of `path` selects."""
    write_atomically(path, cv2.imencode(path.suffix, pixels)[1].tobytes())


def get_natural_sort_key(path: Path) -> tuple[list[int | str], str]:
    """Return a case-insensitive sort key that orders frame2 before frame10."""
    parts = re.split(r"([0-9]+)", str(path).lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` in natural order, without hidden entries and macOS archive metadata."""
    entries = (path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=get_natural_sort_key)


def list_files(directory: Path, suffixes: set[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the paths from `list_entries` whose lowercase suffix is in `suffixes`."""
    return [path for path in list_entries(directory) if path.suffix.lower() in suffixes]


def check_image_layout(image: Any, name: str) -> None:
    """Raise InputError, naming `name`, unless `image` is uint8 or uint16 gray, BGR or BGRA within the size limits."""
    if image.dtype not in (np.uint8, np.uint16):
        raise InputError(f"{name} has dtype {image.dtype}. Convert it to uint8 or uint16.")
    if len(image.shape) not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"{name} has shape {image.shape}. Give grayscale [H,W], BGR [H,W,3] or BGRA [H,W,4].")
    check_size((image.shape[1], image.shape[0]), name)


def validate_pair(
    left: Any, right: Any, names: tuple[str, str] = PAIR_NAMES, array_types: tuple[type, ...] = (np.ndarray,)
) -> tuple[int, int]:
    """Check that `left` and `right` are images of one size, and return their width and height.

    Args:
        left, right: The objects to check.
        names: What an error message calls each of them.
        array_types: The accepted array types.

    Raises:
        InputError: A type or layout is not supported, or the sizes differ.
    """
    for image, name in zip((left, right), names, strict=True):
        if not isinstance(image, array_types):
            hint = " cv2.imread gives None for a file that it cannot read." if image is None else ""
            raise InputError(f"{name} is {type(image).__name__}, not a NumPy array.{hint}")
        check_image_layout(image, name)
    if left.shape[:2] != right.shape[:2]:
        raise InputError(
            f"{names[0]} is {left.shape[1]}x{left.shape[0]} but {names[1]} is {right.shape[1]}x{right.shape[0]}. "
            "Give two rectified views of the same size."
        )
    return left.shape[1], left.shape[0]


def get_bit_depth_sampling(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return how to estimate the sensor bit depth of a uint16 image of `shape`. The CPU and the GPU both use this.

    Returns:
        The stride of the sampling grid, and the number of largest samples to ignore as hot pixels.
    """
    channel_count = min(math.prod(shape[2:]), 3)
    step = 1 + int((shape[0] * shape[1] * channel_count) ** 0.5) // 256
    return step, (math.ceil(shape[0] / step) * math.ceil(shape[1] / step) * channel_count - 1) // 1000


def _estimate_bit_depth(image: np.ndarray) -> int:
    """Return the number of bits, at least 8, that the color channels use apart from hot pixels."""
    if image.dtype == np.uint8:
        return 8
    step, outlier_count = get_bit_depth_sampling(image.shape)
    samples = np.atleast_3d(image)[::step, ::step, :3]
    return max(int(np.partition(samples, -1 - outlier_count, axis=None)[-1 - outlier_count]).bit_length(), 8)


def _convert_to_bgr8(image: np.ndarray, bit_depth: int) -> np.ndarray:
    if image.dtype == np.uint16:
        image = cv2.convertScaleAbs(image, alpha=255 / (2**bit_depth - 1))
    if image.shape[2:] != (3,):
        image = cv2.cvtColor(image, cv2.COLOR_BGRA2BGR if image.shape[2:] == (4,) else cv2.COLOR_GRAY2BGR)
    return np.ascontiguousarray(image)


def convert_pair_to_bgr8(left: Any, right: Any, names: tuple[str, str] = PAIR_NAMES) -> tuple[np.ndarray, np.ndarray]:
    """Apply `validate_pair`, and convert both images to contiguous uint8 BGR [H,W,3].

    A uint16 pair is scaled by the bit depth that it uses, so data from 10-bit and 12-bit sensors keeps its contrast.
    """
    validate_pair(left, right, names)
    bit_depth = max(_estimate_bit_depth(left), _estimate_bit_depth(right))
    return _convert_to_bgr8(left, bit_depth), _convert_to_bgr8(right, bit_depth)


def read_image(path: Path) -> np.ndarray:
    """Read the image at `path` as uint8 BGR [H,W,3]. Raise InputError if it is invalid."""
    check_image_layout(pixels := read_raw_image(path), str(path))
    return _convert_to_bgr8(pixels, _estimate_bit_depth(pixels))


def read_pair(left: Path, right: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read two images of one size as uint8 BGR [H,W,3]. Raise InputError if they are invalid."""
    return convert_pair_to_bgr8(read_raw_image(left), read_raw_image(right), (str(left), str(right)))
