"""Synthetic views of planar scenes from a rig of known geometry. It uses none of the package's lens code."""

import cv2
import numpy as np

from densedisp_edge.calib.target import TargetObservation
from densedisp_edge.data.textures import generate_fractal_noise

SIZE = (480, 360)
BASELINE_M = 0.08  # meters
SQUARE_M = 0.03
SUPERSAMPLING = 2  # samples per pixel along each axis
# For the left and the right camera: focal length, principal point x and y, and distortion coefficients.
INTRINSICS = {
    "pinhole": [(380, 243, 176, (-0.22, 0.06, 0.001, -0.0007, 0)), (384, 235, 184, (-0.2, 0.05, 0, 0.001, 0))],
    "fisheye": [(215, 243, 176, (0.03, -0.01, 0.002, 0)), (217, 235, 184, (0.02, -0.005, 0, 0))],
}
CHESSBOARD_CORNERS_M = np.array([(x, y, 0) for y in range(6) for x in range(9)]) * SQUARE_M


def generate_observations(count, max_tilt_radians=0.5, depth_m=0.55, noise_px=0.1):
    """Yield the 9x6 corners that an ideal 640x480 rig with a 0.07 m baseline detects, without rendering images."""
    rng = np.random.default_rng(0)
    matrix = np.array([[500, 0, 320], [0, 500, 240], [0, 0, 1.0]])
    for index in range(count):
        rotation = rng.uniform(-max_tilt_radians, max_tilt_radians, 3)
        position = np.array([-0.08, -0.07, depth_m]) + rng.uniform(-0.08, 0.08, 3)
        image_points = [
            cv2.projectPoints(CHESSBOARD_CORNERS_M, rotation, position - (camera_x, 0, 0), matrix, np.zeros(5))[0]
            for camera_x in (0, 0.07)
        ]
        noise = rng.normal(0, noise_px, (2, len(CHESSBOARD_CORNERS_M), 2))
        yield TargetObservation(str(index), CHESSBOARD_CORNERS_M, np.reshape(image_points, (2, -1, 2)) + noise)


def create_rotation(*rotation_vector):
    return cv2.Rodrigues(np.array(rotation_vector, float))[0]


class RenderedRig:
    """Renders uint8 BGR pairs of `SIZE` through the lenses of `INTRINSICS[lens_model]`."""

    rotation = create_rotation(0.012, -0.02, 0.015)
    translation = BASELINE_M * np.array([-1, 0.02, 0.03]) / np.linalg.norm([-1, 0.02, 0.03])

    def __init__(self, lens_model):
        self._lens_model = lens_model
        self._rays = []
        sample_indices = np.indices(np.multiply(SIZE, SUPERSAMPLING)[::-1])[::-1].reshape(2, -1).T[:, None]
        pixels = np.ascontiguousarray((sample_indices + 0.5) / SUPERSAMPLING - 0.5)
        undistort = cv2.fisheye.undistortPoints if lens_model == "fisheye" else cv2.undistortPoints
        for focal_px, center_x, center_y, distortion in INTRINSICS[lens_model]:
            matrix = np.array([[focal_px, 0, center_x], [0, focal_px, center_y], [0, 0, 1]], float)
            normalized = undistort(pixels, matrix, np.array(distortion, float))
            self._rays.append(normalized.reshape(SIZE[1] * SUPERSAMPLING, -1, 2).astype(np.float32))

    def _render_plane(self, texture, meters_per_texel, rotation, position):
        """Render `texture` with its center at `position` in the left camera's frame."""
        texture_center = (np.array(texture.shape[1::-1]) - 1) / 2
        axes = rotation[:, :2] * meters_per_texel
        left_homography = np.column_stack([axes, position - axes @ texture_center])
        right_homography = self.rotation @ left_homography + np.outer(self.translation, [0, 0, 1])
        images = []
        for rays, homography in zip(self._rays, (left_homography, right_homography), strict=True):
            texel_map = cv2.perspectiveTransform(rays, np.linalg.inv(homography))
            supersampled = cv2.remap(texture, texel_map, None, cv2.INTER_LINEAR, borderValue=170)
            image = cv2.GaussianBlur(cv2.resize(supersampled, SIZE, interpolation=cv2.INTER_AREA), (3, 3), 0.5)
            images.append(cv2.cvtColor(image, cv2.COLOR_GRAY2BGR))
        return images

    def render_targets(self, count):
        """Yield `count` pairs that show a chessboard of 9x6 inner corners at random poses."""
        squares = np.pad(np.indices((7, 10)).sum(0) % 2 * 210 + 20, 1, constant_values=230)
        texture = np.kron(squares, np.ones((24, 24))).astype(np.uint8)
        rng = np.random.default_rng(1)
        min_depth_m, max_tangent = (0.3, 0.45) if self._lens_model == "fisheye" else (0.5, 0.22)
        for _ in range(count):
            depth_m = min_depth_m * rng.uniform(1, 1.3)
            x, y = rng.uniform(-max_tangent, max_tangent, 2) * depth_m
            rotation = create_rotation(*rng.uniform(-0.5, 0.5, 2), rng.uniform(-0.2, 0.2))
            yield self._render_plane(texture, SQUARE_M / 24, rotation, np.array([x + BASELINE_M / 2, y, depth_m]))

    def render_wall(self, depth_m):
        """Return a pair that shows a textured plane, fronto-parallel to the left camera at `depth_m`."""
        noise = generate_fractal_noise(np.random.default_rng(2), 1024, 1.05)[..., 0]
        texture = np.clip(128 + 45 * noise, 0, 255).astype(np.uint8)
        return self._render_plane(texture, depth_m / 220, np.eye(3), np.array([0, 0, depth_m]))
