"""Whole frames on the native backend, compared with the CPU backend."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import emulation
from convolution_checks import create_unusual_model
from densedisp_edge import Calibration, DdeError, Stereo, Stream
from densedisp_edge.calib.camera_model import StereoCameraModel
from densedisp_edge.calib.health.state import Health
from densedisp_edge.calib.lens import Lens
from densedisp_edge.calib.rectification import Rectifier
from densedisp_edge.runtime.backends.base import InputPair
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.driver import CudaStream, get_gpu
from densedisp_edge.runtime.backends.parity import TOLERANCES, compute_agreement, generate_check_pair
from densedisp_edge.runtime.sources.files import ImageFileSource

SIZE, MAX_DISPARITY = (75, 45), 32
PAIR = generate_check_pair(SIZE, MAX_DISPARITY)
RECTIFIED_RIG = Calibration(size=SIZE, focal_px=60, centre_px=(36, 22), baseline=0.1, disparity_offset_px=-3)
LENS = Lens((60, 60), (37, 22), (0.3, 0, 0, 0))
DISTORTED_RIG = Calibration.from_camera_model(StereoCameraModel(LENS, LENS, (0, 0, 0.01), (-0.1, 0, 0)), SIZE)
RESULT_ARRAYS = ("disparity", "confidence", "image", "valid", "trusted_disparity", "depth", "points")


def create_stereos(model="fast", **options):
    return [Stereo(model, max_disparity=MAX_DISPARITY, backend=name, **options) for name in ("native", "cpu")]


@pytest.fixture(scope="session")
def stereos():
    """Return a native and a CPU Stereo with the same calibration."""
    return create_stereos(calibration=RECTIFIED_RIG)


def assert_results_close(actual, expected):
    """Apply fp16's tolerance. test_backends.py checks the operators more tightly, with float32 convolutions."""
    assert (
        compute_agreement(expected, actual.disparity, actual.confidence, TOLERANCES["fp16"])
        >= TOLERANCES["fp16"].min_agreement
    )
    assert np.median(np.abs(actual.disparity - expected.disparity)) < 0.05


def upload_image(image):
    with get_gpu().activate():
        return DeviceArray.from_host(image, CudaStream(get_gpu()))


@pytest.mark.parametrize("model", ["fast", "accurate"])
def test_shipped_model_agrees_with_cpu(model, thread_order):
    actual, expected = (stereo(*generate_check_pair((53, 29), MAX_DISPARITY)) for stereo in create_stereos(model))
    assert expected.valid.any()
    assert_results_close(actual, expected)


def test_unusual_genotype_agrees_with_cpu():
    assert_results_close(*(stereo(*PAIR) for stereo in create_stereos(create_unusual_model())))


def convert_to_12_bits(image):
    wide_image = image.astype(np.uint16) * 16
    wide_image[3, 3] = 65535  # a hot pixel
    return wide_image


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image[..., 1],
        lambda image: image[::-1, :, :1],
        lambda image: cv2.cvtColor(image, cv2.COLOR_BGR2BGRA),
        convert_to_12_bits,
        lambda image: convert_to_12_bits(image[..., 1]) * 4,
        lambda image: np.dstack([convert_to_12_bits(image), np.full(SIZE[::-1], 65535, np.uint16)]),
    ],
    ids=["gray", "strided gray", "bgra", "12-bit bgr", "14-bit gray", "12-bit bgra"],
)
def test_pixel_format_converts_like_cpu(stereos, convert):
    actual, expected = (stereo(*map(convert, PAIR)) for stereo in stereos)
    np.testing.assert_array_equal(actual.image, expected.image)
    assert_results_close(actual, expected)


@pytest.mark.parametrize("rig", [DISTORTED_RIG, DISTORTED_RIG.reversed()], ids=["distorted", "swapped"])
def test_rectification_and_border_agree_with_cpu(rig):
    actual, expected = (stereo(*PAIR[:: -1 if rig.is_swapped else 1]) for stereo in create_stereos(calibration=rig))
    assert np.abs(actual.image.astype(int) - expected.image).max() <= 2
    assert ((actual.confidence == 0) == (expected.confidence == 0)).mean() > 0.98
    assert not actual.valid[~actual.image.any(2)].any()
    assert np.abs(actual.disparity - expected.disparity)[expected.valid].mean() < 0.1


def test_result_arrays_are_consistent_and_not_overwritten(stereos):
    actual = stereos[0](*PAIR)
    expected = replace(
        actual, disparity=actual.disparity.copy(), confidence=actual.confidence.copy(), precomputed_maps={}
    )
    for _ in range(2):
        stereos[0](*PAIR[::-1])
    assert 0.1 < np.isfinite(actual.depth).mean() < 0.95
    for name in RESULT_ARRAYS:
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-5)


