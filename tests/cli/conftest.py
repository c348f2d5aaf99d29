import pytest

from densedisp_edge.data.disparity_files import write_disparity
from densedisp_edge.data.images import write_image


@pytest.fixture
def pairs(tmp_path, scene):
    for name, rows in (("a", slice(None)), ("b", slice(None, None, -1))):
        write_image(tmp_path / f"data/left/{name}.png", scene.left[rows])
        write_image(tmp_path / f"data/right/{name}.png", scene.right[rows])
        write_disparity(tmp_path / f"data/disparity/{name}.pfm", scene.disparity[rows])
    return tmp_path / "data"
