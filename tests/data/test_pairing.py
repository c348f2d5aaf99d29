from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from densedisp_edge.data.file_names import parse_timestamp_ns
from densedisp_edge.data.pairing import pair_files, split_by_camera
from densedisp_edge.errors import InputError

UNIX_NS = 1403715273_000000000


def make_paths(directory, stems):
    return [Path(directory, f"{stem}.png") for stem in (stems.split() if isinstance(stems, str) else stems)]


@pytest.mark.parametrize(
    ("first", "second", "has_notice"),
    [
        ("1 2", "1 2", False),
        ("1 2", "001 002", False),
        ("left01 left02", "Right01 Right02", False),
        ("imgL1 imgL2", "imgR1 imgR2", False),
        ("imgl1 LImage2", "imgr1 RImage2", False),
        ("a_L b_L", "a_R b_R", False),
        ("d l r", "d l r", False),
        ("cam0_5 cam0_6", "cam1_5 cam1_6", False),
        ("left_cam_1 left_cam_2", "right_cam_1 right_cam_2", False),
        ("0_shot_device0 1_shot_device0", "0_shot_device2 1_shot_device2", False),
        ("left_1 left_2", "disp_1 disp_2", False),
        ("caf\u00e9", "cafe\u0301", False),
        ("817612070540_1 817612070540_2", "817612071234_1 817612071234_2", True),
        ("a_1 a_2", "b_1 b_2", True),
        ("DSC_0101 DSC_0102 DSC_0104", "DSC_0457 DSC_0458 DSC_0460", True),
        ("1403715273262 1403715273312", "1403715273265 1403715273311", True),
        ("1403715273.262142 1403715273.312143", "1403715273.262142 1403715273.313", True),
        ("L_20240131_235959_999 L_20240201_000000_099", "R_20240201_000000_002 R_20240201_000000_101", True),
    ],
)
def test_pair_files_finds_partners(first, second, has_notice):
    first, second = make_paths("a", first), make_paths("b", second)
    pairing = pair_files(first, second[::-1])
    assert pairing.pairs == list(zip(first, second, strict=True))
    assert not pairing.excluded
    assert bool(pairing.notice) == has_notice


@pytest.mark.parametrize(
    ("first", "second", "excluded"),
    [
        ("1 2", "1 3", "2 3"),
        ("cam1 cam2", "cam2 cam3", "cam1 cam3"),
        ("a b d", "a b r", "d r"),
        ("1.05 2.5", "1.5 2.5", "1.05 1.5"),
        ("x_1 x_2 x_3", "y_1 y_2 y_4", "x_3 y_4"),
        (
            "20240101_120000_1 20240101_120000_2",
            "20240101_120000_2 20240101_120000_10",
            "20240101_120000_1 20240101_120000_10",
        ),
        ("10.000 10.100 preview", "10.002 10.101", "preview"),
    ],
)
def test_pair_files_excludes_unpaired_files(first, second, excluded):
    assert [path.stem for path in pair_files(make_paths("a", first), make_paths("b", second)).excluded] == (
        excluded.split()
    )


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("5", "6", "no partner"),
        ("1 2", "3 4", "no partner"),
        ("0 1 2 3", "1 2 3 4", r"offset by \+1"),
        ("0 2 4", "1 3 5", r"offset by \+1"),
        ("1 2 3", "11 12 14", "no partner"),
        ("10.000 10.050 10.100", "10.025 10.075 10.125", "within 12.5 ms"),
        ("20240101_120000 20240101_120010", "20240101_120001 20240101_120011", "within 100 ms"),
        ("1403715273_100 1403715273_200", "1403715299_100 1403715299_200", "capture times"),
    ],
)
def test_pair_files_rejects_different_frames(first, second, message):
    with pytest.raises(InputError, match=message):
        pair_files(make_paths("a", first), make_paths("b", second))


def test_pair_files_rejects_duplicate_stems():
    with pytest.raises(InputError, match="same stem"):
        pair_files([Path("a/1.png"), Path("a/1.jpg")], [Path("b/1.png")])


@pytest.mark.parametrize(
    "stem",
    [
        "1403715273062",
        "1403715273062000",
        "left_1403715273062000000",
        "1403715273.062",
        "1403715273_62000000",
        "cam0_7_1403715273_062",
    ],
)
def test_parse_timestamp_accepts_any_unix_unit(stem):
    assert parse_timestamp_ns(Path(f"{stem}.png")) == UNIX_NS + 62_000_000


@given(st.lists(st.tuples(st.sampled_from([0, 1, None, None]), st.integers(-5000, 5000)), max_size=30))
def test_pair_files_matches_timestamps_despite_drops(frames):
    """Each frame has the camera that dropped it, if any, and a skew in microseconds."""
    cameras, expected = ([], []), []
    for index, (dropping_camera, skew_us) in enumerate([(None, 1)] * 31 + frames):
        timestamp = UNIX_NS + index * 50_000_000
        pair = Path(f"a/{timestamp}.png"), Path(f"b/{timestamp + 1000 * skew_us}.png")
        for camera in {0, 1} - {dropping_camera}:
            cameras[camera].append(pair[camera])
        if dropping_camera is None:
            expected.append(pair)
    pairing = pair_files(*cameras)
    assert pairing.pairs == expected
    assert len(pairing.excluded) == sum(map(len, cameras)) - 2 * len(expected)


def test_pair_files_handles_long_sequence():
    timestamps = UNIX_NS + 50_000_000 * np.arange(20_000)
    first, second = make_paths("a", timestamps), make_paths("b", timestamps[1:] + 3_000_000)
    assert pair_files(first, second).pairs == list(zip(first[1:], second, strict=True))


@pytest.mark.parametrize(
    ("stems", "expected"),
    [
        ("left1 right1 imgL2 imgR2 bright upright", ("left1 imgL2", "right1 imgR2")),
        ("0_device2 0_device0", ("0_device0", "0_device2")),
        ("cam1_left cam0_right", ("cam1_left", "cam0_right")),
        ("cam1 cam2 cam3", None),
        ("wall1 car1 left_right", None),
    ],
)
def test_split_by_camera_uses_labels(stems, expected):
    assert split_by_camera(make_paths("a", stems)) == (
        expected and tuple(make_paths("a", camera) for camera in expected)
    )
