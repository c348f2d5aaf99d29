"""Detecting that the images show another target than the expected one."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from densedisp_edge.calib.chessboard_grid import GridExtent, classify_grid
from densedisp_edge.calib.solver import solve_calibration
from densedisp_edge.calib.target import CalibrationTarget
from densedisp_edge.calib.target_identifier import TargetIdentifier
from rendered_rig import generate_observations

SQUARE_PX = 20
CHESSBOARD = np.kron(
    np.pad(np.indices((7, 10)).sum(0) % 2 * 210 + 20, 2, constant_values=230), np.ones((SQUARE_PX,) * 2)
).astype(np.uint8)
# The 9x6 inner corners, and one line on the chessboard's border at each side.
LATTICE = (np.moveaxis(np.indices((8, 11))[::-1], 0, 2) + 2) * SQUARE_PX - 0.5


def render_charuco(shape, dictionary, is_legacy=False):
    board = cv2.aruco.CharucoBoard(shape, 40, 30, cv2.aruco.getPredefinedDictionary(dictionary))
    board.setLegacyPattern(is_legacy)
    return np.pad(board.generateImage((40 * shape[0], 40 * shape[1])), 30, constant_values=255)


def create_identifier(expected, gray, image_count=2):
    identifier = TargetIdentifier(expected)
    for _ in range(image_count):
        identifier.add_image(cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR))
    return identifier


@pytest.mark.parametrize(
    ("gray", "grid", "extent"),
    [
        (CHESSBOARD, LATTICE[1:-1, 1:-1], GridExtent.COMPLETE),
        (255 - CHESSBOARD, LATTICE[1:-1, 1:-1], GridExtent.COMPLETE),
        (CHESSBOARD, LATTICE[2:-1, 1:-1], GridExtent.PARTIAL),
        (CHESSBOARD, LATTICE[1:-1, 1:-2], GridExtent.PARTIAL),
        (CHESSBOARD, LATTICE[1:, 1:-1], GridExtent.INVALID),
        (CHESSBOARD[:, : 11 * SQUARE_PX], LATTICE[1:-1, 1:-2], GridExtent.UNKNOWN),
        (CHESSBOARD // 64, LATTICE[1:-1, 1:-1], GridExtent.COMPLETE),
        (CHESSBOARD, LATTICE[1:-1:2, 1:-1:2], GridExtent.INVALID),
        (CHESSBOARD, LATTICE[1:4, 1:-1:3], GridExtent.INVALID),
        (
            CHESSBOARD // np.where(np.arange(14 * SQUARE_PX) < 140, 5, 1).astype(np.uint8),
            LATTICE[1:-1, 1:-1],
            GridExtent.COMPLETE,
        ),
    ],
)
def test_classify_grid_finds_chessboard_border(gray, grid, extent):
    assert classify_grid(gray, grid) == extent


def test_part_of_chessboard_is_not_detected():
    image = cv2.cvtColor(CHESSBOARD, cv2.COLOR_GRAY2BGR)
    assert CalibrationTarget((6, 9), 0.03).detect_corners("", image, image).is_whole_chessboard
    assert "--board" in CalibrationTarget((5, 4), 0.03).detect_corners("", image, image)


@pytest.mark.parametrize(
    ("expected", "gray", "remedy"),
    [
        (CalibrationTarget((6, 9), 0.04), CHESSBOARD, None),
        (CalibrationTarget((10, 7), 0.04), CHESSBOARD, "Use --board 9x6."),
        (CalibrationTarget((10, 7), 0.04, 0.03), CHESSBOARD, "Use --board 9x6 without --marker."),
        (CalibrationTarget((9, 6), 0.04), CHESSBOARD[:, : 11 * SQUARE_PX], None),
        (CalibrationTarget((7, 5), 0.04, 0.03), render_charuco((5, 7), cv2.aruco.DICT_4X4_50), None),
        (CalibrationTarget((5, 7), 0.04, 0.03), render_charuco((5, 7), cv2.aruco.DICT_4X4_50)[:240], None),
        (CalibrationTarget((4, 6), 0.04), render_charuco((5, 7), cv2.aruco.DICT_4X4_50), "--board 5x7 --marker"),
        (CalibrationTarget((5, 7), 0.04, 0.01), render_charuco((5, 7), cv2.aruco.DICT_4X4_50), "--marker 29"),
        (
            CalibrationTarget((7, 5), 0.04, 0.03),
            render_charuco((8, 6), cv2.aruco.DICT_4X4_50, is_legacy=True),
            "--board 8x6 --marker 30mm",
        ),
        (
            CalibrationTarget((5, 7), 0.04, 0.03),
            render_charuco((12, 9), cv2.aruco.DICT_5X5_100),
            "--board 12x9 --marker 30mm --dictionary 5X5_100",
        ),
    ],
)
def test_identifier_names_right_options(expected, gray, remedy):
    mismatch = create_identifier(expected, gray).find_mismatch([])
    assert mismatch is None if remedy is None else remedy in mismatch.remedy


def test_part_of_larger_chessboard_makes_accurate_fit_poor():
    solution = solve_calibration(list(generate_observations(12)), (640, 480), "pinhole")
    expected, verdict = CalibrationTarget((5, 4), 0.03), solution.verdict
    assert create_identifier(expected, CHESSBOARD, 1).amend_verdict(verdict, solution.observations).grade == "good"
    identifier = create_identifier(expected, CHESSBOARD)
    amended = identifier.amend_verdict(verdict, solution.observations)
    assert (amended.grade, amended.problems[0].remedy) == ("poor", "Use --board 9x6.")
    confirmed = [replace(observation, is_whole_chessboard=True) for observation in solution.observations]
    assert identifier.amend_verdict(verdict, confirmed).grade == "good"
