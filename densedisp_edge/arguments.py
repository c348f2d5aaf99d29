"""Conversion of the public API's arguments. Each function raises InputError that names the parameter."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from densedisp_edge.errors import InputError
from densedisp_edge.limits import check_size
from densedisp_edge.units import parse_size


def to_number(value: Any, name: str, parse_text: Callable[[str], float] = float) -> float:
    """Return `value` as a finite float. `parse_text` converts a string, which may have a unit."""
    with suppress(TypeError, ValueError, OverflowError):
        number = parse_text(value) if isinstance(value, str) else float(value)
        if math.isfinite(number) and not isinstance(value, bool):
            return number
    raise InputError(f"{name} must be a finite number, got {value!r}.")


def to_positive_number(value: Any, name: str, parse_text: Callable[[str], float] = float) -> float:
    """Return `value` as a finite float greater than zero. `parse_text` is as in `to_number`."""
    if (number := to_number(value, name, parse_text)) <= 0:
        raise InputError(f"{name} must be positive, got {value!r}.")
    return number


def to_number_pair(value: Any, name: str) -> tuple[float, float]:
    """Return an ordered iterable of two numbers as two finite floats."""
    with suppress(TypeError, ValueError):
        if not isinstance(value, str | bytes | set | Mapping):
            first, second = (to_number(element, name) for element in value)
            return first, second
    raise InputError(f"{name} must be two finite numbers, got {value!r}.")


def to_size(value: Any, name: str) -> tuple[int, int]:
    """Return (width, height) from two integers or a string such as "640x480"."""
    width, height = parse_size(value) if isinstance(value, str) else to_number_pair(value, name)
    if width % 1 or height % 1:
        raise InputError(f"{name} must be an integer width and height, got {value!r}.")
    check_size(size := (int(width), int(height)), name)
    return size


def to_text(value: Any, name: str) -> str:
    """Return `value`, which must be a string."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, got {value!r}.")
    return value


def to_path(value: Any, name: str) -> Path:
    """Return a string, bytes or path-like `value` as a Path, with a leading ~ expanded."""
    if not isinstance(value, str | bytes | os.PathLike) or "\0" in os.fsdecode(value):
        raise InputError(f"{name} must be a path, got {value!r}.")
    return Path(os.path.expanduser(os.fsdecode(value)))  # noqa: PTH111  (Path.expanduser raises for an unknown user)


def to_list(value: Any) -> list[Any]:
    """Return the elements of an iterable, or else `value` as the only element. A string counts as one value."""
    with suppress(TypeError):  # a zero-dimensional array is an Iterable, but raises when iterated
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            return list(value)
    return [value]
