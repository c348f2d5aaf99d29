"""Simulated footage of a rig, made from one rectified pair, with faults that start at a given frame."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import cv2
import numpy as np

from densedisp_edge import Calibration
from densedisp_edge.runtime.backends.parity import generate_check_pair
from densedisp_edge.runtime.frame import StereoFrame, format_frame_name
from densedisp_edge.runtime.sources.base import FrameSource

RATE = 30


def rotate_camera(image, calibration, view_index, degrees):
    """Return the raw `image` of a camera that has turned by (pitch, yaw, roll) about its optical center."""
    lens = (calibration.cameras.first, calibration.cameras.second)[view_index]
    rotation = cv2.Rodrigues(np.radians(np.array(degrees, float)))[0]
    if lens.is_ideal:
        homography = lens.matrix @ rotation @ np.linalg.inv(lens.matrix)
        return cv2.warpPerspective(image, homography, image.shape[1::-1], None, cv2.INTER_LANCZOS4, cv2.BORDER_REFLECT)
    pixels = np.indices(image.shape[1::-1]).T.reshape(-1, 2)
    pixel_map = lens.project_points(lens.unproject_pixels(pixels) @ rotation).reshape(*image.shape[:2], 2)
    return cv2.remap(image, pixel_map.astype("f4"), None, cv2.INTER_LANCZOS4, None, cv2.BORDER_REFLECT)


def shift_image(image, x, y):
    matrix = np.array([[1, 0, x], [0, 1, y]], float)
    return cv2.warpAffine(image, matrix, image.shape[1::-1], None, cv2.INTER_LINEAR, cv2.BORDER_REFLECT)


@lru_cache(4)
def _generate_noise(count, deviation):
    return np.random.default_rng(0).normal(0, deviation, 2 * count).round().astype(np.int16)


def add_noise(image, seed, deviation=2.0):
    start = np.random.default_rng(seed).integers(image.size)
    noise = _generate_noise(image.size, deviation)[start : start + image.size]
    return cv2.add(image, noise.reshape(image.shape), dtype=cv2.CV_8U)


def sway(index):
    """Return the image shift (x, y) of a rig that sways, at a frame `index` that may be fractional."""
    return 25 * math.sin(index / 6) + 6 * math.sin(index / 2.3), 4 * math.sin(index / 3.7)


def paste_box(image, x, side, disparity=0, row_offsets=0):
    """Return `image` with a textured square, whose left edge is at column `x` in the left view.

    `row_offsets` [H,W] lowers its rows, as the error of a lens model does.
    """
    texture = cv2.resize(np.random.default_rng(0).integers(0, 256, (side // 6, side // 6, 3), np.uint8), (side, side))
    rows, columns = np.indices(image.shape[:2], np.float32)
    maps = columns - (x - disparity), rows - np.float32(row_offsets) - (len(image) - side) // 2
    return cv2.remap(texture, *maps, cv2.INTER_LINEAR, image.copy(), cv2.BORDER_TRANSPARENT)


def render_layers(image, disparities, position):
    """Render horizontal bands of `image` at `disparities`, for a camera that is `position` baselines to the right."""
    bands = np.array_split(image, len(disparities))
    return np.vstack(
        [shift_image(band, -position * disparity, 0) for band, disparity in zip(bands, disparities, strict=True)]
    )


@dataclass
class Footage(FrameSource):
    """A source of `render_view(view_index, frame_index)`, with independent sensor noise of `noise` gray levels."""

    render_view: object
    frame_count: int = 30
    noise: float = 2.0
    calibration: Calibration | None = None
    paths: list = field(default_factory=list)

    def load_calibration(self):
        return self.calibration

    def render_pair(self, index):
        views = [self.render_view(view_index, index) for view_index in range(2)]
        return [add_noise(view, 2 * index + k, self.noise) if self.noise else view for k, view in enumerate(views)]

    def __iter__(self):
        for index in range(self.frame_count):
            yield StereoFrame(format_frame_name(index), *self.render_pair(index), index / RATE, index=index)


@lru_cache(1)
def generate_rig_pair():
    """Return a rectified procedural pair with disparities of 8 px and more, and its calibration."""
    width, height = size = (480, 360)
    left, right = generate_check_pair((width + 8, height), 40)
    calibration = Calibration(size=size, focal_px=360, centre_px=(239.5, 179.5), baseline=0.1)
    return (left[:, :-8].copy(), right[:, 8:].copy()), calibration
