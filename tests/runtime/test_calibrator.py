"""Calibration through the library, on real captures and on rendered frames."""

import base64
from dataclasses import replace

import cv2
import numpy as np
import pytest

from densedisp_edge import Calibration, DdeError, __version__
from densedisp_edge.calib.health.inspection import inspect_pair
from densedisp_edge.calib.rectification import Rectifier
from densedisp_edge.calib.target import CalibrationTarget
from densedisp_edge.calib.verdict import Problem
from densedisp_edge.report.visualization import OUTLINE_COLOR
from densedisp_edge.runtime.calibration_page import CalibrationPage
from densedisp_edge.runtime.calibrator import Calibrator, check_output_paths
from densedisp_edge.runtime.frame import StereoFrame
from densedisp_edge.runtime.sources.base import FrameSource
from densedisp_edge.runtime.sources.factory import open_file_source
from densedisp_edge.runtime.sources.files import ImageFileSource, read_image_frame
from rendered_rig import BASELINE_M, CHESSBOARD_CORNERS_M, SQUARE_M, RenderedRig


class RenderedCamera(FrameSource):
    """A live source that shows each pose of the chessboard for two frames."""

    is_live = True
    paths = ()

    def __iter__(self):
        for index, images in enumerate(RenderedRig("pinhole").render_targets(30)):
            yield from [StereoFrame(str(index), *images)] * 2


def calibrate_source(source, target):
    calibrator = Calibrator(source, target)
    assert len(list(calibrator.collect_views())) == calibrator.sample_count
    return calibrator.solve()


def compute_opencv_row_error(frames):
    """Return the row error in pixels of OpenCV's tutorial recipe, on every pair in which it finds the corners."""
    flags = cv2.CALIB_CB_ADAPTIVE_THRESH | cv2.CALIB_CB_NORMALIZE_IMAGE | cv2.CALIB_CB_FAST_CHECK
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 40, 0.001)

    def detect_corners(image):
        gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        is_found, corners = cv2.findChessboardCorners(gray, (9, 6), flags=flags)
        return cv2.cornerSubPix(gray, corners, (5, 5), (-1, -1), criteria) if is_found else None

    detections = [(detect_corners(frame.first), detect_corners(frame.second)) for frame in frames]
    image_points = list(zip(*(pair for pair in detections if pair[0] is not None and pair[1] is not None), strict=True))
    object_points, size = [CHESSBOARD_CORNERS_M.astype(np.float32)] * len(image_points[0]), frames[0].size
    intrinsics = [
        array for points in image_points for array in cv2.calibrateCamera(object_points, points, size, None, None)[1:3]
    ]
    _, *intrinsics, rotation, translation, _, _ = cv2.stereoCalibrate(
        object_points, *image_points, *intrinsics, size, flags=cv2.CALIB_USE_INTRINSIC_GUESS
    )
    rotations = cv2.stereoRectify(*intrinsics, size, rotation, translation)[:2]
    left, right = (
        cv2.undistortPoints(np.reshape(points, (-1, 1, 2)), matrix, distortion, R=rotation)
        for points, matrix, distortion, rotation in zip(
            image_points, intrinsics[::2], intrinsics[1::2], rotations, strict=True
        )
    )
    return np.abs(left - right)[..., 1].mean() * (intrinsics[0][1, 1] + intrinsics[2][1, 1]) / 2


