import cv2
import numpy as np
import pytest

from densedisp_edge.data.disparity_files import read_disparity, write_disparity
from densedisp_edge.errors import InputError

DISPARITY = np.array([[0, 1.5, np.nan], [255.25, np.nan, 7]], np.float32)


@pytest.mark.parametrize("suffix", [".pfm", ".png", ".npy"])
def test_round_trip_distinguishes_zero_from_unknown(tmp_path, suffix):
    write_disparity(tmp_path / f"d{suffix}", DISPARITY)
    np.testing.assert_allclose(read_disparity(tmp_path / f"d{suffix}"), DISPARITY, atol=1 / 256)


def test_write_pfm_is_readable_by_opencv(tmp_path):
    write_disparity(tmp_path / "d.pfm", DISPARITY)
    actual = cv2.imread(str(tmp_path / "d.pfm"), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(actual, np.nan_to_num(DISPARITY, nan=np.inf))


@pytest.mark.parametrize(("header", "byte_order"), [(b"Pf\n3 2\n-0.003922\n", "<"), (b"Pf\r\n3 2\r\n1.0\r\n", ">")])
def test_read_pfm_uses_only_sign_of_scale(tmp_path, header, byte_order):
    (tmp_path / "d.pfm").write_bytes(header + DISPARITY[::-1].astype(f"{byte_order}f4").tobytes())
    np.testing.assert_array_equal(read_disparity(tmp_path / "d.pfm"), DISPARITY)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.pfm", b"Pf\n3 2\n-1\n1234", "truncated"),
        ("d.pfm", b"Pf\n999999 999999\n-1\n", "megapixels"),
        ("d.pfm", b"hello", "no PFM header"),
        ("d.npy", b"", "not a valid NPY"),
        ("d.png", cv2.imencode(".png", np.ones((2, 2), np.uint8))[1].tobytes(), "scale is unknown"),
    ],
)
def test_read_disparity_rejects_invalid_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_disparity(tmp_path / name)


def test_read_disparity_rejects_pickle(tmp_path):
    np.save(tmp_path / "d.npy", np.array([[{}]], object), allow_pickle=True)
    with pytest.raises(InputError, match="NPY"):
        read_disparity(tmp_path / "d.npy")
