"""Parsing of the lengths, image sizes and durations that users write. Each parser raises InputError."""

import re

from densedisp_edge.errors import InputError
from densedisp_edge.limits import check_size

METERS_PER_UNIT = {"mm": 0.001, "cm": 0.01, "m": 1.0, "in": 0.0254}


def parse_length(text: str) -> float:
    """Convert a positive length with a unit, such as "25mm", to meters."""
    match = re.fullmatch(rf"\s*([0-9]{{0,9}}\.?[0-9]{{1,9}})\s*({'|'.join(METERS_PER_UNIT)})\s*", text.lower())
    if match is None or not float(match[1]):
        raise InputError(f"'{text}' is not a length. Write a positive number with its unit, such as 25mm or 0.5m.")
    return float(match[1]) * METERS_PER_UNIT[match[2]]


def parse_meters(text: str) -> float:
    """Convert a positive length to meters. A number without a unit is in meters."""
    return parse_length(f"{text}m" if text.strip()[-1:].isdigit() else text)


def parse_length_unit(unit: str) -> float:
    """Return the meters per `unit`: a unit's name, or a length for files that measure in squares of the target."""
    try:
        return METERS_PER_UNIT.get(unit.strip().lower()) or parse_length(unit)
    except InputError:
        raise InputError(
            f"unit must be one of {', '.join(METERS_PER_UNIT)}, or a length such as 25mm for a file that measures in "
            f"squares, got {unit!r}."
        ) from None


def parse_size(text: str) -> tuple[int, int]:
    """Convert a size such as "640x480" to (width, height), within the limits on image size."""
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*[x\u00d7]\s*([0-9]{1,9})\s*", text, re.IGNORECASE)):
        raise InputError(f"'{text}' is not a size. Write width x height, such as 640x480.")
    check_size(size := (int(match[1]), int(match[2])), "size")
    return size


def format_size(size: tuple[int, int]) -> str:
    """Convert (width, height) to text such as "640x480"."""
    return f"{size[0]}x{size[1]}"


def parse_milliseconds(text: str) -> float:
    """Convert a positive duration in ms or s, such as "15ms", to milliseconds."""
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(ms|s)\s*", text, re.IGNORECASE)
    if match is None or float(match[1]) == 0:
        raise InputError(f"'{text}' is not a duration. Write a positive number with its unit, such as 15ms.")
    return float(match[1]) * (1000 if match[2].lower() == "s" else 1)


def parse_seconds(text: str) -> float:
    """Convert a positive duration to seconds. A number without a unit is in seconds."""
    return parse_milliseconds(f"{text}s" if text.strip()[-1:].isdigit() else text) / 1000
