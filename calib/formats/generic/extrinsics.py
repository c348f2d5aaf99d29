"""Recognition of the relative pose among a script's variables. Lengths are in the file's unit."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from densedisp_edge.calib.camera_model import is_rotation
from densedisp_edge.calib.formats.fields import is_rigid_transform
from densedisp_edge.calib.formats.generic.intrinsics import Intrinsics
from densedisp_edge.calib.formats.generic.rectification import find_rectified_cameras, find_rectifying_rotations
from densedisp_edge.calib.formats.generic.variables import Variable, find_name_pairs, select_unique, split_words
from densedisp_edge.calib.formats.poses import create_transform
from densedisp_edge.errors import InputError

MAX_RECTIFICATION_MISMATCH = 2e-3  # in any element of a rotation matrix
# Patterns for the words of a variable's name.
TRANSLATION_NAME = re.compile(r"trans(?!form)|tvec|baseline|\bt(lr|rl|v|r|ra|rn|rns|rs|mat|mtx)?\b")
ROTATION_NAME = re.compile(r"rot|rvec|rmat|rodrigues|^(om|r|rlr|rrl)\b")
UNRELATED_NAME = r"imu|body|world|lidar|board|pattern|\brect|err|\bstd|euler|rpy|deg|vecs|vectors|matrices|\bbase\b"
CAMERA_POSE_NAME = r"pose|position|left|right|\b[012]\b"  # may be a camera's pose in the other's frame, or the inverse
MATLAB_POSE_NAME = "(of|pose) camera 2"  # documented to have OpenCV's direction
_CAMERA = "(left|right|[lr012])"
_TWO_CAMERAS = re.compile(rf"\bt?{_CAMERA} ?(?:cam(?:era)? )?(to|2|from|wrt|in)? ?(?:c |cam |camera )?{_CAMERA}\b")
CONVENTION_HINT = "Store the pose as R and T in OpenCV's convention, X2 = R X1 + T."


class Extrinsics(NamedTuple):
    """A relative pose.

    Attributes:
        transform: Maps the first camera's frame to the second's, [4,4].
        translation_words: The words in the name of the translation, which may include its unit.
    """

    transform: np.ndarray
    translation_words: str = ""


def _convert_transform(variable: Variable) -> np.ndarray:
    """Return a rigid transform as [4,4], or an empty array if `variable` is not one."""
    numbers = np.append(variable.numbers, (0, 0, 0, 1)) if len(variable.numbers) == 12 else variable.numbers
    layouts = (numbers.reshape(4, 4), numbers.reshape(4, 4).T) if len(numbers) == 16 else ()
    return next((matrix for matrix in layouts if is_rigid_transform(matrix.ravel())), np.empty(0))


def _convert_rotation(variable: Variable, intrinsics: Intrinsics) -> np.ndarray:
    """Return the matrix [3,3] that multiplies column vectors."""
    if len(numbers := variable.get_numbers()) == 3:
        return cv2.Rodrigues(numbers)[0]
    if len(numbers) != 9:
        raise variable.fields.create_error((variable.name,), f"have length 3 or 9, not {len(numbers)}")
    if variable.matches("rotation of camera 2"):  # stereoParametersToOpenCV uses this name for the converted matrix
        is_transposed = intrinsics.is_matlab
    else:
        is_transposed = intrinsics.is_transposed and not variable.matches("pose camera 2")
    return numbers.reshape(3, 3).T if is_transposed else numbers.reshape(3, 3)


def _select_relative(candidates: list[Variable]) -> list[Variable]:
    """Return the candidates that describe the rig, or else the second camera's if the first is at the origin."""
    pairs = find_name_pairs(candidates)
    if relative := [variable for variable in candidates if not any(variable in pair for pair in pairs)]:
        return relative
    origins = [array.ravel() for array in (np.zeros(3), np.eye(3), np.eye(3, 4), np.eye(4))]
    return [second for first, second in pairs if any(np.array_equal(first.numbers, origin) for origin in origins)]


