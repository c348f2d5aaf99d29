"""Construction of camera models from the ways in which calibration files state the extrinsics."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from densedisp_edge.calib.camera_model import StereoCameraModel, is_rotation
from densedisp_edge.calib.lens import Lens
from densedisp_edge.errors import InputError


def create_transform(rotation: np.ndarray, translation: ArrayLike) -> np.ndarray:
    """Return the transform [4,4] that applies `rotation` [3,3] and then `translation` [3]."""
    if not is_rotation(rotation):
        raise InputError(f"The rotation of a camera must be a rotation matrix, got {rotation.tolist()}.")
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = rotation, translation
    return transform


def create_model_from_poses(lenses: Sequence[Lens], camera_from_body: Sequence[np.ndarray]) -> StereoCameraModel:
    """Create a camera model from the transforms [4,4], in meters, from any common frame to each camera's frame."""
    pose = camera_from_body[1] @ np.linalg.inv(camera_from_body[0])
    return StereoCameraModel.from_pose(lenses[0], lenses[1], pose[:3, :3], pose[:3, 3])


def create_model_from_rectification(
    lenses: Sequence[Lens], rotations: Sequence[np.ndarray], translation_m: np.ndarray
) -> StereoCameraModel:
    """Create a camera model from each camera's rectifying rotation and the translation in the rectified frame."""
    first, second = rotations
    return StereoCameraModel.from_pose(lenses[0], lenses[1], second.T @ first, second.T @ translation_m)
