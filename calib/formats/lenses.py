"""Construction of lenses from the ways in which calibration files spell them."""

from collections.abc import Mapping

import numpy as np

from densedisp_edge.calib.formats.fields import Fields
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Lens
from densedisp_edge.errors import InputError

LENS_MODELS = {
    **dict.fromkeys((PINHOLE, "plumb_bob", "rational_polynomial", "radtan", "radial-tangential", "none"), PINHOLE),
    **dict.fromkeys(("rational", "brown_conrady", "radialtangential"), PINHOLE),
    **dict.fromkeys((FISHEYE, "equidistant", "equi", "kannala_brandt", "kb4"), FISHEYE),
}
PINHOLE_COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4")  # in OpenCV's order
FISHEYE_COEFFICIENTS = ("k1", "k2", "k3", "k4")


def create_lens(matrix: np.ndarray, distortion: np.ndarray, model: str | None) -> Lens:
    """Create a lens from OpenCV's arrays. `model` is None if the file does not state it.

    Raises:
        InputError: There are 4 coefficients and no `model`, so that both of OpenCV's models fit.
    """
    if model is None and len(distortion) == 4 and distortion.any():
        raise InputError(
            f"The 4 distortion coefficients {distortion.tolist()} may be a fisheye's or a pinhole's. Pass "
            f"--calib-lens {FISHEYE} or {PINHOLE} (lens= in Python), or add the field distortion_model with that value."
        )
    if model == FISHEYE and not distortion[4:].any():  # some tools pad every model to one length
        distortion = distortion[:4]
    return Lens.from_matrix(matrix, distortion, model or PINHOLE)


def get_coefficients(fields: Fields) -> dict[str, float]:
    """Return the distortion coefficients that are separate fields, by name."""
    return {name: fields.get_number(name) for name in PINHOLE_COEFFICIENTS if fields.contains(name)}


def order_coefficients(coefficients: Mapping[str, float], model: str | None = None) -> tuple[tuple[float, ...], str]:
    """Return named coefficients in OpenCV's order, and the lens model.

    If `model` is None, the names determine it: a pinhole has k4 only together with k5 and k6.
    """
    has_pinhole_terms = any(value for name, value in coefficients.items() if name not in FISHEYE_COEFFICIENTS)
    if model is None:
        is_fisheye = coefficients.keys() == set(FISHEYE_COEFFICIENTS) or (
            coefficients.get("k4") and not has_pinhole_terms
        )
        model = FISHEYE if is_fisheye else PINHOLE
    is_rational_incomplete = coefficients.get("k4") and not {"k5", "k6"} <= coefficients.keys()
    if has_pinhole_terms if model == FISHEYE else is_rational_incomplete:
        raise InputError(
            f"The distortion coefficients must be a fisheye's (k1 to k4) or a pinhole's (k1, k2, p1, p2, then k3, then "
            f"k4 to k6), got {dict(coefficients)}."
        )
    if model == FISHEYE:
        return tuple(coefficients.get(name, 0.0) for name in FISHEYE_COEFFICIENTS), model
    ordered = tuple(coefficients.get(name, 0.0) for name in PINHOLE_COEFFICIENTS)
    return next(ordered[:count] for count in (5, 8, 12) if not any(ordered[count:])), model


def read_named_lens(fields: Fields, distortion: tuple[float, ...] = (0.0,) * 5, model: str = PINHOLE) -> Lens:
    """Create a lens whose focal lengths and principal point are separate fields."""
    fx, fy = fields.get_number("fx", "mu", "gamma1"), fields.get_number("fy", "mv", "gamma2")
    return Lens(
        (fx, fy), (fields.get_number("cx", "u0", "ppx"), fields.get_number("cy", "v0", "ppy")), distortion, model
    )
