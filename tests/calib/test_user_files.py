"""The cases in the data set's user_files, which follow the layouts of published calibration files."""

import json

import numpy as np
import pytest

from densedisp_edge import Calibration, DdeError

CASE_NAMES = """
basalt kalibr-wide key-names key-names-fe luxonis maps-npz matlab npy-folder npz orbslam2 orbslam3 orbslam3-rectified
realsense ros-echo ros-ost size-height-first stated-unit three-files vertical vins zed-disto-both zed-disto-only
zed-fisheye
"""


@pytest.mark.parametrize("name", CASE_NAMES.split())
def test_probes_triangulate_within_one_percent(real_data, tmp_path, name):
    directory = real_data / "user_files"
    case = json.loads((directory / "expected.json").read_text())[f"{name}-a"]
    size = tuple(case["size"])
    loaded = Calibration.load([directory / file_name for file_name in case["files"]], unit=case["unit_to_give"])
    assert loaded.size == (size if case.get("states_size", True) else None)
    loaded.save(tmp_path / "rig.yaml")
    first_px, second_px, distances_m = (
        [probe[key] for probe in case["probes"]] for key in ("first_px", "second_px", "distance_m")
    )
    for calibration in (loaded, Calibration.load(tmp_path / "rig.yaml")):
        points = calibration.triangulate_points(first_px, second_px, size=size)
        assert np.linalg.norm(points, axis=1) == pytest.approx(distances_m, rel=0.01)
        assert calibration.baseline == pytest.approx(case["baseline_m"], rel=1e-3)
        assert calibration.focal_px == pytest.approx(case["focal_px"], rel=0.01)


def test_maps_without_geometry_are_rejected(real_data):
    with pytest.raises(DdeError, match="no baseline or focal length"):
        Calibration.load(real_data / "user_files/maps-xml-a.xml")
