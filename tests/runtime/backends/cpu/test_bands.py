from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.runtime.backends.base import InputPair
from densedisp_edge.runtime.backends.cpu.backend import CpuBackend
from densedisp_edge.runtime.backends.cpu.bands import CONTEXT_ROWS, MIN_BAND_HEIGHT, split_into_bands
from densedisp_edge.runtime.backends.parity import generate_check_pair


@given(st.integers(1, 16384), st.integers(0, 5000))
def test_bands_cover_each_row_once_with_context_at_seams(row_count, max_height):
    bands = split_into_bands(row_count, max_height)
    assert [row for band in bands for row in range(row_count)[band.output_rows]] == list(range(row_count))
    assert {band.height for band in bands} == {bands[0].height} <= set(range(max(max_height, MIN_BAND_HEIGHT) + 1))
    assert (bands[0].top, bands[-1].top + bands[-1].height) == (0, row_count)
    for above, below in pairwise(bands):
        assert (
            min(above.top + above.height - above.output_rows.stop, below.output_rows.start - below.top) >= CONTEXT_ROWS
        )


def test_banded_result_is_close_to_unbanded():
    pair = InputPair(*generate_check_pair((200, 450)))
    unbanded, banded = (
        CpuBackend(load_model("balanced"), 64, 1, max_band_bytes)(pair) for max_band_bytes in (1 << 30, 1)
    )
    differences = np.abs(unbanded.disparity - banded.disparity)[unbanded.valid & banded.valid]
    assert differences.any()
    assert (differences < 1).mean() > 0.98
    assert (unbanded.valid == banded.valid).mean() > 0.93
