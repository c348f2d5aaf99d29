"""The named fields of a parsed calibration file, with typed accessors whose errors name the file and the field."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from densedisp_edge.calib.camera_model import is_rotation
from densedisp_edge.calib.lens import Size
from densedisp_edge.errors import InputError
from densedisp_edge.limits import check_size

MAX_TOKENS_PER_FIELD = 64
MAX_MAGNITUDE = 1e100  # larger numbers count as infinite, because their products overflow
# A comma separates numbers only before a space, so that a decimal comma is an error.
_TOKEN = re.compile(r"(?:[^\s\[\]();,]|,(?![\s\[]|$))+")


class FieldError(InputError):
    """A field of a calibration file is missing or invalid. The message names the file and the field."""


def _normalize_name(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


def _iterate_tokens(value: object, depth: int = 0) -> Iterator[str]:
    """Flatten a scalar, an array, a nested list, or a mapping with the key `data` or the keys x, y and z.

    The depth limits stop recursive YAML aliases.
    """
    if isinstance(value, Mapping):
        content = [value[axis] for axis in "xyz"] if value.keys() == set("xyz") else value.get("data", "<mapping>")
        yield from _iterate_tokens(content, depth + 1) if depth < 2 else ["<mapping>"]
    elif isinstance(value, np.ndarray):
        yield from (str(element) for element in value.flat[:MAX_TOKENS_PER_FIELD].tolist())
    elif not isinstance(value, list):
        yield from (match[0] for match in _TOKEN.finditer(str(value)))
    elif depth < 4:
        for element in value[:MAX_TOKENS_PER_FIELD]:
            yield from _iterate_tokens(element, depth + 1)
    else:
        yield "<list>"


def is_rigid_transform(numbers: np.ndarray) -> bool:
    """Return whether `numbers` [N] is a row-major 4x4 matrix of a rotation and a translation."""
    return len(numbers) == 16 and np.allclose(numbers[12:], (0, 0, 0, 1)) and is_rotation(numbers.reshape(4, 4)[:3, :3])


class Fields:
    """The fields of a calibration file, or of one of its sections.

    Names match regardless of case, underscores and spaces. An accessor takes alternative `names` and uses the first
    that is present. It raises `FieldError` if the field is invalid, or if it is missing and there is no default.

    Attributes:
        values: The parsed content. Its leaves are strings, numbers and arrays.
        source: The path of the file, for error messages.
    """

    def __init__(self, values: Mapping[Any, Any], source: str, section_prefix: str = "") -> None:
        self.values, self.source, self._section_prefix = values, source, section_prefix
        self._keys = {_normalize_name(key): key for key in values}

    def _find_key(self, names: tuple[str, ...]) -> str | None:
        """Return the first of `names` that is present, as the file spells it."""
        return next((self._keys[name] for name in map(_normalize_name, names) if name in self._keys), None)

    def _get_value(self, names: tuple[str, ...]) -> Any:
        if (key := self._find_key(names)) is None:
            raise FieldError(f"{self.source}: Field {self._section_prefix}{names[0]} is missing.")
        return self.values[key]

    def create_error(self, names: tuple[str, ...], requirement: str, hint: str = "") -> FieldError:
        """Return an error that names the file, the field, the `requirement` that it violates, and its value."""
        return FieldError(
            f"{self.source}: Field {self._section_prefix}{self._find_key(names) or names[0]} must {requirement}, "
            f"got {self.get_text(*names)[:200]!r}. {hint}".rstrip()
        )

    def contains(self, *names: str) -> bool:
        """Return whether any of `names` is present."""
        return self._find_key(names) is not None

    def get_section(self, name: str) -> "Fields":
        """Return the fields of the mapping or INI section `name`."""
        if not isinstance(value := self._get_value((name,)), Mapping):
            raise self.create_error((name,), "be a mapping")
        return Fields(value, self.source, f"{self._section_prefix}{name}.")

    def get_list(self, name: str) -> list[Any]:
        """Return the elements of the list `name`."""
        if not isinstance(value := self._get_value((name,)), list):
            raise self.create_error((name,), "be a list")
        return value

    def create_section(self, name: str, value: object) -> "Fields":
        """Return the fields of `value`, a mapping within these fields that error messages call `name`."""
        return Fields({name: value}, self.source, self._section_prefix).get_section(name)

    def get_sections(self, name: str) -> list["Fields"]:
        """Return the fields of each mapping in the list `name`."""
        return [self.create_section(f"{name}[{index}]", value) for index, value in enumerate(self.get_list(name))]

    def get_dotted_section(self, name: str) -> "Fields":
        """Return the fields whose names start with `name` and a dot, without that prefix."""
        prefix = f"{name.lower()}."
        values = {key[len(prefix) :]: value for key, value in self.values.items() if key.lower().startswith(prefix)}
        return self.create_section(name, values)

    def get_text(self, *names: str, default: str = "") -> str:
        """Return a field as lowercase text, or `default` if it is missing."""
        return (
            " ".join(islice(_iterate_tokens(self._get_value(names)), MAX_TOKENS_PER_FIELD)).strip('"').lower()
            if self.contains(*names)
            else default
        )

    def get_choice(self, choices: Mapping[str, Any], *names: str, default: str = "") -> Any:
        """Return the value in `choices` for the text of a field, which is required if `default` is empty."""
        if (text := self.get_text(*names, default=default)) not in choices:
            raise self.create_error(names, f"be one of {', '.join(choices)}", "No other is supported.")
        return choices[text]

    def get_numbers(self, *names: str, count: int | None = None) -> np.ndarray:
        """Return a field as finite float64 [N]. If `count` is not None, N must equal it."""
        tokens = list(islice(_iterate_tokens(self._get_value(names)), MAX_TOKENS_PER_FIELD))
        try:
            numbers = np.array(tokens, float)
        except ValueError as error:
            raise self.create_error(names, "contain only numbers") from error
        if not (np.abs(numbers) < MAX_MAGNITUDE).all():
            raise self.create_error(names, "contain only finite numbers")
        if count is not None and len(numbers) != count:
            raise self.create_error(names, f"have length {count}, not {len(numbers)}")
        return numbers

    def get_matrix(self, shape: tuple[int, int], *names: str) -> np.ndarray:
        """Return a field in row-major order as a float64 matrix of `shape`."""
        return self.get_numbers(*names, count=shape[0] * shape[1]).reshape(shape)

    def get_transform(self, *names: str) -> np.ndarray:
        """Return a rigid transform, which is stored as [3,4] or [4,4], as float64 [4,4]."""
        numbers = self.get_numbers(*names)
        transform = np.append(numbers, (0, 0, 0, 1)) if len(numbers) == 12 else numbers
        if not is_rigid_transform(transform):
            raise self.create_error(names, "be a 3x4 or 4x4 matrix of a rotation and a translation")
        return transform.reshape(4, 4)

    def get_number(self, *names: str, default: float | None = None) -> float:
        """Return a field that contains one number, or `default` if it is missing."""
        return float(self.get_numbers(*names, count=1)[0]) if default is None or self.contains(*names) else default

    def get_size(self, *names: str) -> Size | None:
        """Return the image size from a field of two numbers, or else from width and height fields, or else None."""
        if self.contains(*names):
            width, height = self.get_numbers(*names, count=2)
        elif self.contains("image_width", "width"):
            width, height = self.get_number("image_width", "width"), self.get_number("image_height", "height")
        else:
            return None
        check_size(size := (int(width), int(height)), "The image size")
        return size


def get_common_size(first: Fields, second: Fields, *names: str) -> Size | None:
    """Return the image size that both cameras state, in the fields that `Fields.get_size` reads for `names`."""
    if (size := first.get_size(*names)) != second.get_size(*names):
        raise InputError(f"The cameras' image sizes must be equal, got {size} and {second.get_size(*names)}.")
    return size
