"""The rig file, which is this package's own format. Every key that it stores is spelled out in this module."""

import json
from dataclasses import replace
from typing import Any

import yaml

from densedisp_edge.calib.camera_model import CalibrationRecord, StereoCameraModel
from densedisp_edge.calib.formats.fields import Fields
from densedisp_edge.calib.lens import Lens

VERSION_KEY, VERSION = "dde_rig", 2
HEADER = """\
# A stereo rig. The cameras are in the order of their sources, which need not be left and right.
# A point X in the first camera's frame is rotation_vector(X) + translation_m in the second's.
"""


def _read_lens(fields: Fields) -> Lens:
    (fx, fy), (cx, cy) = (fields.get_numbers(name, count=2).tolist() for name in ("focal_px", "centre_px"))
    return Lens((fx, fy), (cx, cy), tuple(fields.get_numbers("distortion").tolist()), fields.get_text("model"))


def _read_mode(fields: Fields) -> CalibrationRecord:
    camera_model = StereoCameraModel.from_pose(
        _read_lens(fields.get_section("first")),
        _read_lens(fields.get_section("second")),
        fields.get_numbers("rotation_vector", count=3),
        fields.get_numbers("translation_m", count=3),
    )
    return CalibrationRecord.from_camera_model(camera_model, fields.get_size("size"))


def read_rig_file(fields: Fields) -> CalibrationRecord:
    """Read a rig file. Entries of `origin` that are not scalars are ignored."""
    if fields.get_number(VERSION_KEY) > VERSION:
        raise fields.create_error(
            (VERSION_KEY,), f"be at most {VERSION}", "The file is from a later version. Upgrade densedisp-edge."
        )
    origin = fields.get_section("origin").values if fields.contains("origin") else {}
    return replace(
        _read_mode(fields),
        other_modes=tuple(
            map(_read_mode, fields.get_sections("other_modes") if fields.contains("other_modes") else ())
        ),
        origin={key: value for key, value in origin.items() if isinstance(value, str)},
    )


def _serialize_lens(lens: Lens) -> dict[str, Any]:
    return {"model": lens.model, "focal_px": lens.focal_px, "centre_px": lens.center_px, "distortion": lens.distortion}


def _serialize_mode(record: CalibrationRecord) -> dict[str, Any]:
    return {
        **({"size": record.size} if record.size else {}),
        "first": _serialize_lens(record.camera_model.first),
        "second": _serialize_lens(record.camera_model.second),
        "rotation_vector": record.camera_model.rotation_vector,
        "translation_m": record.camera_model.translation_m,
    }


def _dump_yaml(content: dict[str, Any], default_flow_style: bool | None) -> str:
    # The JSON round trip converts NumPy scalars to built-in types, and prevents YAML aliases for shared tuples.
    content = json.loads(json.dumps(content, default=lambda number: number.item()))
    return yaml.safe_dump(content, default_flow_style=default_flow_style, sort_keys=False, width=120)


def _select_version(record: CalibrationRecord) -> int:
    """Return the lowest version that can store `record`. Version 2 adds vertical rigs and the lenses OpenCV lacks."""
    models = [mode.camera_model for mode in (record, *record.other_modes)]
    has_opencv_lenses = all(lens.is_opencv_model for model in models for lens in (model.first, model.second))
    return 1 if has_opencv_lenses and not any(model.is_vertical for model in models) else 2


def serialize_rig_file(record: CalibrationRecord, _suffix: str) -> list[str]:
    """Return the text of the rig file, as a list of one element."""
    content = {VERSION_KEY: _select_version(record), **_serialize_mode(record)}
    if record.other_modes:
        content["other_modes"] = [_serialize_mode(mode) for mode in record.other_modes]
    origin_text = _dump_yaml({"origin": dict(record.origin)}, default_flow_style=False) if record.origin else ""
    return [HEADER + _dump_yaml(content, default_flow_style=None) + origin_text]
