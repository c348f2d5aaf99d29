"""Recognition of the image size and of the unit of length among a script's variables."""

import math
import re
from collections.abc import Sequence

from densedisp_edge.calib.formats.generic.variables import Variable
from densedisp_edge.calib.lens import Size
from densedisp_edge.errors import InputError
from densedisp_edge.limits import check_size
from densedisp_edge.units import METERS_PER_UNIT, parse_length_unit, parse_size

BASELINE_TOLERANCE = 0.01  # small enough that squares of 25 mm are not taken for inches
UNIT_SPELLINGS = {
    "mm": "mm|millimet(er|re)s?",
    "cm": "cm|centimet(er|re)s?",
    "m": "m|met(er|re)s?",
    "in": "in|inch(es)?",
}
# Patterns for `Variable.matches`.
UNIT_NAME = r"\bunits?\b"
SIZE_NAME = r"size|resolution|shape|\b(dims?|dimensions?|res|wh|hw)\b"
WIDTH_NAME, HEIGHT_NAME = r"width|\b(w|cols|nx)\b", r"height|\b(h|rows|ny)\b"
TARGET_NAME = r"board|pattern|square|chess|checker|grid|marker|target|corner|aruco"
OTHER_SIZE_NAME = rf"{TARGET_NAME}|sensor|pixel size|\broi|window|block|new|\brect|\bmap|mount|\b(mm|cm|m)\b"
OTHER_UNIT_NAME = rf"{TARGET_NAME}|angle|rot|focal|pixel|depth|err|time|baseline"
MIN_IMAGE_SIDE = 16  # smaller values count corners or cells


def _read_sides(variable: Variable) -> tuple[float, ...]:
    if re.fullmatch(r"\d+ ?x ?\d+", variable.text):
        return parse_size(variable.text)
    sides = variable.numbers.tolist()
    return tuple(sides[:2] if sides[2:] in ([1], [3], [4]) else sides)  # an array's shape ends with its channel count


def find_size(variables: Sequence[Variable]) -> Size | None:
    """Return the stated image size, whose sides may be in either order, or None."""
    sizes, widths, heights = [], [], []
    for variable in variables:
        sides = () if variable.matches(OTHER_SIZE_NAME) else _read_sides(variable)
        if sides and all(side >= MIN_IMAGE_SIDE and side % 1 == 0 for side in sides):
            if len(sides) == 2 and variable.matches(SIZE_NAME):
                sizes.append((int(sides[0]), int(sides[1])))
            elif len(sides) == 1 and variable.matches(WIDTH_NAME):
                widths.append(int(sides[0]))
            elif len(sides) == 1 and variable.matches(HEIGHT_NAME):
                heights.append(int(sides[0]))
    sizes = [(width, height) for width in set(widths) for height in set(heights)] + sizes
    if len({tuple(sorted(size)) for size in sizes}) > 1:
        raise InputError(f"The stated image sizes must be equal, got {sorted(set(sizes))[:4]}. Remove the wrong ones.")
    if sizes:
        check_size(sizes[0], "The image size")
    return sizes[0] if sizes else None


def _find_unit(pattern: str, text: str) -> float | None:
    """Return the meters per unit for the unit whose spelling matches `pattern`, in which {} stands for it."""
    return next(
        (
            METERS_PER_UNIT[unit]
            for unit, spelling in UNIT_SPELLINGS.items()
            if re.search(pattern.format(spelling), text)
        ),
        None,
    )


def _collect_stated_units(variables: Sequence[Variable], length: float, unit: str | None) -> dict[str, float]:
    """Return the meters per unit that each variable states, or if `unit` is None implies, as baseline_mm does."""
    stated = {}
    for variable in variables:
        if variable.matches(UNIT_NAME) and not variable.matches(OTHER_UNIT_NAME):
            try:
                stated[variable.name] = _find_unit("^({})$", variable.text) or parse_length_unit(variable.text)
            except InputError:
                if unit is None:
                    raise variable.fields.create_error(
                        (variable.name,), "be mm, cm, m or in", "Pass --unit (unit= in Python)."
                    ) from None
        elif (
            unit is None
            and variable.matches("baseline")
            and len(variable.numbers) == 1
            and (scale := _find_unit(" ({})$", variable.words))
        ):
            baseline_m = abs(variable.numbers[0]) * scale
            for meters in METERS_PER_UNIT.values():
                if math.isclose(length * meters, baseline_m, rel_tol=BASELINE_TOLERANCE):
                    stated[variable.name] = meters
    return stated


def find_meters_per_unit(
    variables: Sequence[Variable], translation_words: str, length: float, unit: str | None
) -> float:
    """Return the scale of the translation. It is never guessed from the translation's magnitude.

    Args:
        variables: All variables of the files.
        translation_words: The words in the name of the translation, such as "t mm".
        length: The length of the translation, in its own unit.
        unit: The caller's unit, which applies if the files state none.
    """
    stated = _collect_stated_units(variables, length, unit)
    if suffix_scale := _find_unit(" ({})$", translation_words):
        stated[translation_words] = suffix_scale
    if len(set(stated.values())) > 1 and unit is None:
        raise InputError(f"The fields {', '.join(stated)} state different units. Pass --unit (unit= in Python).")
    if len(set(stated.values())) == 1:
        return next(iter(stated.values()))
    if unit is None:
        raise InputError(
            f"The baseline is {length:.4g}, but the field unit is missing. Pass --unit mm, cm, m or in (unit= in "
            "Python), or the side of a square, such as 25mm, if the translation is in squares."
        )
    return parse_length_unit(unit)
