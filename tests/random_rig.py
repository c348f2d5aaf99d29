"""Seeded random rigs, with projections in their published forms. It uses none of the package's lens code."""

import cv2
import numpy as np

PARAMETERS = {
    "ideal": (0, 0, 0, 0, 0),
    "pinhole": (-0.2, 0.05, 0.001, -0.002, 0.01),
    "radtan": (-0.2, 0.05, 0.001, -0.002),
    "rational": (0.4, 0.08, 0.001, -0.002, 0.002, 0.7, 0.12, 0.008),
    "fisheye": (-0.03, 0.02, -0.015, 0.006),
    "omni": (1.1, -0.2, 0.1, 0.002, -0.003),
    "ds": (-0.2, 0.58),
    "eucm": (0.6, 1.1),
    "ucm": (0.6,),
    "fov": (0.9,),
}


def project_points(model, matrix, parameters, points):
    """Project `points` [N,3] to pixels [N,2]."""
    x, y, z = points.T
    distance, radius, distortion = np.linalg.norm(points, axis=1), np.hypot(x, y), np.zeros(4)
    if model == "fisheye":
        return cv2.fisheye.projectPoints(points[:, None], np.zeros(3), np.zeros(3), matrix, parameters)[0][:, 0]
    if model == "omni":
        z, distortion = z + parameters[0] * distance, parameters[1:]
    elif model == "ds":
        xi, alpha = parameters
        z = alpha * np.hypot(radius, xi * distance + z) + (1 - alpha) * (xi * distance + z)
    elif model in ("eucm", "ucm"):
        alpha, beta = (*parameters, 1)[:2]
        z = alpha * np.sqrt(beta * radius**2 + z**2) + (1 - alpha) * z
    elif model == "fov":
        z = radius * parameters[0] / np.arctan2(2 * radius * np.tan(parameters[0] / 2), z)
    else:
        distortion = parameters
    return cv2.projectPoints(np.column_stack([x, y, z]), np.zeros(3), np.zeros(3), matrix, distortion)[0][:, 0]


def create_transform(rotation, translation):
    return np.block([[rotation, np.reshape(translation, (3, 1))], [np.zeros((1, 3)), np.ones((1, 1))]])


class RandomRig:
    """Two cameras. `direction` points from the first to the second, and `pose` is OpenCV's R and T."""

    def __init__(self, seed, model="pinhole", size=(640, 480), direction=(1, 0)):
        self.rng = rng = np.random.default_rng(seed)
        self.model, self.size = model, size
        self.matrices = []
        for _ in range(2):
            fx, fy = size[0] * (1.5 if model == "omni" else 0.75) * rng.uniform(0.98, 1.02, 2)
            cx, cy = rng.uniform(0.47, 0.53, 2) * size
            self.matrices.append(np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]))
        self.distortions = [np.multiply(PARAMETERS[model], rng.uniform(0.95, 1.05)) for _ in range(2)]
        self.rotation_vector = rng.uniform(0.01, 0.03, 3) * rng.choice([-1, 1], 3)
        self.rotation = cv2.Rodrigues(self.rotation_vector)[0]
        self.translation = rng.uniform(0.05, 0.12) * (rng.uniform(-0.03, 0.03, 3) - (*direction, 0))
        if model == "ideal":
            self.matrices[0][1, 1] = self.matrices[0][0, 0]
            self.matrices[1], self.rotation, self.translation[1:] = self.matrices[0], np.eye(3), 0
        self.pose = create_transform(self.rotation, self.translation)
        body_from_first = create_transform(cv2.Rodrigues(rng.uniform(-1.5, 1.5, 3))[0], rng.uniform(-0.1, 0.1, 3))
        self.body_from_cameras = [body_from_first, body_from_first @ np.linalg.inv(self.pose)]

    def get_intrinsics(self, index):
        """Return fx, fy, cx and cy by name."""
        return dict(zip(("fx", "fy", "cx", "cy"), self.matrices[index].ravel()[[0, 4, 2, 5]].tolist(), strict=True))

    def get_coefficients(self, index, names):
        return dict(zip(names.split(), self.distortions[index].tolist(), strict=False))

    def rectify(self, units_per_meter=1):
        """Return R1, R2, P1, P2 and Q."""
        arguments = self.matrices[0], np.zeros(5), self.matrices[1], np.zeros(5), self.size, self.rotation
        return cv2.stereoRectify(*arguments, self.translation.reshape(3, 1) * units_per_meter, flags=0)[:5]

    def project_pair(self, points):
        """Project `points` [N,3] in the first camera's frame into both images."""
        return [
            project_points(self.model, matrix, distortion, camera_points)
            for matrix, distortion, camera_points in zip(
                self.matrices, self.distortions, (points, points @ self.rotation.T + self.translation), strict=True
            )
        ]

    def assert_matches(self, calibration, tolerance_m=1e-4):
        """Assert that `calibration` triangulates points from all over the image, and has this rig's size if any."""
        points = np.column_stack([self.rng.uniform(-0.4, 0.4, (20, 2)), np.ones(20)]) * self.rng.uniform(1, 3, (20, 1))
        assert calibration.size in (None, self.size)
        np.testing.assert_allclose(calibration.triangulate_points(*self.project_pair(points)), points, atol=tolerance_m)
