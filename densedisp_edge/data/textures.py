"""Surface textures for procedural scenes: synthesized, or cropped from the user's photographs."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from numpy.random import Generator

TEXTURE_SIZE = 256


def sample_log_uniform(rng: Generator, low: float, high: float, size: int | tuple[int, ...] = ()) -> np.ndarray:
    """Sample an array of shape `size` from the log-uniform distribution between `low` and `high`."""
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def generate_fractal_noise(rng: Generator, size: int, persistence: float, channel_count: int = 1) -> np.ndarray:
    """Return value noise [size,size,channel_count] with zero mean and unit variance.

    Args:
        rng: The random generator.
        size: A power of 2.
        persistence: The amplitude of each octave relative to the next coarser one.
        channel_count: The number of independent channels.
    """
    noise: np.ndarray = np.zeros((2, 2, channel_count), np.float32)
    for octave in range(2, size.bit_length()):
        shape = (2**octave, 2**octave)
        noise = cv2.resize(noise, shape, interpolation=cv2.INTER_CUBIC).reshape(*shape, channel_count)
        noise = noise + persistence**octave * rng.standard_normal(noise.shape, np.float32)
    return (noise - noise.mean()) / noise.std()


def _sample_colors(rng: Generator, count: int) -> np.ndarray:
    """Sample [count,3] zero-mean colors, which vary more in luminance than in chrominance."""
    return rng.normal(size=(count, 1)) + rng.uniform(0, 0.6) * rng.normal(size=(count, 3))


def _generate_noise_texture(rng: Generator) -> np.ndarray:
    luminance = generate_fractal_noise(rng, TEXTURE_SIZE, rng.uniform(0.5, 1.3))
    return luminance + rng.uniform(0, 0.4) * generate_fractal_noise(rng, TEXTURE_SIZE, 0.6, 3)


def _generate_quantized_noise(rng: Generator) -> np.ndarray:
    levels = np.floor(generate_fractal_noise(rng, TEXTURE_SIZE, rng.uniform(0.5, 0.9))[..., 0] * rng.uniform(0.4, 2))
    return cv2.GaussianBlur(_sample_colors(rng, 8)[levels.astype(int) % 8], (3, 3), 0.6)


def _draw_primitives(
    rng: Generator, draw_primitive: Callable[[np.ndarray, tuple[int, int], list[float]], object], count: int
) -> np.ndarray:
    """Call `draw_primitive(canvas, position, color)` `count` times with random arguments, and return the canvas."""
    canvas = np.full((TEXTURE_SIZE, TEXTURE_SIZE, 3), 128, np.uint8)
    for color, position in zip(_sample_colors(rng, count), rng.integers(0, TEXTURE_SIZE, (count, 2)), strict=True):
        draw_primitive(canvas, tuple(position.tolist()), (128 + 45 * color).tolist())
    return canvas / 45


def _generate_dead_leaves(rng: Generator) -> np.ndarray:
    """Generate a dead-leaves texture: overlapping ellipses with power-law radii."""
    min_radius = rng.uniform(1, 5)

    def draw_ellipse(canvas: np.ndarray, center: tuple[int, int], color: list[float]) -> None:
        radius = min(min_radius / rng.uniform(1e-4, 1) ** 0.55, 60)
        axes = round(radius), round(radius * rng.uniform(0.3, 1))
        cv2.ellipse(canvas, center, axes, rng.uniform(0, 180), 0, 360, color, -1, cv2.LINE_AA)

    return _draw_primitives(rng, draw_ellipse, int(1500 / min_radius))


def _generate_panels(rng: Generator) -> np.ndarray:
    """Generate uniform regions with a few rectangles and lines, like walls and furniture."""

    def draw_line_or_rectangle(canvas: np.ndarray, start: tuple[int, int], color: list[float]) -> None:
        end = (start + rng.integers(-120, 120, 2)).tolist()
        if rng.random() < 0.25:
            cv2.line(canvas, start, end, color, int(rng.integers(1, 4)), cv2.LINE_AA)
        else:
            cv2.rectangle(canvas, start, end, color, int(rng.choice([-1, -1, 1, 2, 4])))

    return cv2.GaussianBlur(_draw_primitives(rng, draw_line_or_rectangle, int(rng.integers(2, 30))), (3, 3), 0.5)


def _generate_periodic_pattern(rng: Generator) -> np.ndarray:
    """Generate stripes, tiles or bricks, whose matches are ambiguous."""
    y, x = np.mgrid[:TEXTURE_SIZE, :TEXTURE_SIZE]
    tile_height, tile_width = rng.integers(5, 48, 2)
    if rng.random() < 0.4:
        tile_height = TEXTURE_SIZE
    x = x + (y // tile_height % 2) * (tile_width // 2) * rng.integers(2)
    gap = rng.integers(1, 2 + tile_width // 3)
    tiles = _sample_colors(rng, 97)[(x // tile_width * 7 + y // tile_height * 13) % 97] * rng.uniform(0, 0.4)
    is_gap = (x % tile_width < gap) | (y % tile_height < gap)
    return cv2.GaussianBlur(np.where(is_gap[..., None], _sample_colors(rng, 1) * 2, tiles), (3, 3), 0.6)


# A texture uses one of these at random, so a repeated entry is more frequent.
_TEXTURE_GENERATORS = (
    *(_generate_noise_texture, _generate_noise_texture, _generate_quantized_noise, _generate_dead_leaves),
    *(_generate_panels, _generate_panels, _generate_periodic_pattern),
)


def _synthesize_texture(rng: Generator) -> np.ndarray:
    texture = _TEXTURE_GENERATORS[rng.integers(len(_TEXTURE_GENERATORS))](rng)
    texture = (texture - texture.mean((0, 1))) / (texture.std() + 0.1)
    return texture + rng.uniform(0, 0.55) ** 2 * generate_fractal_noise(rng, TEXTURE_SIZE, rng.uniform(0.7, 1.2))


def _crop_texture(rng: Generator, photo: np.ndarray) -> np.ndarray:
    max_size = min(photo.shape[:2])
    size = min(max_size, round(TEXTURE_SIZE * (max_size / TEXTURE_SIZE) ** rng.random()))
    y, x = (rng.integers(extent - size + 1) for extent in photo.shape[:2])
    patch = cv2.resize(photo[y : y + size, x : x + size], (TEXTURE_SIZE, TEXTURE_SIZE), interpolation=cv2.INTER_AREA)
    return (patch - patch.mean((0, 1))) / (patch.std() + 4)


def generate_textures(rng: Generator, count: int, photos: Sequence[np.ndarray]) -> np.ndarray:
    """Return an int8 bank [count,TEXTURE_SIZE,TEXTURE_SIZE,4] with zero mean and a standard deviation near 32.

    The channels are BGR and padding for SIMD loads. If there are `photos`, about half of the textures are their crops.
    """
    bank = np.zeros((count, TEXTURE_SIZE, TEXTURE_SIZE, 4), np.int8)
    for entry in bank:
        is_crop = len(photos) > 0 and rng.random() < 0.5
        texture = _crop_texture(rng, photos[int(rng.integers(len(photos)))]) if is_crop else _synthesize_texture(rng)
        entry[..., :3] = np.clip(np.rint(32 * texture), -127, 127)
    return bank
