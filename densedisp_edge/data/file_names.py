"""Parsing of the camera label, frame identifier and capture time in an image's file name."""

import calendar
import re
import unicodedata
from pathlib import Path

NANOSECONDS_PER_SECOND = 10**9

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_VIEW_WORD = re.compile(r"left|(?<![bp])right")  # not "bright" or "upright"
_VIEW_LETTER = re.compile(r"(?:(?<![^\W\d_])|(?<=img)|(?<=image)|(?<=frame)|(?<=cam))[lr](?![^\W\d_])")
_DISPARITY_LABEL = re.compile(r"disparity|disp|(?!^d$)(?<![^\W\d_])d(?![^\W\d_])")
_CAMERA_NUMBER = re.compile(r"(?:camera|cam|device|dev|sensor)[ _-]?([0-9]{1,2})(?![0-9])")
_LEADING_ZEROS = re.compile(r"(?<![0-9])(?<![0-9]\.)0+(?=[0-9])")
_TOKEN = re.compile(r"[0-9]+|[^0-9\s_.-]+")
# One or two digits after the seconds are a counter, unless a decimal point follows a Unix time.
_DATE_TIME = re.compile(
    r"(?<![0-9])(20[0-9]{2})[_.-]?(0[1-9]|1[0-2])[_.-]?([0-3][0-9])[ _.tT-]?"
    r"([0-2][0-9])[_.:h-]?([0-5][0-9])[_.:m-]?([0-5][0-9])(?:[_.,:-]?([0-9]{3,9}))?"
)
_UNIX_TIME = re.compile(
    r"(?<![0-9])([12][0-9]{9})(?:([0-9]{3}|[0-9]{6}|[0-9]{9})|\.([0-9]{1,9})|[_-]([0-9]{3,9}))?(?![0-9])"
)
_DECIMAL_SECONDS = re.compile(r"(?<![0-9.])([0-9]+)\.([0-9]{3,9})(?![0-9])")
_CLOCK_TICKS = re.compile(r"[1-9][0-9]{8,}")


def normalize_name(name: str) -> str:
    """Return `name` in lowercase NFC, with a space at each camelCase boundary."""
    return _CAMEL_CASE_BOUNDARY.sub(" ", unicodedata.normalize("NFC", name)).lower()


def parse_view_index(name: str) -> int | None:
    """Return 0 if `name` has a left label, 1 if it has a right label, and None if it has neither or both."""
    name = normalize_name(name)
    initials = {label[0] for label in _VIEW_WORD.findall(name) or _VIEW_LETTER.findall(name)}
    return "lr".index(initials.pop()) if len(initials) == 1 else None


def parse_camera_number(name: str) -> int | None:
    """Return N of a label such as camN or deviceN in `name`, or None if there is none."""
    match = _CAMERA_NUMBER.search(normalize_name(name))
    return int(match[1]) if match else None


def get_frame_tokens(path: Path, strip_camera_number: bool = False) -> tuple[str, ...]:
    """Return the words and numbers of the stem, without view labels, separators and leading zeros."""
    name = normalize_name(path.stem)
    if strip_camera_number:
        name = _CAMERA_NUMBER.sub(" ", name, count=1)
    for label in (_VIEW_WORD, _VIEW_LETTER, _DISPARITY_LABEL):
        name = label.sub(" ", name)
    return tuple(_TOKEN.findall(_LEADING_ZEROS.sub("", name)))


def _convert_to_nanoseconds(seconds: int | str, fraction_digits: str | None) -> int:
    return int(seconds) * NANOSECONDS_PER_SECOND + int((fraction_digits or "").ljust(9, "0"))


def parse_timestamp_ns(path: Path) -> int | None:
    """Return the capture time in the stem: a date and time, a Unix time, decimal seconds, or nanosecond ticks."""
    stem = path.stem
    if match := _DATE_TIME.search(stem):
        return _convert_to_nanoseconds(calendar.timegm(tuple(map(int, match.groups()[:6]))), match[7])
    if match := _UNIX_TIME.search(stem):
        # In SECONDS_NANOSECONDS, as ROS nodes write it, the second field may lack its leading zeros.
        field = match[4].zfill(9) if match[4] and len(match[4]) > 6 else match[4]
        return _convert_to_nanoseconds(match[1], match[2] or match[3] or field)
    if match := _DECIMAL_SECONDS.search(stem):
        return _convert_to_nanoseconds(match[1], match[2])
    ticks = _CLOCK_TICKS.findall(stem)
    return int(ticks[-1]) if ticks else None
