"""The variables of a script's files as one flat list, and the pairing of the two cameras' variables by their names."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from densedisp_edge.calib.formats.fields import FieldError, Fields
from densedisp_edge.errors import InputError

MAX_VARIABLE_COUNT, MAX_DEPTH, MAX_NAME_LENGTH = 4000, 6, 200
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_CAMERA_LETTERS = {"left": "l", "right": "r", "first": "1", "second": "2"}
_SECOND_CAMERA_LETTERS = {"l": "r", "0": "1", "1": "2", "a": "b"}

Value = TypeVar("Value")


def split_words(name: str) -> str:
    """Return `name` as lowercase words with single spaces: "cameraMatrix1_L" gives "camera matrix 1 l"."""
    return " ".join(_WORD.findall(name)).lower()


@dataclass(frozen=True, eq=False)
class Variable:
    """A scalar, a string or an array.

    Attributes:
        name: The keys from the root of the file, joined with dots.
        value: The parsed content.
        source: The path of the file.
        file_label: What distinguishes that path from those of the other files.
    """

    name: str
    value: Any
    source: str
    file_label: str = ""

    @cached_property
    def fields(self) -> Fields:
        """This variable as the only field, for the accessors and their error messages."""
        return Fields({self.name: self.value}, self.source)

    @cached_property
    def words(self) -> str:
        """The words of `name`."""
        return split_words(self.name)

    @cached_property
    def key_words(self) -> str:
        """The words of the last key in `name` that is not a mere wrapper, as `value` is in T.value."""
        return split_words(re.sub(r"\.(values?|vector|matrix)$", "", self.name).rpartition(".")[2])

    @cached_property
    def text(self) -> str:
        """The value as lowercase text."""
        return self.fields.get_text(self.name)

    @cached_property
    def numbers(self) -> np.ndarray:
        """The leading values as float64 [N]. It is empty unless they are finite numbers."""
        try:
            return self.get_numbers()
        except FieldError:
            return np.empty(0)

    @cached_property
    def signature(self) -> str:
        """The file label and the name, spelled so that the two cameras' signatures differ in one character."""
        letters = re.sub(r"[\W_]", "", self.file_label + self.name).lower()
        return re.sub("|".join(_CAMERA_LETTERS), lambda match: _CAMERA_LETTERS[match[0]], letters)

    def get_numbers(self, count: int | None = None) -> np.ndarray:
        """Return the values as `Fields.get_numbers` does."""
        return self.fields.get_numbers(self.name, count=count)

    def matches(self, pattern: str) -> bool:
        """Return whether the regular expression `pattern` occurs in `words`."""
        return re.search(pattern, self.words) is not None


Pair = tuple[Variable, Variable]


def _iterate_leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and all(isinstance(element, Mapping) for element in value):
        # A camera in a list is identified by its own name if that says left or right, and otherwise by its index.
        names = [
            re.findall("left|right", Fields(element, "").get_text("name", "camera_name", "side", "id"))
            for element in value[:16]
        ]
        value = {"".join(name) or str(index): value[index] for index, name in enumerate(names)}
    elif isinstance(value, np.ndarray) and value.ndim > 1 and len(value) == 2 and value[0].size in (4, 5, 8, 9, 14):
        value = {"0": value[0], "1": value[1]}  # the camera matrices or distortion vectors of both cameras
    is_section = (
        isinstance(value, Mapping) and isinstance(value.get("data", {}), Mapping) and value.keys() != set("xyz")
    )
    if (is_section or not keys) and value and len(keys) < MAX_DEPTH:
        for key, child in value.items():
            yield from _iterate_leaves(child, (*keys, str(key)))
    else:
        yield ".".join(keys)[-MAX_NAME_LENGTH:], value


def list_variables(documents: Sequence[Fields]) -> list[Variable]:
    """Flatten `documents`, including their nested sections."""
    paths = [Path(fields.source).absolute() for fields in documents]
    common_path = os.path.commonpath(paths)
    variables = []
    for fields, path in zip(documents, paths, strict=True):
        directory = "" if str(path) == common_path else str(path.parent.relative_to(common_path))
        for name, value in islice(_iterate_leaves(fields.values, ()), MAX_VARIABLE_COUNT + 1):
            stem = "" if name == path.stem or str(path) == common_path else path.stem
            variables.append(Variable(name, value, fields.source, f"{directory} {stem}"))
    if len(variables) > MAX_VARIABLE_COUNT:
        raise InputError(f"A calibration must have at most {MAX_VARIABLE_COUNT} fields. Check the path.")
    return variables


def _identify_camera(variable: Variable) -> str:
    """Return "l", "r" or a digit for the camera that the name, or else the file label, refers to. Otherwise ""."""
    for words in (variable.words, split_words(variable.file_label)):
        for pattern in (r"(l)eft|(r)ight", r"\b([lr])\b", r"\b0?([012])\b"):
            if len(labels := {match[match.lastindex or 0] for match in re.finditer(pattern, words)}) == 1:
                return labels.pop()
    return ""


def find_name_pairs(variables: Sequence[Variable]) -> list[Pair]:
    """Return the pairs whose names differ only in the camera, such as mtxL and mtxR, or cam0.K and cam1.K."""
    by_signature = {variable.signature: variable for variable in variables}
    return [
        (first, second)
        for first in variables
        for index, letter in enumerate(first.signature)
        if letter in _SECOND_CAMERA_LETTERS
        and (
            second := by_signature.get(
                first.signature[:index] + _SECOND_CAMERA_LETTERS[letter] + first.signature[index + 1 :]
            )
        )
    ]


def find_pairs(variables: Sequence[Variable]) -> list[Pair]:
    """Return `find_name_pairs`, or else the only two `variables` if their names identify different cameras."""
    if (pairs := find_name_pairs(variables)) or len(variables) != 2:
        return pairs
    first, second = sorted(variables, key=_identify_camera)
    return [(first, second)] if _SECOND_CAMERA_LETTERS.get(_identify_camera(first)) == _identify_camera(second) else []


def select_unique(candidates: Sequence[Value], convert: Callable[[Value], np.ndarray], subject: str) -> Value:
    """Return the first of `candidates`, which are variables or pairs.

    Raises:
        InputError: `convert` gives different values for them, so that the choice would matter.
    """
    expected = convert(candidates[0])
    for candidate in candidates[1:]:
        if (actual := convert(candidate)).shape != expected.shape or not np.allclose(actual, expected, 1e-4, 1e-5):
            names = [
                "/".join(variable.name for variable in np.ravel(np.array(entry, object)))
                for entry in (candidates[0], candidate)
            ]
            raise InputError(
                f"The fields {names[0]} and {names[1]} give different values for the {subject}. Remove one."
            )
    return candidates[0]
