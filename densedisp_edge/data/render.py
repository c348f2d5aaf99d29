"""A z-buffer rasterizer that draws textured surfaces into either view of a rectified pair.

A surface is defined in left-view pixels, relative to its center. Its disparity is quadratic in x and y, so the surface
point that projects to a right-view pixel has a closed form, and the ground truth is exact.
"""

import numpy as np

from densedisp_edge.cpu.simd import Vector, VectorWidth, extract_lane, inlined, kernel, load, store, to_float32
from densedisp_edge.data.shapes import SHAPE_SIZE
from densedisp_edge.data.textures import TEXTURE_SIZE

UNBOUNDED_SHAPE = -1  # the shape index of a wall or floor

SURFACE_DTYPE = np.dtype(
    [
        ("center", "f4", 2),  # x and y
        ("disparity", "f4"),  # at the center
        ("slant", "f4", 2),  # the disparity's coefficients of x and y
        ("curvature", "f4", 2),  # the disparity's coefficients of x**2 and y**2
        ("shape", "i4"),  # an index into the shape bank
        ("half_extent", "f4", 2),  # of the axis-aligned bounding box
        ("to_shape", "f4", (2, 2)),  # the transform from pixels to the shape's texels
        ("texture", "i4"),  # an index into the texture bank
        ("to_texture", "f4", (2, 3)),
        ("contrast", "f4"),
        ("color", "f4", 4),
        ("light_map", "i4"),  # a second, strongly magnified texture for shading, stains and reflections
        ("to_light_map", "f4", (2, 3)),
        ("light_contrast", "f4"),
        ("light_parallax", "f4"),  # the light map's shift in the right view, in pixels, as of a specular reflection
        ("light_mask_sharpness", "f4"),  # confines the light map to dark texels, like a reflection to windows
    ]
)


@inlined
def _wrap_mirrored(coordinate: np.float32) -> tuple[np.uintp, np.float32]:
    """Return the texel index and the interpolation fraction of `coordinate`, with mirrored-repeat addressing."""
    max_coordinate = np.float32(TEXTURE_SIZE - 1.001)
    periods = coordinate * np.float32(0.5 / (TEXTURE_SIZE - 1))
    wrapped = abs(periods - np.floor(periods) - np.float32(0.5)) * (max_coordinate + max_coordinate)
    return np.uintp(np.int32(wrapped)), wrapped - np.floor(wrapped)


@inlined
def _sample_row(texture: np.ndarray, v: np.uintp, u: np.uintp, du: np.float32, width: VectorWidth) -> Vector:
    texel = to_float32(load(texture, (v, u), width))
    return texel + (to_float32(load(texture, (v, u + np.uintp(1)), width)) - texel) * du


@inlined
def _sample_bilinear(
    texture: np.ndarray, transform: np.ndarray, x: np.float32, y: np.float32, width: VectorWidth
) -> Vector:
    u, du = _wrap_mirrored(transform[0, 0] * x + transform[0, 1] * y + transform[0, 2])
    v, dv = _wrap_mirrored(transform[1, 0] * x + transform[1, 1] * y + transform[1, 2])
    top = _sample_row(texture, v, u, du, width)
    return top + (_sample_row(texture, v + np.uintp(1), u, du, width) - top) * dv


@inlined
def _compute_coverage(distances: np.ndarray, transform: np.ndarray, x: np.float32, y: np.float32) -> np.float32:
    """Return the fraction of the pixel at (x, y) that is inside the signed distance field `distances`."""
    center = np.float32(SHAPE_SIZE / 2 - 0.5)
    u = transform[0, 0] * x + transform[0, 1] * y + center
    v = transform[1, 0] * x + transform[1, 1] * y + center
    if not (0 <= u < SHAPE_SIZE - 1 and 0 <= v < SHAPE_SIZE - 1):
        return np.float32(0)
    column, row = int(u), int(v)
    du, dv = u - np.floor(u), v - np.floor(v)
    top_slope = distances[row, column + 1] - distances[row, column]
    bottom_slope = distances[row + 1, column + 1] - distances[row + 1, column]
    top = distances[row, column] + top_slope * du
    gradient_v = distances[row + 1, column] + bottom_slope * du - top
    gradient_u = top_slope + (bottom_slope - top_slope) * dv
    gradient_x = gradient_u * transform[0, 0] + gradient_v * transform[1, 0]
    gradient_y = gradient_u * transform[0, 1] + gradient_v * transform[1, 1]
    distance_px = (top + gradient_v * dv) / (abs(gradient_x) + abs(gradient_y) + np.float32(1e-6))
    return min(max(distance_px + np.float32(0.5), np.float32(0)), np.float32(1))


