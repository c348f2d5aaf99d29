"""Limits on input sizes, which are checked before any work starts."""

from numbers import Integral

from densedisp_edge.errors import InputError

MAX_IMAGE_DIMENSION = 16384  # the width or height of an image, in pixels
MAX_PIXELS = 40_000_000
MAX_IMAGE_BYTES = 512 << 20
MAX_DISPARITY = 1024
MAX_TRAINING_DISPARITY = 512
MAX_MODEL_BYTES = 256 << 20
MAX_CALIBRATION_BYTES = 128 << 20  # of all files together, after decompression: they may contain rectification maps
MAX_CALIBRATION_MARKUP_BYTES = 512 << 10  # of a text file, without its long lists of numbers
MAX_CALIBRATION_FILES = 64
MIN_BASELINE_M, MAX_BASELINE_M = 0.001, 20  # a baseline outside this range indicates a wrong unit
MAX_VOLUME_BYTES = 8 << 30
MAX_THREADS = 256
MAX_TRIALS = 100_000
MAX_LABELS = 4096
MAX_ITERATIONS = 100_000
MAX_MAGNITUDE = 1e20  # of an MRF's costs: no float32 sum then overflows, even in iterated SGM


def check_size(size: tuple[int, int], subject: str) -> None:
    """Raise InputError, naming `subject`, unless `size` (width, height) is within the limits above."""
    width, height = size
    if min(size) < 1 or max(size) > MAX_IMAGE_DIMENSION or width * height > MAX_PIXELS:
        raise InputError(
            f"{subject} is {width}x{height}. Use 1 to {MAX_IMAGE_DIMENSION} pixels per side, "
            f"and at most {MAX_PIXELS // 10**6} megapixels."
        )


def check_count(value: object, subject: str, minimum: int, maximum: int) -> None:
    """Raise InputError, naming `subject`, unless `value` is an integer from `minimum` to `maximum` inclusive."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(f"{subject} is {value!r}. Use a whole number from {minimum} to {maximum}.")


def check_max_disparity(value: object, limit: int = MAX_DISPARITY) -> None:
    """Raise InputError unless `value` is an integer from 8 to `limit` inclusive."""
    check_count(value, "max_disparity", 8, limit)