def test_duplicate_or_untrusted_pair_has_no_valid_pixel(stereos):
    blocked = stereos[0].match(InputPair(*PAIR), lambda _: Health("blocked"))
    assert blocked.health.state == "blocked"
    for result in (stereos[0](PAIR[0], PAIR[0].copy()), blocked):
        assert not result.valid.any()
        assert not result.confidence.any()


def test_health_check_gets_rectified_views_and_limits_depth():
    pair, views = generate_check_pair(SIZE, MAX_DISPARITY), []
    rotation = cv2.Rodrigues(np.radians([1.0, 0, 0]))[0]
    rectifier = Rectifier(RECTIFIED_RIG, SIZE).rotate([np.eye(3), rotation])

    def check_health(rectified):
        views.append(np.array([rectified.left, rectified.right], int))
        return Health("drifted", yaw_uncertainty_px=0.4)

    actual, expected = (stereo.match(InputPair(*pair, rectifier), check_health) for stereo in create_stereos())
    assert np.abs(views[0] - views[1]).mean() < 0.5
    for result in (actual, expected):
        assert result.valid.any()
        assert result.disparity[result.valid].min() >= 4 - RECTIFIED_RIG.disparity_offset_px > result.disparity.min()


def test_strided_device_array_is_copied_to_host():
    array = upload_image(values := np.arange(60, dtype=np.uint16).reshape(6, 10))
    flipped = DeviceArray(array.pointer + 100, (6, 5), values.dtype, array, (-20, 4))
    np.testing.assert_array_equal(flipped.numpy(), values[::-1, ::2])


def test_device_images_give_device_results(stereos):
    planar_pair = upload_image(np.concatenate(PAIR, 1).transpose(2, 0, 1))  # side by side, as planes
    views = [
        DeviceArray(
            planar_pair.pointer + start,
            PAIR[0].shape,
            planar_pair.dtype,
            planar_pair,
            (2 * SIZE[0], 1, 2 * SIZE[0] * SIZE[1]),
        )
        for start in (0, SIZE[0])
    ]
    actual = stereos[0](*views)
    stereos[0](*views[::-1])
    expected = stereos[0](*PAIR)
    for name in RESULT_ARRAYS:
        np.testing.assert_allclose(getattr(actual, name).numpy(), getattr(expected, name), rtol=1e-5, atol=1e-6)
    with pytest.raises(DdeError, match="on the GPU"):
        np.asarray(actual.depth)
    with pytest.raises(DdeError, match="backend is cpu"):
        stereos[1](*views)
    with pytest.raises(DdeError, match="not on the first GPU"):
        stereos[0](views[0], DeviceArray(PAIR[1].ctypes.data, PAIR[1].shape, PAIR[1].dtype))


def test_call_waits_for_pending_image_writes(stereos):
    gpu, views = get_gpu(), [upload_image(0 * image) for image in PAIR]
    with gpu.activate():
        writer = CudaStream(gpu)
        for view, image in zip(views, PAIR, strict=True):
            writer.upload(view.pointer, image)
    np.testing.assert_array_equal(stereos[0](*views).image.numpy(), PAIR[0])


@pytest.mark.skipif(emulation.IS_ENABLED, reason="needs a real GPU")
def test_torch_tensors_round_trip(stereos, device):
    result = stereos[0](*(torch.from_numpy(image).to(device) for image in PAIR))
    np.testing.assert_array_equal(torch.as_tensor(result.depth, device=device).cpu(), stereos[0](*PAIR).depth)


@pytest.mark.skipif(not emulation.IS_ENABLED, reason="counts the emulated driver's allocations")
def test_device_memory_is_reused_and_freed():
    def count_allocations():
        gc.collect()
        return emulation.count_device_allocations()

    initial_count, stereo = count_allocations(), create_stereos()[0]
    stereo(*PAIR)
    active_count = count_allocations()
    stereo(*(image[:20, :30] for image in PAIR))
    for _ in range(2):
        ThreadPoolExecutor(1).submit(stereo, *PAIR).result()
    assert initial_count < active_count == count_allocations()
    del stereo
    assert count_allocations() == initial_count


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_child_raises_setup_error(stereos):
    expected = stereos[0](*PAIR).disparity
    if (child_pid := os.fork()) == 0:
        try:
            stereos[0](*PAIR)
        except DdeError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == 0
    np.testing.assert_array_equal(stereos[0](*PAIR).disparity, expected)


def test_stream_runs_on_native_backend(tmp_path, stereos):
    paths = [tmp_path / name for name in ("left.png", "right.png")]
    assert all(map(cv2.imwrite, map(str, paths), PAIR))
    with Stream(
        ImageFileSource([paths]), "fast", calibration=RECTIFIED_RIG, max_disparity=MAX_DISPARITY, backend="native"
    ) as stream:
        np.testing.assert_array_equal(next(stream).depth, stereos[0](*PAIR).depth)
