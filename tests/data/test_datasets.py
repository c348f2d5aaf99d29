import cv2
import numpy as np
import pytest

from densedisp_edge.data import datasets
from densedisp_edge.data.disparity_files import write_disparity
from densedisp_edge.data.images import write_image
from densedisp_edge.errors import InputError

SCENE_FLOW_DIRECTORY = "frames_cleanpass/TRAIN/A/0000"
# The dataset; the left, right and ground-truth files; the width; the stored value of 1 px in an 8-bit ground truth.
LAYOUTS = [
    (datasets.KITTI_2015, "t/image_2/0_10.png t/image_3/0_10.png t/disp_noc_0/0_10.png", 40, None),
    (datasets.KITTI_2012, "image_0/0_10.png image_1/0_10.png disp_noc/0_10.png", 40, None),
    (datasets.KITTI_2012, "colored_0/0_10.png colored_1/0_10.png disp_noc/0_10.png", 40, None),
    (datasets.MIDDLEBURY, "Q/Piano/im0.png Q/Piano/im1.png Q/Piano/disp0GT.pfm", 40, None),
    (datasets.MIDDLEBURY, "data/chess1/im0.png data/chess1/im1.png data/chess1/disp0.pfm", 40, None),
    (datasets.ETH3D, "a/forest_1s/im0.png a/forest_1s/im1.png a_gt/forest_1s/disp0GT.pfm", 40, None),
    (datasets.MIDDLEBURY_LEGACY, "venus/im2.ppm venus/im6.ppm venus/disp2.pgm", 434, 8),
    (datasets.MIDDLEBURY_LEGACY, "scene1.row3.col3.ppm scene1.row3.col4.ppm truedisp.row3.col3.pgm", 384, 16),
    (datasets.MIDDLEBURY_LEGACY, "teddy/im2.png teddy/im6.png teddy/disp2.png", 450, 4),
    (datasets.MIDDLEBURY_LEGACY, "conesH/im2.ppm conesH/im6.ppm conesH/disp2.pgm", 900, 2),
    (datasets.MIDDLEBURY_LEGACY, "Art/view1.png Art/view5.png Art/disp1.png", 463, 3),
    (datasets.MIDDLEBURY_LEGACY, "Baby1/view1.png Baby1/view5.png Baby1/disp1.png", 620, 2),
    (datasets.MIDDLEBURY_LEGACY, "Art/Illum1/Exp1/view1.png Art/Illum1/Exp1/view5.png Art/disp1.png", 1390, 1),
    (
        datasets.SCENE_FLOW,
        f"{SCENE_FLOW_DIRECTORY}/left/6.png {SCENE_FLOW_DIRECTORY}/right/6.png disparity/TRAIN/A/0000/left/6.pfm",
        40,
        None,
    ),
    (datasets.CUSTOM, "Left/é.png Right/é.png Disparity/é.npy", 40, None),
]


def write_layout(directory, files, width, scale):
    left, right, truth = (directory / name for name in files.split())
    write_image(left, np.full((6, width, 3), 10, np.uint8))
    write_image(right, np.full((6, width, 3), 20, np.uint8))
    disparity = np.full((6, width), 5, np.float32)
    disparity[0] = np.nan
    if scale:
        write_image(truth, np.nan_to_num(disparity * scale).astype(np.uint8))
    else:
        write_disparity(truth, disparity)
    return disparity


@pytest.mark.parametrize(("dataset", "files", "width", "scale"), LAYOUTS)
def test_find_pairs_recognizes_layout_and_scale(tmp_path, dataset, files, width, scale):
    disparity = write_layout(tmp_path, files, width, scale)
    [pair] = datasets.find_pairs(tmp_path)
    scene = pair.load()
    assert pair.dataset == dataset
    assert (scene.left[0, 0, 0], scene.right[0, 0, 0]) == (10, 20)
    np.testing.assert_array_equal(scene.disparity, disparity)
    assert scene.visible[1:, 5:].all()
    assert not scene.visible[0].any()


def test_find_pairs_breaks_symlink_cycle(tmp_path):
    write_layout(tmp_path / "set", *LAYOUTS[-1][1:])
    (tmp_path / "cycle").symlink_to(tmp_path)
    assert len(datasets.find_pairs(tmp_path, tmp_path / "set")) == 1


def test_find_pairs_rejects_missing_view(tmp_path):
    write_layout(tmp_path, *LAYOUTS[0][1:])
    (tmp_path / "t/image_3/0_10.png").unlink()
    with pytest.raises(InputError, match=r"lacks its image .*image_3"):
        datasets.find_pairs(tmp_path)


def test_load_rejects_size_mismatch(tmp_path):
    write_layout(tmp_path, *LAYOUTS[-1][1:])
    write_disparity(tmp_path / "Disparity/é.npy", np.ones((3, 20), np.float32))
    with pytest.raises(InputError, match="is 20x3 but"):
        datasets.find_pairs(tmp_path)[0].load()


@pytest.mark.parametrize(
    ("directory", "dataset"),
    [
        ("kitti2015", datasets.KITTI_2015),
        ("kitti2012", datasets.KITTI_2012),
        ("eth3d", datasets.ETH3D),
        ("middeval3", datasets.MIDDLEBURY),
        *((f"middlebury{year}", datasets.MIDDLEBURY_LEGACY) for year in (2001, 2003, 2005, 2006, "2006_half")),
    ],
)
def test_real_ground_truth_aligns_views(real_data, directory, dataset):
    pair = datasets.find_pairs(real_data / directory)[0]
    scene = pair.load()
    y, x = np.indices(scene.disparity.shape, np.float32)

    def compute_photometric_error(scale):
        warped = cv2.remap(scene.right, x - scale * np.nan_to_num(scene.disparity), y, cv2.INTER_LINEAR)
        return cv2.absdiff(warped, scene.left)[scene.visible].mean()

    assert pair.dataset == dataset
    assert compute_photometric_error(1) < min(compute_photometric_error(0.85), compute_photometric_error(1.15))


def test_find_pairs_logs_incomplete_frames(tmp_path, caplog):
    for index in range(4):
        write_layout(tmp_path, f"left/{index}_device0.pnm right/{index}_device2.pnm disparity/{index}.pfm", 40, None)
    (tmp_path / "right/1_device2.pnm").unlink()
    (tmp_path / "disparity/2.pfm").rename(tmp_path / "disparity/2.exr")
    stems = [[path.stem for path in pair.files] for pair in datasets.find_pairs(tmp_path)]
    assert stems == [["0_device0", "0_device2", "0"], ["3_device0", "3_device2", "3"]]
    assert all(name in caplog.text for name in ("1_device0.pnm", "1.pfm", "2_device0.pnm", "2_device2.pnm", "2.exr"))
