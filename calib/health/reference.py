"""The yaw that the fit found while the rig was good, and the change of yaw since then.

A lens model's error imitates a yaw, so only a change from this reference is real. The imitation varies with the
scene. Each sample therefore has a signature of its scene, and the errors of samples with similar signatures are
modeled as correlated: they cancel between the reference and the present, and they do not average out.
"""

import hashlib
import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from platformdirs import user_state_path

from densedisp_edge.calib.calibration import Calibration
from densedisp_edge.calib.health.inspection import get_origin_angle
from densedisp_edge.calib.health.matching import Pyramid
from densedisp_edge.calib.health.rotation_fit import YAW, RotationFit
from densedisp_edge.files import write_atomically

SIGNATURE_SIZE = (12, 8)
SIMILARITY_SCALE = 0.15  # the decrease in the signatures' correlation that divides the similarity by e
SHARED_BIAS_FRACTION = 0.95  # of the variance among scenes, between samples of one scene
NOVEL_SIMILARITY = 0.5
# A sample set takes every frame at first, and then only new scenes.
INITIAL_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 10, 24
PRIOR_DEVIATION = 0.1  # of the false yaw, in radians; it is uninformative
VERSION = 1
# In a calibration's `origin`, so that a rig file takes its reference to another machine.
YAW_KEY, DEVIATION_KEY = "yaw_reference_deg", "yaw_reference_deviation_deg"

logger = logging.getLogger(__name__)


class YawSample(NamedTuple):
    """One frame's yaw, deviations and residual, as in `RotationFit`, and its scene's signature as a unit vector."""

    yaw: float
    noise: float
    bias: float
    residual_px: float
    signature: np.ndarray


def create_sample(fit: RotationFit, view: Pyramid) -> YawSample:
    """Return the sample of a frame whose left view is `view`."""
    coarse = view.images[-1]
    block_size = np.maximum(np.floor_divide(coarse.shape[::-1], SIGNATURE_SIZE), 1)
    width, height = block_size * SIGNATURE_SIZE  # OpenCV is fast only for an integer ratio
    thumbnail = cv2.resize(coarse[:height, :width], SIGNATURE_SIZE, interpolation=cv2.INTER_AREA).astype(float)
    signature = (thumbnail - thumbnail.mean(1, keepdims=True)).ravel()  # most scenes share their vertical gradient
    return YawSample(
        float(fit.rotation[YAW]),
        fit.yaw_noise,
        fit.yaw_bias,
        fit.residual_px,
        signature / (np.linalg.norm(signature) or 1),
    )


def _compute_similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.exp((first @ second.T - 1) / SIMILARITY_SCALE)


def is_informative(sample: YawSample, samples: Sequence[YawSample]) -> bool:
    """Return whether a set of `samples` should take `sample`."""
    if not INITIAL_SAMPLE_COUNT <= len(samples) < MAX_SAMPLE_COUNT:
        return len(samples) < INITIAL_SAMPLE_COUNT
    signatures = np.array([other.signature for other in samples])
    return bool(_compute_similarity(signatures, sample.signature).max() < NOVEL_SIMILARITY)


def estimate_yaw_change(reference: Sequence[YawSample], samples: Sequence[YawSample]) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the yaw of `samples` minus that of `reference`, by generalized least squares.

    Returns:
        The change and its standard deviation, each float [len(samples)]. Entry `n` uses the first `n + 1` samples.
        With an empty `reference`, it is the yaw itself.
    """
    yaws, noises, biases, _, signatures = map(np.array, zip(*reference, *samples, strict=True))
    correlations = SHARED_BIAS_FRACTION * _compute_similarity(signatures, signatures)
    np.fill_diagonal(correlations, 1)
    covariance = correlations * np.outer(biases, biases) + np.diag(noises**2) + (PRIOR_DEVIATION**2 if reference else 0)
    is_changed = np.arange(len(yaws)) >= len(reference)
    # Whitening by the Cholesky factor conditions each sample on the earlier ones, so every prefix is a solution.
    regressor, values = np.linalg.solve(np.linalg.cholesky(covariance), np.column_stack([is_changed, yaws])).T
    precisions = np.cumsum(regressor[is_changed] ** 2)
    return np.cumsum((regressor * values)[is_changed]) / precisions, precisions**-0.5


def format_origin_entries(yaw: float, deviation: float) -> dict[str, str]:
    """Return the entries of a calibration's `origin` for a reference in radians."""
    return {YAW_KEY: f"{math.degrees(yaw):.4f}", DEVIATION_KEY: f"{math.degrees(deviation):.4f}"}


def get_reference_path(calibration: Calibration) -> Path:
    """Return the file for the reference of `calibration`, named after its geometry and its own reference."""
    numbers = [*(calibration.size or ()), calibration.baseline, get_origin_angle(calibration, YAW_KEY) or 0]
    for lens, rotation in calibration.cameras.lenses_and_rotations:
        numbers += [*lens.focal_px, *lens.center_px, *lens.distortion, *rotation.ravel()]
    digest = hashlib.sha256((np.round(numbers, 6) + 0.0).tobytes()).hexdigest()[:16]  # the addition removes -0.0
    return Path(os.environ.get("DDE_STATE") or user_state_path("densedisp-edge")) / "references" / f"{digest}.json"


def _parse_reference(content: bytes) -> list[YawSample]:
    stored = json.loads(content)
    if stored["version"] != VERSION:
        raise ValueError(f"its version is {stored['version']!r}")
    samples = []
    for entry in stored["samples"][:MAX_SAMPLE_COUNT]:
        yaw, noise, bias, residual_px = (float(entry[key]) for key in ("yaw", "noise", "bias", "residual_px"))
        signature = np.array(entry["signature"], float).reshape(math.prod(SIGNATURE_SIZE))
        if not (np.abs([yaw, noise, bias, *signature]).max() <= 1 and noise > 0):
            raise ValueError("a value is out of range")
        samples.append(YawSample(yaw, noise, bias, residual_px, signature / (np.linalg.norm(signature) or 1)))
    return samples


def load_reference(calibration: Calibration) -> list[YawSample]:
    """Return the samples that earlier runs stored, or else the one in `calibration.origin`, or else none."""
    path = get_reference_path(calibration)
    try:
        if samples := _parse_reference(path.read_bytes()):
            return samples
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, KeyError, RecursionError, TypeError, ValueError) as error:
        logger.warning(f"Cannot read the yaw reference {path} ({error}). A new one will be taken.")
    yaw, deviation = (get_origin_angle(calibration, key) for key in (YAW_KEY, DEVIATION_KEY))
    if yaw is None or not deviation:
        return []
    return [YawSample(yaw, abs(deviation), 0.0, 0.0, np.zeros(math.prod(SIGNATURE_SIZE)))]


def save_reference(calibration: Calibration, samples: Sequence[YawSample]) -> None:
    """Store `samples` atomically. Raise OSError if the state directory is not writable."""
    entries = [
        {
            "yaw": sample.yaw,
            "noise": sample.noise,
            "bias": sample.bias,
            "residual_px": sample.residual_px,
            "signature": sample.signature.round(3).tolist(),
        }
        for sample in samples
    ]
    write_atomically(get_reference_path(calibration), json.dumps({"version": VERSION, "samples": entries}).encode())
