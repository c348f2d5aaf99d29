"""Recognition of the outputs of `cv2.stereoRectify` among a script's variables. Lengths are in the file's unit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from densedisp_edge.calib.camera_model import compute_translation, is_rotation
from densedisp_edge.calib.formats.generic.variables import Pair, Variable, find_name_pairs, select_unique
from densedisp_edge.calib.lens import Lens


class RectifiedCameras(NamedTuple):
    """The ideal cameras of a file's own rectification.

    Attributes:
        lenses: The first camera's and the second's.
        translation: From the first camera's rectified frame to the second's, [3].
    """

    lenses: list[Lens]
    translation: np.ndarray


def _select_pair(candidates: list[Variable], subject: str) -> Pair | None:
    pairs = find_name_pairs(candidates)
    return select_unique(pairs, lambda pair: np.append(pair[0].numbers, pair[1].numbers), subject) if pairs else None


def find_rectifying_rotations(variables: Sequence[Variable]) -> Pair | None:
    """Return R1 and R2, under any names."""
    matrices = [
        variable for variable in variables if len(variable.numbers) == 9 and not variable.matches(r"\d \d|vec|imu")
    ]
    pairs = find_name_pairs([variable for variable in matrices if is_rotation(variable.numbers.reshape(3, 3))])
    return pairs[0] if len(pairs) == 1 else None


def _is_rectified_projection(numbers: np.ndarray) -> bool:
    return len(numbers) == 12 and not numbers[[1, 4, 8, 9, 11]].any() and numbers[10] == 1 and min(numbers[[0, 5]]) > 1


def _is_reprojection(numbers: np.ndarray) -> bool:
    """Return whether `numbers` has the structure of Q."""
    has_structure = len(numbers) == 16 and numbers[[0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13]].tolist() == [
        1,
        0,
        0,
        0,
        1,
        *[0] * 6,
    ]
    return has_structure and numbers[11] > 0 and numbers[14] != 0


def find_rectified_cameras(variables: Sequence[Variable]) -> RectifiedCameras | None:
    """Return the cameras that P1 and P2 describe, or else those of Q, which is taken to be a horizontal rig's."""
    if pair := _select_pair(
        [variable for variable in variables if _is_rectified_projection(variable.numbers)], "projections"
    ):
        projections = [variable.numbers.reshape(3, 4) for variable in pair]
        return RectifiedCameras(
            [Lens.from_matrix(matrix[:, :3]) for matrix in projections], compute_translation(*projections)
        )
    if not (candidates := [variable for variable in variables if _is_reprojection(variable.numbers)]):
        return None
    matrix = select_unique(candidates, Variable.get_numbers, "matrix Q").numbers.reshape(4, 4)
    (cx, cy), focal_px, translation_x = -matrix[:2, 3], matrix[2, 3], -1 / matrix[3, 2]
    lenses = [Lens((focal_px, focal_px), (x, cy)) for x in (cx, cx - matrix[3, 3] * translation_x)]
    return RectifiedCameras(lenses, np.array([translation_x, 0, 0]))