@pytest.mark.parametrize("name", ["opencv", "swapped", "side_by_side", "fisheye"])
def test_real_chessboard_row_error_is_at_most_opencvs(real_data, name):
    groups = open_file_source([real_data / f"calib/chessboard_{name}"]).images.groups
    # The cost of OpenCV's fisheye solver grows with the cube of the pair count, so use 15 pairs at most.
    source = ImageFileSource(groups[:: (len(groups) + 14) // 15])
    solution = calibrate_source(source, CalibrationTarget((9, 6), 0.025))
    frames = {paths[0].name: read_image_frame(paths) for paths in source.images.groups}
    assert solution.row_error_px <= compute_opencv_row_error(list(frames.values()))
    rectifier = Rectifier(solution.calibration, solution.calibration.size)
    for frame in (frame for file_name, frame in frames.items() if file_name not in solution.drop_reasons):
        assert not inspect_pair(rectifier(frame.first, frame.second)).health.invalidates_depth
    if name != "fisheye":  # its images are blurred outside the target
        assert 0.01 < float(solution.calibration.origin["yaw_reference_deviation_deg"]) < 0.2
    assert solution.verdict.grade == ("good" if name in ("opencv", "swapped") else "fair")  # about 10 pairs
    assert solution.calibration.is_swapped == (name == "swapped")
    assert (solution.calibration.cameras.first.model == "fisheye") == (name == "fisheye")


def test_real_charuco_baseline_matches_published_value(real_data):
    source = open_file_source([real_data / "calib/charuco_side_by_side"])
    solution = calibrate_source(source, CalibrationTarget((7, 5), 0.014, 0.0105))
    assert solution.calibration.baseline == pytest.approx(0.0298, rel=0.02)
    assert solution.row_error_px < 0.2
    assert solution.verdict.grade == "good"


@pytest.mark.parametrize(
    ("name", "target", "remedy"),
    [
        ("chessboard_opencv", CalibrationTarget((8, 6), 0.025), "Use --board 9x6."),
        ("charuco_side_by_side", CalibrationTarget((4, 6), 0.014, 0.0105), "Use --board 5x7 --marker 10.5mm"),
    ],
)
def test_wrong_target_on_real_capture_names_right_options(real_data, name, target, remedy):
    source = ImageFileSource(open_file_source([real_data / "calib" / name]).images.groups[:2])
    with pytest.raises(DdeError, match=remedy):
        calibrate_source(source, target)


def test_live_source_stops_at_view_count_and_saves_origin(tmp_path, capsys):
    calibrator = Calibrator(RenderedCamera(), CalibrationTarget((9, 6), SQUARE_M), "pinhole", view_count=10)
    assert sum(calibrator.collect_views()) == 10
    page = CalibrationPage(calibrator)
    response = page.build_response({})
    assert response["metrics"]["Views"] == "10 of 10"
    assert "images" not in page.build_response({"displayed": response["frameId"]})
    for url, corners in zip(response["images"], calibrator.latest_detection[1].image_points_px, strict=True):
        image = cv2.imdecode(np.frombuffer(base64.b64decode(url.split(",")[1]), np.uint8), cv2.IMREAD_COLOR)
        y, x = np.nonzero(np.abs(image - np.array(OUTLINE_COLOR)).max(2) < 60)
        np.testing.assert_allclose([[x.min(), y.min()], [x.max(), y.max()]], [corners.min(0), corners.max(0)], atol=4)

    solution = calibrator.solve({"fps": "30"})
    calibrator.save(solution, tmp_path / "rig.yaml")
    calibration = Calibration.load(tmp_path / "rig.yaml")
    assert calibration.baseline == pytest.approx(BASELINE_M, rel=0.01)
    assert list(calibration.origin.items()) == [
        ("made_by", f"densedisp-edge {__version__}"),
        ("made_on", solution.calibration.origin["made_on"]),
        ("board", "9x6 chessboard of 30 mm squares"),
        ("pairs_used", "10"),
        ("reprojection_error", f"{solution.reprojection_error_px:.3f} px"),
        ("row_error", f"{solution.row_error_px:.3f} px"),
        ("fps", "30"),
        *((key, solution.calibration.origin[key]) for key in ("yaw_reference_deg", "yaw_reference_deviation_deg")),
    ]
    assert "Row error" in (tmp_path / "rig-report.html").read_text()
    assert capsys.readouterr() == ("", "")

    poor_solution = replace(solution, verdict=solution.verdict.prepend_problem(Problem("poor", "Cause.", "Remedy.")))
    with pytest.raises(DdeError, match=r"not stored\. Cause\. Remedy\."):
        calibrator.save(poor_solution, tmp_path / "poor.yaml")
    assert [path.name for path in tmp_path.glob("poor*")] == ["poor-report.html"]
    check_output_paths(tmp_path / "poor.yaml", "dde", False, [])
    (tmp_path / "rig.yaml").unlink()
    with pytest.raises(DdeError, match=r"rig-report\.html exists"):
        check_output_paths(tmp_path / "rig.yaml", "dde", False, [])

    with pytest.raises(KeyboardInterrupt), calibrator.preserve_views(tmp_path / "rig.yaml"):
        raise KeyboardInterrupt
    assert len(list(tmp_path.glob("rig-views-*/*/*.png"))) == 20
