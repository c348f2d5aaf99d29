import pytest

from densedisp_edge.data.image_sources import resolve_images
from densedisp_edge.errors import InputError


def create_files(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize(
    ("pair", "other_files"),
    [
        ("Left/1.pnm Right/1.PNM", ""),
        ("training/image_2/0_10.png training/image_3/0_10.png", "training/disp_noc_0/0_10.png"),
        ("image_0/0_10.png image_1/0_10.png", "disp_noc/0_10.png"),
        ("image_02/data/0.png image_03/data/0.png", "image_00/data/0.png image_01/data/0.png"),
        ("mav0/cam0/data/5.png mav0/cam1/data/5.png", "mav0/imu0/data.csv"),
        ("im0.png im1.png", "calib.txt mask0nocc.png"),
    ],
)
def test_resolve_images_recognizes_layout(tmp_path, pair, other_files):
    create_files(tmp_path, f"{pair} {other_files}")
    source = resolve_images([tmp_path])
    assert [list(group) for group in source.groups] == [[tmp_path / name for name in pair.split()]]
    assert not source.excluded


@pytest.mark.parametrize("pattern", ["", "*"])
def test_resolve_images_pairs_or_excludes_every_file(tmp_path, pattern):
    create_files(tmp_path, "left1.png right1.png imgL2.png imgR2.png left3.png preview.png left4.heic ._left1.png")
    source = resolve_images([tmp_path / pattern])
    assert [[path.stem for path in group] for group in source.groups] == [["imgL2", "imgR2"], ["left1", "right1"]]
    assert {path.name for path in source.excluded} == {"left3.png", "preview.png", "left4.heic"}


def test_resolve_images_rejects_multiple_sequences(tmp_path):
    create_files(tmp_path, "training/image_2/0.png training/image_3/0.png testing/image_2/0.png testing/image_3/0.png")
    with pytest.raises(InputError, match="2 sequences"):
        resolve_images([tmp_path])


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t"])
def test_resolve_images_prefers_euroc_index_to_names(tmp_path, delimiter):
    create_files(tmp_path, "cam0/data/0.png cam0/data/1.png cam0/data/2.png cam1/data/0.png cam1/data/1.png")
    for camera, times_ms in (("cam0", [0, 50, 100, 150]), ("cam1", [51, 101])):
        rows = [f"{time_ms * 10**6}{delimiter}{index}.png" for index, time_ms in enumerate(times_ms)]
        (tmp_path / camera / "data.csv").write_text("\r\n".join(["#timestamp [ns],filename", *rows, ""]), "utf-8-sig")
    source = resolve_images([tmp_path])
    assert [(left.stem, right.stem) for left, right in source.groups] == [("1", "0"), ("2", "1")]
    assert source.timestamps_ns == [50_000_000, 100_000_000]
    assert list(source.excluded) == [tmp_path / "cam0/data/0.png"]
    assert "3.png" in source.notices[0]


@pytest.mark.parametrize("timestamp", ["1.40372E+18", "NaN", ""])
def test_resolve_images_rejects_invalid_euroc_timestamp(tmp_path, timestamp):
    create_files(tmp_path, "cam0/data/0.png cam1/data/0.png")
    (tmp_path / "cam0/data.csv").write_text(f"#timestamp [ns],filename\n{timestamp},0.png\n")
    with pytest.raises(InputError, match="line 2"):
        resolve_images([tmp_path])