@kernel
def render_view(
    surfaces: np.ndarray,
    shapes: np.ndarray,
    textures: np.ndarray,
    is_right: bool,
    image: np.ndarray,
    disparity_buffer: np.ndarray,
    width: VectorWidth,
) -> None:
    """Blend each of `surfaces` into `image` wherever its disparity exceeds `disparity_buffer`.

    Args:
        surfaces: SURFACE_DTYPE [N].
        shapes: The bank from `generate_shapes`.
        textures: The bank from `generate_textures`.
        is_right: Whether to draw the right view.
        image: float32 [H,W,4], updated in place. The channels are BGR and padding.
        disparity_buffer: float32 [H,W], the z-buffer, updated in place.
        width: A SIMD width of 4 lanes, one for each channel.
    """
    row_count, column_count = disparity_buffer.shape
    view = np.float32(is_right)  # the camera's position in baselines
    for surface in surfaces:
        texture, light_map = textures[surface.texture], textures[surface.light_map]
        shape = shapes[max(surface.shape, 0)]
        color = load(surface.color, (0,), width)
        center_x, center_y = surface.center[0], surface.center[1]
        half_width, half_height = surface.half_extent[0], surface.half_extent[1]
        # In this view, the surface point x is at column origin + linear * x - quadratic * x**2.
        linear, quadratic = np.float32(1) - view * surface.slant[0], view * surface.curvature[0]
        for row in range(max(int(center_y - half_height), 0), min(int(center_y + half_height) + 2, row_count)):
            y = np.float32(row) - center_y
            center_disparity = surface.disparity + (surface.slant[1] + surface.curvature[1] * y) * y
            origin = center_x - view * center_disparity
            first_column = origin - half_width * (linear + quadratic * half_width)
            last_column = origin + half_width * (linear - quadratic * half_width)
            for column in range(max(int(first_column), 0), min(int(last_column) + 2, column_count)):
                offset = np.float32(column) - origin
                x = (offset + offset) / (linear + np.sqrt(linear * linear - np.float32(4) * quadratic * offset))
                disparity = center_disparity + (surface.slant[0] + surface.curvature[0] * x) * x
                if not disparity > disparity_buffer[row, column]:  # also true for NaN, where there is no solution
                    continue
                alpha = (
                    np.float32(1)
                    if surface.shape == UNBOUNDED_SHAPE
                    else _compute_coverage(shape, surface.to_shape, x, y)
                )
                if alpha > 0:
                    texel = _sample_bilinear(texture, surface.to_texture, x, y, width)
                    light_mask = min(max(1 - surface.light_mask_sharpness * (extract_lane(texel, 1) + 8), 0), 1)
                    light = _sample_bilinear(
                        light_map, surface.to_light_map, x + view * surface.light_parallax, y, width
                    ) * (surface.light_contrast * light_mask)
                    background = load(image, (row, column), width)
                    foreground = color + texel * surface.contrast + light
                    store(image, (row, column), background + (foreground - background) * alpha)
                    if alpha >= 0.5:
                        disparity_buffer[row, column] = disparity


@kernel
def mark_visible(left_disparity: np.ndarray, right_disparity: np.ndarray, visible: np.ndarray) -> None:
    """Fill `visible` [H,W]: False where a left pixel projects outside the right view, or behind a nearer surface."""
    for y in range(left_disparity.shape[0]):
        for x in range(left_disparity.shape[1]):
            right_x = int(np.rint(x - left_disparity[y, x]))
            visible[y, x] = right_x >= 0 and right_disparity[y, right_x] < left_disparity[y, x] + 1
