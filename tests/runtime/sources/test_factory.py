"""The `FrameSource` interface of files, and the table that opens them."""

import numpy as np
import pytest

from densedisp_edge import DdeError, Stream
from densedisp_edge.data.images import write_image
from densedisp_edge.runtime.sources import factory
from densedisp_edge.runtime.sources.factory import FileSourceType, open_file_source
from streams import SyntheticSource, write_video

IMAGES = [np.full((16, 64, 3), 10 * index, np.uint8) for index in range(5)]


@pytest.mark.parametrize("name", ["both.mkv", "images"])
def test_file_source_indexes_and_subsamples_frames(tmp_path, name):
    write_video(tmp_path / "both.mkv", IMAGES)
    for index, image in enumerate(IMAGES):
        write_image(tmp_path / f"images/{index}.png", image)
    with open_file_source([tmp_path / name]) as source:
        assert (source.is_live, source.frame_count, source.open()) == (False, 5, None)
        assert [frame.index for frame in source] == [0, 1, 2, 3, 4]
        assert [(frame.index, frame.first.max()) for frame in source.subsample(2)] == [(0, 0), (2, 20), (4, 40)]


@pytest.mark.parametrize(
    ("names", "message"), [(["a.mp4", "a.mp4"], "both views"), (["a.mp4", "b.png"], "no images with them")]
)
def test_inconsistent_files_are_rejected(tmp_path, names, message):
    with pytest.raises(DdeError, match=message):
        open_file_source([tmp_path / name for name in names])


def test_one_table_row_adds_file_format(tmp_path, monkeypatch):
    source, path = SyntheticSource(), tmp_path / "frames.synthetic"
    row = FileSourceType(lambda path: path.suffix == ".synthetic", lambda _paths, _max_skew: source)
    monkeypatch.setattr(factory, "FILE_SOURCE_TYPES", (row, *factory.FILE_SOURCE_TYPES))
    assert open_file_source([path]) is source
    assert Stream(path, "fast", backend="cpu").source is source
