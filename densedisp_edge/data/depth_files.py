"""Writers for depth maps and point clouds. In memory, both are float32 meters with NaN where unknown."""

from pathlib import Path

import numpy as np

from densedisp_edge.data.images import write_image
from densedisp_edge.files import write_atomically

VERTEX_DTYPE = np.dtype([("position", "<f4", 3), ("color", "u1", 3)])
PLY_HEADER = """\
ply
format binary_little_endian 1.0
element vertex {vertex_count}
property float x
property float y
property float z
property uchar red
property uchar green
property uchar blue
end_header
"""


def write_depth(path: Path, depth: np.ndarray) -> None:
    """Write `depth` [H,W] as a 16-bit image in millimeters. Unknown depth and depth over 65.535 m become 0."""
    depth_mm = np.rint(depth * 1000)
    write_image(path, np.where(depth_mm <= np.iinfo(np.uint16).max, depth_mm, 0).astype(np.uint16))


def write_points(path: Path, points: np.ndarray, image: np.ndarray) -> None:
    """Write the finite `points` [H,W,3] as binary PLY, colored by the uint8 BGR `image` [H,W,3]."""
    indices = np.flatnonzero(np.isfinite(points[..., 2]))
    vertices = np.empty(len(indices), VERTEX_DTYPE)
    vertices["position"] = points.reshape(-1, 3)[indices]
    vertices["color"] = image.reshape(-1, 3)[indices, ::-1]
    write_atomically(path, PLY_HEADER.format(vertex_count=len(indices)).encode() + vertices.tobytes())
