"""Writing of OpenCV FileStorage files. `generic` reads them."""

import cv2
import numpy as np

from densedisp_edge.calib.camera_model import CalibrationRecord
from densedisp_edge.errors import InputError


def serialize_file_storage(record: CalibrationRecord, suffix: str) -> list[str]:
    """Return FileStorage text as a list of one element: XML if `suffix` is .xml, otherwise YAML.

    Cameras 1 and 2 are in the order of the sources, as in the output of OpenCV's stereo_calib sample.
    """
    model, focal_px = record.camera_model, record.rectified.focal_px
    if model.first.model != model.second.model:
        raise InputError(
            f"The opencv format needs one lens model for both cameras, got {model.first.model} and "
            f"{model.second.model}. Use another format."
        )
    (first_rotation, first_projection), (second_rotation, second_projection) = record.compute_projections()
    signed_baseline_m = -second_projection[0, 3] / focal_px
    entries = {
        "R": model.rotation,
        "T": np.reshape(model.translation_m, (3, 1)),
        "M1": model.first.matrix,
        "D1": [model.first.distortion],
        "M2": model.second.matrix,
        "D2": [model.second.distortion],
        "R1": first_rotation,
        "R2": second_rotation,
        "P1": first_projection,
        "P2": second_projection,
        "Q": [
            [1, 0, 0, -first_projection[0, 2]],
            [0, 1, 0, -first_projection[1, 2]],
            [0, 0, 0, focal_px],
            [0, 0, 1 / signed_baseline_m, -(first_projection[0, 2] - second_projection[0, 2]) / signed_baseline_m],
        ],
    }
    storage = cv2.FileStorage(
        ".xml" if suffix.lower() == ".xml" else ".yml", cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY
    )
    storage.write("unit", "m")
    storage.write("distortion_model", model.first.model)
    for name, pixel_count in zip(("image_width", "image_height"), record.size or (), strict=False):
        storage.write(name, pixel_count)
    for name, matrix in entries.items():
        storage.write(name, np.array(matrix, float))
    return [storage.releaseAndGetString()]
