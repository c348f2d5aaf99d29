"""The baseline for accuracy and latency: OpenCV's StereoSGBM in its fastest mode."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np


class SgbmResult(NamedTuple):
    """A dense float32 `disparity` [H,W] in pixels, and the bool mask [H,W] of the pixels that SGBM matched."""

    disparity: np.ndarray
    valid: np.ndarray

    @property
    def trusted_disparity(self) -> np.ndarray:
        """`disparity`, with NaN where it is not valid."""
        return np.where(self.valid, self.disparity, np.float32(np.nan))


def _create_sgbm(max_disparity: int) -> cv2.StereoSGBM:
    return cv2.StereoSGBM.create(
        numDisparities=(max_disparity + 15) // 16 * 16,
        blockSize=5,
        P1=300,
        P2=1200,
        disp12MaxDiff=1,
        preFilterCap=15,
        uniquenessRatio=10,
        speckleWindowSize=100,
        speckleRange=2,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )


def create_sgbm_call(left: np.ndarray, right: np.ndarray, max_disparity: int, threads: int) -> Callable[[], object]:
    """Return the call to time: `StereoSGBM.compute` alone, on grayscale copies of the BGR `left` and `right`.

    This sets OpenCV's thread count to `threads` for the whole process.
    """
    cv2.setNumThreads(threads)
    return partial(
        _create_sgbm(max_disparity).compute, *(cv2.cvtColor(view, cv2.COLOR_BGR2GRAY) for view in (left, right))
    )


def _fill_forward(values: np.ndarray) -> np.ndarray:
    """Replace each non-finite value by the nearest finite one to its left, if there is one."""
    source_columns = np.maximum.accumulate(np.where(np.isfinite(values), np.arange(values.shape[1]), 0), axis=1)
    return np.take_along_axis(values, source_columns, axis=1)


def fill_holes(disparity: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Replace each invalid pixel by the smaller of its nearest valid neighbors in the row, or by 0 if there is none."""
    sparse = np.where(valid, disparity, np.float32(np.inf))
    return np.nan_to_num(np.minimum(_fill_forward(sparse), _fill_forward(sparse[:, ::-1])[:, ::-1]), posinf=0)


class SgbmMatcher:
    """SGBM with dense output: the left border is padded by the disparity range, and holes are filled."""

    def __init__(self, *, max_disparity: int) -> None:
        self._sgbm = _create_sgbm(max_disparity)

    def __call__(self, left: np.ndarray, right: np.ndarray) -> SgbmResult:
        """Match a rectified pair of uint8 BGR images."""
        margin = self._sgbm.getNumDisparities()
        padded_views = [
            cv2.copyMakeBorder(cv2.cvtColor(view, cv2.COLOR_BGR2GRAY), 0, 0, margin, 0, cv2.BORDER_REPLICATE)
            for view in (left, right)
        ]
        disparity = self._sgbm.compute(*padded_views)[:, margin:] / np.float32(16)  # 4 fractional bits
        valid = disparity >= 0
        return SgbmResult(fill_holes(disparity, valid), valid)
