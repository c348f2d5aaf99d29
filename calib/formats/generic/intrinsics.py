"""Recognition of the two lenses among a script's variables."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from densedisp_edge.calib.formats.generic.variables import Variable, find_pairs, select_unique
from densedisp_edge.calib.formats.lenses import LENS_MODELS, PINHOLE_COEFFICIENTS, create_lens, order_coefficients
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Lens
from densedisp_edge.calib.projections import OMNI
from densedisp_edge.errors import InputError

MIN_FOCAL_PX = 2  # distinguishes a camera matrix from an identity rotation
MAX_FOCAL_MISMATCH = 0.1  # between fx and fy, as a fraction
# Patterns for `Variable.matches`.
MATRIX_NAME = r"camera ?mat|intrinsic|mtx|(^| )[km]( ?[012lr]| left| right)?$"
DISTORTION_NAME = r"dist(?!ance)|coef|\b(d[lr]?s?|[lr]d|dc|kc)\b"
# Not the raw camera's parameters. In Bouguet's toolbox, est_dist says which coefficients were estimated.
DERIVED_NAME = r"new|\bopt|(?<!un)rect|proj|undist|\bmap|err|\bstd|\broi|\brms|init|\best\b"
FISHEYE_NAME = r"fish ?eye|\bfe\b|equidist|kannala"
# A parameter that is stored apart from the rest of its matrix or vector, and the numbers that it holds.
PARAMETER_GROUPS = {
    **{name: (name,) for name in ("fx", "fy", "cx", "cy")},
    **{f"{name[0]} {name[1]}": (name,) for name in PINHOLE_COEFFICIENTS},
    **dict.fromkeys(("focal length", "fc"), ("fx", "fy")),
    **dict.fromkeys(("principal point", "cc"), ("cx", "cy")),
    "radial": ("k1", "k2", "k3", "k4", "k5", "k6"),
    "tangential": ("p1", "p2"),
}
_PARAMETER = re.compile(rf"\b({'|'.join(PARAMETER_GROUPS)})(?=[lr]?\b)")


class Intrinsics(NamedTuple):
    """The lenses of a script's file, and the conventions that they reveal.

    Attributes:
        lenses: The first camera's and the second's.
        is_transposed: Whether the camera matrices multiply row vectors, as MATLAB's did before R2022b.
        is_matlab: Whether the values are MATLAB's own, not converted for OpenCV.
    """

    lenses: list[Lens]
    is_transposed: bool
    is_matlab: bool


def _is_camera_matrix(numbers: np.ndarray) -> bool:
    return len(numbers) == 9 and numbers[[3, 6, 7, 8]].tolist() == [0, 0, 0, 1] and min(numbers[[0, 4]]) > MIN_FOCAL_PX


def _is_intrinsics_vector(numbers: list[float]) -> bool:
    """Return whether `numbers` can be fx, fy, cx and cy, in that order."""
    return len(numbers) == 4 and min(numbers) > MIN_FOCAL_PX and abs(numbers[0] / numbers[1] - 1) < MAX_FOCAL_MISMATCH


def _is_transposed(variable: Variable) -> bool:
    numbers = variable.numbers
    return len(numbers) == 9 and not _is_camera_matrix(numbers) and _is_camera_matrix(numbers.reshape(3, 3).T.ravel())


def _convert_matrix(variable: Variable) -> np.ndarray:
    matrix = variable.numbers.reshape(3, 3)
    return matrix.T if _is_transposed(variable) else matrix


def _assemble_parameters(variables: Sequence[Variable], model: str | None) -> Iterator[Variable]:
    """Yield the camera matrices and distortion vectors whose parameters are stored separately."""
    groups: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    for variable in variables:
        numbers = variable.numbers.tolist()
        if _is_intrinsics_vector(numbers) and variable.matches(MATRIX_NAME):
            groups[variable.words, variable.source, variable.file_label].update(
                zip(("fx", "fy", "cx", "cy"), numbers, strict=True)
            )
        elif match := _PARAMETER.search(variable.words, variable.words.rfind(variable.key_words)):
            names = PARAMETER_GROUPS[match[1]]
            if min(2, len(names)) <= len(numbers) <= len(names):
                remainder = variable.words[: match.start()] + variable.words[match.end() :]
                groups[remainder.strip(), variable.source, variable.file_label].update(
                    zip(names, numbers, strict=False)
                )
    for (name, source, file_label), values in groups.items():
        if values.keys() >= {"fx", "fy", "cx", "cy"}:
            matrix = [values["fx"], 0, values["cx"], 0, values["fy"], values["cy"], 0, 0, 1]
            yield Variable(f"{name} camera matrix", matrix, source, file_label)
        if values.keys() >= {"k1", "k2"}:
            coefficients = {key: value for key, value in values.items() if key in PINHOLE_COEFFICIENTS}
            distortion, implied_model = order_coefficients(coefficients, model)
            yield Variable(f"{name} {implied_model} distortion", list(distortion), source, file_label)


def _find_stated_model(variables: Sequence[Variable]) -> str | None:
    """Return the lens model that a field states. A distortion model overrides a camera model, as in Kalibr's files."""
    stated = [variable for variable in variables if variable.matches(r"dist\w* (model|type)\b")]
    models = {variable.fields.get_choice(LENS_MODELS, variable.name) for variable in stated}
    if not models:
        texts = [variable.text for variable in variables if variable.matches(r"\b(model|type|lens)\b")]
        models = {
            FISHEYE if re.search(FISHEYE_NAME, text) else LENS_MODELS.get(text) for text in texts if text != "none"
        } - {None}
        flags = [variable.text for variable in variables if variable.matches(r"fish ?eye( model)?$")]
        models |= {
            FISHEYE if flag in ("true", "1") else PINHOLE for flag in flags if flag in ("true", "1", "false", "0")
        }
    if len(models) > 1:
        raise InputError(f"The fields state both lens models, {PINHOLE} and {FISHEYE}. Remove the wrong one.")
    return models.pop() if models else None


