"""The configuration of VINS-Fusion, in meters. It names one camodocal file for each camera."""

import logging
from pathlib import Path

import numpy as np

from densedisp_edge.calib.camera_model import CalibrationRecord
from densedisp_edge.calib.formats.fields import Fields, get_common_size
from densedisp_edge.calib.formats.lenses import get_coefficients, order_coefficients, read_named_lens
from densedisp_edge.calib.formats.parsing import read_documents
from densedisp_edge.calib.formats.poses import create_model_from_poses
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Lens
from densedisp_edge.calib.projections import OMNI
from densedisp_edge.errors import InputError

logger = logging.getLogger(__name__)

MODEL_TYPES = {"pinhole": PINHOLE, "pinhole_full": PINHOLE, "kannala_brandt": FISHEYE, "mei": OMNI}


def is_config_file(fields: Fields) -> bool:
    """Return whether `fields` is a configuration that names camera files."""
    return fields.contains("cam0_calib")


def _read_lens(fields: Fields) -> Lens:
    model, projection = fields.get_choice(MODEL_TYPES, "model_type"), fields.get_section("projection_parameters")
    if model == FISHEYE:  # camodocal's k1 is the linear term, which is always 1
        return read_named_lens(projection, tuple(map(projection.get_number, ("k2", "k3", "k4", "k5"))), model)
    distortion = fields.get_section("distortion_parameters")
    if model == OMNI:
        xi = fields.get_section("mirror_parameters").get_number("xi")
        return read_named_lens(projection, (xi, *map(distortion.get_number, ("k1", "k2", "p1", "p2"))), model)
    return read_named_lens(projection, *order_coefficients(get_coefficients(distortion), model))


def _read_camera_file(config: Fields, name: str) -> Fields:
    if not isinstance(file_name := config.values.get(name), str) or "\0" in file_name:
        raise config.create_error((name,), "name a camera file", "Pass the configuration for two cameras.")
    return read_documents([Path(config.source).parent / file_name])[0]


def read_config(*documents: Fields) -> CalibrationRecord:
    """Read the one configuration among `documents`, and the camera files that it names relative to its directory."""
    config, *other_configs = filter(is_config_file, documents)
    if other_configs:
        raise InputError(f"There are {len(other_configs) + 1} VINS-Fusion configurations. Pass only one.")
    cameras = [_read_camera_file(config, name) for name in ("cam0_calib", "cam1_calib")]
    if config.get_number("estimate_extrinsic", default=0):
        logger.warning(
            "%s: estimate_extrinsic is not 0, so body_T_cam0 and body_T_cam1 may be only initial guesses. "
            "Depth is only as accurate as they are.",
            config.source,
        )
    poses = [np.linalg.inv(config.get_transform(name)) for name in ("body_T_cam0", "body_T_cam1")]
    return CalibrationRecord.from_camera_model(
        create_model_from_poses(list(map(_read_lens, cameras)), poses),
        get_common_size(cameras[0], cameras[1]) or config.get_size(),
    )
