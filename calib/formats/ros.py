"""ROS camera_info, in meters: YAML files, ost.txt, and messages from `rostopic echo` or `ros2 topic echo`."""

import re
from dataclasses import replace

import numpy as np
import yaml

from densedisp_edge.calib.camera_model import CalibrationRecord, compute_translation
from densedisp_edge.calib.formats.fields import Fields, get_common_size
from densedisp_edge.calib.formats.lenses import LENS_MODELS, create_lens
from densedisp_edge.calib.formats.poses import create_model_from_rectification
from densedisp_edge.calib.lens import FISHEYE, Lens, Size
from densedisp_edge.errors import InputError
from densedisp_edge.limits import check_size

# Each field's name in a YAML file, in ost.txt and in a message.
MATRIX_NAMES = ("camera_matrix", "K")
DISTORTION_NAMES = ("distortion_coefficients", "distortion", "D")
ROTATION_NAMES = ("rectification_matrix", "rectification", "R")
PROJECTION_NAMES = ("projection_matrix", "projection", "P")


def is_camera_info(fields: Fields) -> bool:
    """Return whether `fields` is from ROS. Scripts also write K, D, R and P, but in any unit."""
    is_message = fields.contains("P") and fields.contains("header", "distortion_model", "binning_x")
    return is_message or fields.contains("projection_matrix", "projection")


def _read_projection(fields: Fields) -> np.ndarray:
    return fields.get_matrix((3, 4), *PROJECTION_NAMES)


def _read_lens(fields: Fields) -> Lens:
    model = fields.get_choice(LENS_MODELS, "distortion_model") if fields.get_text("distortion_model") else None
    return create_lens(fields.get_matrix((3, 3), *MATRIX_NAMES), fields.get_numbers(*DISTORTION_NAMES), model)


def _apply_capture_mode(fields: Fields, lens: Lens, size: Size | None) -> tuple[Lens, Size | None]:
    """Convert from the full sensor, which a message describes, to the cropped and binned images that it comes with."""
    if fields.contains("roi") and (roi := fields.get_section("roi")).get_number("width"):
        x, y = lens.center_px
        lens = replace(lens, center_px=(x - roi.get_number("x_offset"), y - roi.get_number("y_offset")))
        size = roi.get_size()
    binning, binning_y = (max(1, int(fields.get_number(name, default=1))) for name in ("binning_x", "binning_y"))
    if binning != binning_y:
        raise fields.create_error(("binning_y",), f"equal binning_x, which is {binning}")
    if binning > 1 and size:
        lens, size = lens.rescale(1 / binning), (size[0] // binning, size[1] // binning)
        check_size(size, "The binned image size")
    return lens, size


def _find_side(fields: Fields) -> str:
    """Return "left" or "right" if the camera's name or the message's frame says so, and otherwise ""."""
    header = fields.get_section("header") if isinstance(fields.values.get("header"), dict) else fields
    return "".join(re.findall("left|right", header.get_text("frame_id", "camera_name"))[-1:])


def read_camera_info(*documents: Fields) -> CalibrationRecord:
    """Read two cameras in either order.

    The first source is the one whose projection matrix has no translation, unless that is called the right camera.
    """
    # A dump of a topic repeats its message.
    cameras = {(_read_lens(fields), fields.get_text(*PROJECTION_NAMES)): fields for fields in documents}
    if len(documents) != 2 and len(cameras) != 2:
        raise InputError(f"The ROS format needs the camera_info of two cameras, got {len(cameras)}. Pass one for each.")
    first, second = sorted(
        documents if len(documents) == 2 else cameras.values(), key=lambda fields: _read_projection(fields)[:, 3].any()
    )
    translation = compute_translation(_read_projection(first), _read_projection(second))
    if not translation.any():
        raise second.create_error(
            PROJECTION_NAMES,
            "have a baseline in its last column",
            "Each camera was calibrated separately, or one was passed twice. Calibrate them as a stereo pair.",
        )
    if (_find_side(first), _find_side(second)) == ("right", "left") and translation[0]:
        # DepthAI's driver stores the baseline in the left camera's matrix, with either sign.
        first, second, translation = second, first, -np.abs(translation)
    full_size = get_common_size(first, second)
    lenses, sizes = zip(
        *(_apply_capture_mode(fields, _read_lens(fields), full_size) for fields in (first, second)), strict=True
    )
    if sizes[0] != sizes[1]:
        raise InputError(
            f"The cameras' image sizes after roi and binning must be equal, got {sizes[0]} and {sizes[1]}."
        )
    rotations = [fields.get_matrix((3, 3), *ROTATION_NAMES) for fields in (first, second)]
    return CalibrationRecord.from_camera_model(
        create_model_from_rectification(lenses, rotations, translation), sizes[0]
    )


def _serialize_matrix(matrix: np.ndarray) -> dict[str, object]:
    return {"rows": len(matrix), "cols": matrix.shape[1], "data": matrix.ravel().tolist()}


def _select_distortion_model(lens: Lens) -> tuple[str, int]:
    """Return the name and the coefficient count of the smallest ROS model that represents `lens`."""
    if lens.model == FISHEYE:
        return "equidistant", 4
    if any(lens.distortion[8:]):
        raise InputError(
            f"The ros format has no thin prism or tilt coefficients, got {lens.distortion[8:]}. Use another format."
        )
    return ("rational_polynomial", 8) if any(lens.distortion[5:]) else ("plumb_bob", 5)


def _serialize_camera(name: str, size: Size, lens: Lens, rotation: np.ndarray, projection: np.ndarray) -> str:
    distortion_model, coefficient_count = _select_distortion_model(lens)
    content = {
        "image_width": size[0],
        "image_height": size[1],
        "camera_name": name,
        "camera_matrix": _serialize_matrix(lens.matrix),
        "distortion_model": distortion_model,
        "distortion_coefficients": _serialize_matrix(np.array([(*lens.distortion, 0.0)[:coefficient_count]])),
        "rectification_matrix": _serialize_matrix(rotation),
        "projection_matrix": _serialize_matrix(projection),
    }
    return yaml.safe_dump(content, default_flow_style=None, sort_keys=False)


def serialize_camera_info(record: CalibrationRecord, _suffix: str) -> list[str]:
    """Return the text of left.yaml and of right.yaml. The first source of `record` must be the left camera."""
    if record.size is None:
        raise InputError("The ros format needs the image size, but size is None. Pass size= to Calibration.load.")
    left, right = record.compute_projections()
    return [
        _serialize_camera("left", record.size, record.camera_model.first, *left),
        _serialize_camera("right", record.size, record.camera_model.second, *right),
    ]
