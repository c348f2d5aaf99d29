import cv2
import numpy as np
import pytest
from PIL import Image

from densedisp_edge.data.images import convert_pair_to_bgr8, decode_image_file, list_files, read_raw_image
from densedisp_edge.errors import InputError


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".ppm", ".bmp", ".tif", ".webp"])
@pytest.mark.parametrize("length_fraction", [0, 0.01, 0.5, 0.95])
def test_read_rejects_truncated_file(tmp_path, scene, suffix, length_fraction):
    content = cv2.imencode(suffix, scene.left)[1].tobytes()
    path = tmp_path / f"truncated{suffix}"
    path.write_bytes(content[: int(len(content) * length_fraction)])
    with pytest.raises(InputError, match="corrupt"):
        read_raw_image(path)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
def test_convert_scales_by_used_bit_depth(bit_depth):
    ramp = np.arange(256).reshape(16, 16)
    ramp16 = np.rint(ramp * (2**bit_depth - 1) / 255).astype(np.uint16)
    with_alpha = np.dstack([ramp16] * 3 + [np.full_like(ramp16, 65535)])
    for image in (ramp16, with_alpha):
        np.testing.assert_array_equal(convert_pair_to_bgr8(image, ramp16)[0][..., 1], ramp)


def test_convert_ignores_hot_pixel(scene):
    left = scene.left.astype(np.uint16) * 4
    left[0, 0] = 65535
    assert cv2.absdiff(convert_pair_to_bgr8(left, left)[0], scene.left)[1:].max() <= 1


def test_list_files_sorts_naturally_and_skips_hidden(tmp_path):
    for name in ("f10.PNG", "f2.png", "._f2.png", "Thumbs.db"):
        (tmp_path / name).touch()
    assert [path.name for path in list_files(tmp_path)] == ["f2.png", "f10.PNG"]


@pytest.mark.parametrize(
    ("suffix", "parameters"),
    [
        (".jpg", []),
        (".jpg", [cv2.IMWRITE_JPEG_PROGRESSIVE, 1]),
        (".jpg", [cv2.IMWRITE_JPEG_RST_INTERVAL, 4]),
        (".png", []),
        (".tif", []),
    ],
)
@pytest.mark.parametrize("replacement", [bytes(512), b"\xff" * 512, np.random.default_rng(0).bytes(512), b""], ids=len)
def test_read_rejects_corrupt_sector(tmp_path, scene, suffix, parameters, replacement):
    content, path = cv2.imencode(suffix, scene.left, parameters)[1].tobytes(), tmp_path / f"image{suffix}"
    for offset in (len(content) * tenths // 10 for tenths in (3, 5, 7)):
        path.write_bytes(content[:offset] + replacement + content[offset + 512 :])
        with pytest.raises(InputError, match="corrupt"):
            read_raw_image(path)


@pytest.mark.parametrize(
    "modify",
    [
        lambda content: content + b"trailing data",
        lambda content: content[:-2] + bytes(300) + content[-2:],
        lambda content: content[:-2] + b"\x01" * 7 + content[-2:],
        lambda content: content.replace(b"JFIF\0\x01", b"JFIF\0\x02", 1),
    ],
)
def test_read_accepts_harmless_jpeg_irregularity(tmp_path, scene, modify):
    encoded = cv2.imencode(".jpg", scene.left)[1]
    (path := tmp_path / "image.jpg").write_bytes(modify(encoded.tobytes()))
    np.testing.assert_array_equal(read_raw_image(path), cv2.imdecode(encoded, cv2.IMREAD_COLOR))


@pytest.mark.parametrize("optimize", [0, 1])
def test_read_accepts_uniform_jpeg(tmp_path, optimize):
    cv2.imwrite(
        str(path := tmp_path / "flat.jpg"), np.zeros((480, 640), np.uint8), [cv2.IMWRITE_JPEG_OPTIMIZE, optimize]
    )
    assert not read_raw_image(path).any()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_applies_exif_orientation_once(tmp_path, scene, suffix, orientation):
    inverse = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
    inverse |= {7: "TRANSVERSE", 8: "ROTATE_270"}
    image, exif, path = Image.fromarray(scene.left[..., ::-1]), Image.Exif(), tmp_path / f"image{suffix}"
    exif[0x0112] = orientation
    stored = image.transpose(Image.Transpose[inverse[orientation]]) if orientation in inverse else image
    stored.save(path, exif=exif, **({} if suffix == ".tif" else {"quality": 100, "subsampling": 0, "lossless": True}))
    decoded = decode_image_file(path)
    assert decoded.orientation == orientation
    assert cv2.absdiff(decoded.pixels, scene.left).mean() < 2