def _orient_transform(transform: np.ndarray, variable: Variable) -> np.ndarray:
    """Return `transform` in OpenCV's direction. A name that mentions the cameras may denote either direction."""
    file_words = split_words(variable.file_label)
    match = _TWO_CAMERAS.search(f"{file_words} {variable.words}" if " to " in file_words else variable.words)
    if variable.matches(MATLAB_POSE_NAME) or not (match or variable.matches(CAMERA_POSE_NAME)):
        return transform
    source, connector, target = match.groups() if match else ("", "", "")
    has_sides = (source + target).isalpha() or variable.matches("left|right")
    x, y = transform[:2, 3]
    if connector in ("to", "2", "from"):
        is_inverse = (source > target) != (connector == "from")
        if not has_sides or abs(y) > abs(x) or is_inverse == (x > 0):
            return np.linalg.inv(transform) if is_inverse else transform
    elif abs(x) > abs(y) and (x < 0 or has_sides):  # only one direction puts the left camera on the left
        return np.linalg.inv(transform) if x > 0 else transform
    raise InputError(
        f"The direction of {variable.name} is ambiguous: its translation {transform[:3, 3].tolist()} may map the first "
        f"camera's frame to the second's, or the reverse. {CONVENTION_HINT}"
    )


def _find_stated_pose(variables: Sequence[Variable], intrinsics: Intrinsics) -> Extrinsics | None:
    related = [variable for variable in variables if not variable.matches(UNRELATED_NAME)]
    named = [variable for variable in related if TRANSLATION_NAME.search(variable.key_words)]
    vectors = [variable for variable in named if len(variable.numbers) == 3]
    transforms = [variable for variable in related if _convert_transform(variable).size]
    if translations := _select_relative(vectors):
        variable = select_unique(translations, Variable.get_numbers, "translation")
        rotations = _select_relative(
            [other for other in related if other not in vectors and _is_rotation_variable(other)]
        )
        if not rotations:
            return None
        convert = partial(_convert_rotation, intrinsics=intrinsics)
        transform = create_transform(convert(select_unique(rotations, convert, "rotation")), variable.numbers)
    elif relative_transforms := _select_relative(transforms):
        variable = select_unique(relative_transforms, _convert_transform, "relative pose")
        transform = _convert_transform(variable)
    else:
        for variable in named:
            if variable.key_words in ("t", "translation"):
                variable.get_numbers(3)  # raises an error that names the cause
        return None
    return Extrinsics(_orient_transform(transform, variable), variable.words)


def _is_rotation_variable(variable: Variable) -> bool:
    numbers = variable.numbers
    if variable.words in ("r", "rotation") or (len(numbers) == 9 and is_rotation(numbers.reshape(3, 3))):
        return True
    return len(numbers) == 3 and np.abs(numbers).max() < np.pi and ROTATION_NAME.search(variable.key_words) is not None


def find_extrinsics(variables: Sequence[Variable], intrinsics: Intrinsics) -> Extrinsics | None:
    """Return the relative pose that is stated, or else the one that the rectification implies, or else None.

    Raises:
        InputError: The variables allow two readings, or the rectifying rotations contradict the stated pose.
    """
    extrinsics = _find_stated_pose(variables, intrinsics)
    rotations = find_rectifying_rotations(variables)
    # Without P1 and P2 or Q, two rotations may as well be the poses of a calibration target.
    if not rotations or not (cameras := find_rectified_cameras(variables)):
        return extrinsics
    first, second = (variable.numbers.reshape(3, 3) for variable in rotations)
    if extrinsics is None:
        return Extrinsics(create_transform(second.T @ first, second.T @ cameras.translation))
    if not cameras.translation.any():  # each camera was rectified on its own
        return extrinsics
    mismatch = np.abs(second.T @ first - extrinsics.transform[:3, :3]).max()
    if mismatch > MAX_RECTIFICATION_MISMATCH:
        raise InputError(
            f"The rotation between the cameras differs from the one that {rotations[0].name} and {rotations[1].name} "
            f"imply by {np.degrees(mismatch):.2g} degrees. It may be transposed or outdated. Remove the wrong fields."
        )
    return extrinsics
