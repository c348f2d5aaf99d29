"""The EEPROM dump of a Luxonis OAK camera, from DepthAI's `eepromToJsonFile`, by default in centimeters."""

import numpy as np

from densedisp_edge.calib.camera_model import CalibrationRecord
from densedisp_edge.calib.formats.fields import Fields, get_common_size
from densedisp_edge.calib.formats.lenses import create_lens
from densedisp_edge.calib.formats.poses import create_model_from_poses, create_transform
from densedisp_edge.calib.lens import FISHEYE, PINHOLE, Lens
from densedisp_edge.errors import InputError
from densedisp_edge.units import METERS_PER_UNIT

CAMERA_TYPES = {"0": PINHOLE, "1": FISHEYE}
LENGTH_UNITS = {"0": "m", "1": "cm", "2": "mm", "3": "in"}  # only newer dumps state one
NO_SOCKET = "-1"
DEFAULT_SOCKETS = {"leftCameraSocket": "1", "rightCameraSocket": "2"}


def _read_lens(fields: Fields) -> Lens:
    model = fields.get_choice(CAMERA_TYPES, "cameraType", default="0")
    return create_lens(fields.get_matrix((3, 3), "intrinsicMatrix"), fields.get_numbers("distortionCoeff"), model)


def _follow_links(cameras: dict[str, Fields], socket: str) -> dict[str, np.ndarray]:
    """Return the transforms [4,4] from the camera at `socket` to itself and to each camera that its links lead to."""
    transforms = {socket: np.eye(4)}
    while socket in cameras:
        extrinsics = cameras[socket].get_section("extrinsics")
        if (next_socket := extrinsics.get_text("toCameraSocket")) in (NO_SOCKET, *transforms):
            break
        unit = extrinsics.get_choice(LENGTH_UNITS, "lengthUnit", default="1")
        translation_m = extrinsics.get_numbers("translation", count=3) * METERS_PER_UNIT[unit]
        link = create_transform(extrinsics.get_matrix((3, 3), "rotationMatrix"), translation_m)
        transforms[next_socket] = link @ transforms[socket]
        socket = next_socket
    return transforms


def read_eeprom_dump(fields: Fields) -> CalibrationRecord:
    """Read the stereo pair. Its cameras may be linked in either direction, or through other cameras."""
    entries = fields.get_list("cameraData")
    if not all(isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], int | str) for entry in entries):
        raise fields.create_error(("cameraData",), "be a list of [socket, camera] pairs")
    cameras = {str(socket): fields.create_section(f"cameraData[{socket}]", camera) for socket, camera in entries}
    stereo = fields.get_section("stereoRectificationData") if fields.contains("stereoRectificationData") else fields
    sockets = [
        stereo.get_text(name, default=NO_SOCKET).replace(NO_SOCKET, default)
        for name, default in DEFAULT_SOCKETS.items()
    ]
    if not cameras.keys() >= set(sockets):
        raise InputError(f"cameraData must contain the stereo pair's sockets {sockets}, got {list(cameras)}.")
    from_left, from_right = (_follow_links(cameras, socket) for socket in sockets)
    if (common_socket := next((socket for socket in from_left if socket in from_right), None)) is None:
        raise InputError(f"No toCameraSocket links the sockets {sockets}. Calibrate them as a stereo pair.")
    left, right = (cameras[socket] for socket in sockets)
    poses = [np.linalg.inv(transforms[common_socket]) for transforms in (from_left, from_right)]
    return CalibrationRecord.from_camera_model(
        create_model_from_poses([_read_lens(left), _read_lens(right)], poses), get_common_size(left, right)
    )