def _select_pair(candidates: list[Variable], subject: str) -> list[Variable]:
    """Return the first and the second camera's variable among `candidates`, or [] if there are not two."""
    if pairs := find_pairs(candidates):
        return list(select_unique(pairs, _concatenate_pair, subject))
    if len(candidates) > 1:
        raise InputError(
            f"The names {', '.join(variable.name for variable in candidates[:8])} do not identify the {subject} of two "
            "cameras. Put left and right, or 1 and 2, in the names of the fields or of their files."
        )
    return []


def _concatenate_pair(pair: Sequence[Variable]) -> np.ndarray:
    """Return the values of both cameras, in a form that is equal for equivalent spellings."""
    arrays = [_convert_matrix(variable) if len(variable.numbers) == 9 else variable.numbers for variable in pair]
    return np.concatenate([np.pad(array.ravel(), (0, 14 - array.size)) for array in arrays])


def _create_lens(matrix: Variable, distortion: Variable, model: str | None, xi: Variable | None) -> Lens:
    if xi:  # from cv2.omnidir
        return Lens.from_matrix(_convert_matrix(matrix), [*xi.numbers, *distortion.numbers], OMNI)
    if len(distortion.numbers) == 4 and any(part.matches(FISHEYE_NAME) for part in (matrix, distortion)):
        if model == PINHOLE:
            raise InputError(f"The lens model is {PINHOLE}, but {distortion.name} is a fisheye's. Correct one of them.")
        model = FISHEYE
    return create_lens(_convert_matrix(matrix), distortion.numbers, model)


def find_intrinsics(variables: Sequence[Variable]) -> Intrinsics | None:
    """Return the lenses, or None if there are not two camera matrices. A camera matrix may have any name."""
    model = _find_stated_model(variables)
    raw = [variable for variable in variables if not variable.matches(DERIVED_NAME)]
    raw += _assemble_parameters(raw, model)
    candidates = [variable for variable in raw if _is_camera_matrix(variable.numbers) or _is_transposed(variable)]
    if not (matrices := _select_pair(candidates, "camera matrix")):
        for variable in raw if candidates else ():
            if variable.matches(MATRIX_NAME) and not variable.matches(DISTORTION_NAME) and len(variable.numbers) != 1:
                Lens.from_matrix(variable.get_numbers(9))  # raises an error that names the cause
        return None
    if _is_transposed(matrices[0]) != _is_transposed(matrices[1]):
        raise InputError(f"Only one of {matrices[0].name} and {matrices[1].name} is transposed. Correct it.")
    named = [
        variable for variable in raw if variable.matches(DISTORTION_NAME) and not variable.matches("radial|tangential")
    ]
    candidates = [variable for variable in named if len(variable.numbers) in (4, 5, 8, 12, 14)]
    candidates = candidates or [
        variable for variable in raw if len(variable.numbers) in (5, 8, 14) and max(abs(variable.numbers[2:4])) < 0.1
    ]
    if not (distortions := _select_pair(candidates, "distortion")):
        for variable in named:
            if variable not in candidates and not variable.matches("model|type"):
                variable.get_numbers(5)  # raises an error that names the cause
        raise InputError(
            "The distortion coefficients (fields D1 and D2) are missing. Add them, as zeros if there are none."
        )
    xi_pair = _select_pair(
        [variable for variable in raw if variable.matches(r"\bxi[lr]?\b") and len(variable.numbers) == 1], "xi"
    )
    lenses = [
        _create_lens(matrices[index], distortions[index], model, xi_pair[index] if xi_pair else None)
        for index in (0, 1)
    ]
    is_transposed = _is_transposed(matrices[0])
    is_matlab = is_transposed or any("RadialDistortion" in variable.name for variable in variables)
    if is_matlab:  # it counts pixels from 1
        lenses = [replace(lens, center_px=(lens.center_px[0] - 1, lens.center_px[1] - 1)) for lens in lenses]
    return Intrinsics(lenses, is_transposed, is_matlab)
