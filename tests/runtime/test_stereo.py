import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from skimage.data import stereo_motorcycle

from densedisp_edge import Calibration, DdeError, Stereo
from densedisp_edge.graph.model_lookup import list_shipped_models


@pytest.fixture(scope="module", params=list_shipped_models())
def stereo(request):
    return Stereo(request.param, max_disparity=64, backend="cpu", threads=2)


@pytest.fixture(scope="module")
def motorcycle():
    left, right, truth = stereo_motorcycle()
    return left[..., ::-1], right[..., ::-1], truth


def test_valid_pixels_of_real_pair_are_accurate(stereo, motorcycle):
    left, right, truth = motorcycle
    result, has_ground_truth = stereo(left, right), np.isfinite(truth)
    is_bad = np.abs(result.disparity - truth) > 2
    assert (result.disparity.dtype, result.disparity.shape) == (np.float32, truth.shape)
    assert result.valid[has_ground_truth].mean() > 0.8
    assert is_bad[has_ground_truth & result.valid].mean() < 0.05 < 0.3 < is_bad[has_ground_truth & ~result.valid].mean()


@pytest.mark.parametrize("corruption", ["covered", "unrelated", "blank", "swapped", "twice"])
def test_mismatched_views_are_invalid(stereo, motorcycle, corruption):
    left, right, _ = motorcycle
    dark = np.random.default_rng(0).integers(0, 6, left.shape, np.uint8)
    pairs = {
        "covered": (left, dark),
        "unrelated": (left, right[::-1, ::-1]),
        "blank": (np.full_like(left, 128),) * 2,
        "twice": (left, left.copy()),
        "swapped": (right, left),
    }
    assert stereo(*pairs[corruption]).valid.mean() < (0.05 if corruption == "swapped" else 0.02)


def test_obstacle_beyond_max_disparity_is_invalid(stereo, motorcycle):
    left, right = (view.copy() for view in motorcycle[:2])
    left[150:350, 300:500] = right[150:350, 230:430] = 250
    result = stereo(left, right)
    assert (result.disparity[result.valid] <= 60).all()
    assert result.valid[150:350, 300:500].mean() < 0.1


def test_pixel_formats_give_identical_results(stereo, scene):
    views = [cv2.cvtColor(view, cv2.COLOR_BGR2GRAY) for view in (scene.left, scene.right)]
    for view in views:
        view[0, 0] = 255
    expected = stereo(*views).disparity

    def make_read_only(view):
        return np.frombuffer(np.dstack([view] * 3).tobytes(), np.uint8).reshape(*view.shape, 3)

    for convert in (
        make_read_only,
        np.asfortranarray,
        lambda view: view[..., None],
        lambda view: cv2.cvtColor(view, cv2.COLOR_GRAY2BGRA),
        lambda view: view.astype(np.uint16) * 257,
    ):
        np.testing.assert_array_equal(stereo(*map(convert, views)).disparity, expected)


@pytest.mark.parametrize("shape", [(1, 1), (2, 77), (77, 3), (16, 16), (17, 33)])
def test_tiny_and_odd_sizes(stereo, shape):
    result = stereo(*np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8))
    assert result.disparity.shape == result.confidence.shape == shape
    assert ((result.disparity >= 0) & (result.disparity <= 64)).all()
    assert ((result.confidence >= 0) & (result.confidence <= 1)).all()


def test_later_frames_do_not_overwrite_results(stereo, scene):
    buffer = scene.left.copy()
    result = stereo(buffer, scene.right)
    view_of_result = stereo(buffer, scene.right).disparity[5:].T
    expected = result.disparity.copy(), result.confidence.copy()
    buffer[:] = 0
    for _ in range(6):
        stereo(scene.right, buffer)
    np.testing.assert_array_equal((result.disparity, result.confidence), expected)
    np.testing.assert_array_equal(view_of_result, expected[0][5:].T)
    np.testing.assert_array_equal(result.image, scene.left)


@pytest.mark.parametrize("is_shared", [False, True], ids=["two objects", "one object"])
def test_concurrent_calls_match_sequential_calls(scene, is_shared):
    pairs = [(scene.left, scene.right), (scene.left[::-1, 9:], scene.right[::-1, 9:])]
    expected = [Stereo(max_disparity=64, backend="cpu", threads=1)(*pair).disparity for pair in pairs]
    first = Stereo(max_disparity=64, backend="cpu", threads=2)
    matchers = [first, first if is_shared else Stereo(max_disparity=64, backend="cpu", threads=3)]
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda stereo, pair: [stereo(*pair).disparity for _ in range(20)], matchers, pairs)
    for disparities, expected_disparity in zip(results, expected, strict=True):
        assert all(np.array_equal(disparity, expected_disparity) for disparity in disparities)


def test_depth_is_metric_where_valid_and_nan_elsewhere(scene):
    calibration = Calibration(size=(203, 117), focal_px=200, centre_px=(101, 58), baseline=0.1)
    result = Stereo(max_disparity=64, backend="cpu", calibration=calibration)(scene.left, scene.right)
    assert 0.3 < result.valid.mean() < 1
    assert np.isnan(result.points[~result.valid]).all()
    assert np.nanmedian(np.abs(result.depth * scene.disparity / 20 - 1)) < 0.05


def test_depth_requires_calibration(stereo, scene):
    with pytest.raises(DdeError, match="need a calibration"):
        _ = stereo(scene.left, scene.right).depth


@pytest.mark.parametrize(
    ("right", "message"),
    [
        (np.zeros((8, 9), np.uint8), "is 8x8 but the right image is 9x8"),
        (None, "cv2.imread gives None"),
        (np.zeros((8, 8), np.float32), "float32"),
        (np.zeros((3, 8, 8), np.uint8), "has shape"),
        (np.zeros((0, 8), np.uint8), "8x0"),
        (np.broadcast_to(np.uint8(0), (9000, 9000)), "megapixels"),
    ],
)
def test_invalid_image_is_rejected(stereo, right, message):
    with pytest.raises(DdeError, match=message):
        stereo(np.zeros((8, 8), np.uint8), right)


@pytest.mark.parametrize(
    "option", [{"max_disparity": 0}, {"max_disparity": 64.5}, {"threads": 0}, {"backend": "tpu"}, {"calibration": "a"}]
)
def test_invalid_argument_is_named_in_error(option):
    with pytest.raises(DdeError, match=next(iter(option))):
        Stereo(**option)


def test_frame_over_memory_limit_is_rejected(monkeypatch):
    monkeypatch.setattr("densedisp_edge.runtime.backends.cpu.backend.MAX_VOLUME_BYTES", 1 << 30)
    with pytest.raises(DdeError, match="limit is 1 GB"):
        Stereo(max_disparity=1024, backend="cpu").plan((16384, 2000))


def test_cpu_backend_does_not_import_torch():
    code = (
        "import sys, numpy; from densedisp_edge import Stereo;"
        "Stereo(max_disparity=64, backend='cpu')(*numpy.zeros((2, 9, 9), 'u1')); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
