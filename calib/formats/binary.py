"""Parsing of NumPy and MATLAB files. Nothing is unpickled, and the decompressed size is checked before loading."""

import io
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from densedisp_edge.errors import InputError
from densedisp_edge.limits import MAX_CALIBRATION_BYTES

MAT_HEADER_BYTES, MAT_COMPRESSED_TYPE = 128, 15
# SciPy's name for the unnamed variable that stores the properties of all objects. It is a MAT-file with a short header.
MAT_SUBSYSTEM_NAME, MAT_SUBSYSTEM_HEADER_BYTES = "__function_workspace__", 8
MAT_OBJECT_ID_INDEX = 4  # a reference to one object is a marker, the rank 2, the dimensions 1 and 1, and then its ID
MAT_CAMERA_NAMES = ("CameraParameters1", "CameraParameters2")
MAT_POSE_NAMES = ("RotationOfCamera2", "TranslationOfCamera2")
PICKLE_HINT = "Pickled objects can run code, so they are never loaded. Save plain arrays with np.savez(path, **arrays)."
PICKLED_VALUE = "<pickled object>"


def _check_decompressed_size(byte_count: int) -> None:
    if byte_count > MAX_CALIBRATION_BYTES:
        raise InputError(f"The content must decompress to at most {MAX_CALIBRATION_BYTES >> 20} MB. Check the path.")


def _load_array(content: bytes) -> np.ndarray | str:
    """Load one .npy array, or return `PICKLED_VALUE` if it contains Python objects."""
    stream = io.BytesIO(content)
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        return PICKLED_VALUE
    _check_decompressed_size(int(np.prod(shape, dtype=float)) * dtype.itemsize)
    array = np.load(io.BytesIO(content), allow_pickle=False)
    return array.astype(str) if dtype.kind == "S" else array


def _parse_npz(content: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        _check_decompressed_size(sum(member.file_size for member in members))
        # Without a size, `read` would decompress the whole member before it truncates to the declared size.
        return {member.filename[:-4]: _load_array(archive.open(member).read(member.file_size)) for member in members}


def _measure_mat_content(content: bytes) -> int:
    """Return the decompressed size of a MAT-file's variables, or any larger value than the limit if it exceeds that."""
    tag = struct.Struct("<II" if content[MAT_HEADER_BYTES - 2 : MAT_HEADER_BYTES] == b"IM" else ">II")
    offset, total = MAT_HEADER_BYTES, 0
    while offset + tag.size <= len(content) and total <= MAX_CALIBRATION_BYTES:
        element_type, byte_count = tag.unpack_from(content, offset)
        element = content[offset + tag.size : (offset := offset + tag.size + byte_count)]
        if element_type == MAT_COMPRESSED_TYPE:
            element = zlib.decompressobj().decompress(element, MAX_CALIBRATION_BYTES + 1)
        total += len(element)
    return total


def _list_saved_structures(header: bytes, subsystem: bytes) -> list[dict[str, Any]]:
    """Return the structures that the objects of a MAT-file saved, in the order of the objects' completion."""
    from scipy.io.matlab import loadmat, varmats_from_mat

    content = header + subsystem[MAT_SUBSYSTEM_HEADER_BYTES:]
    _check_decompressed_size(_measure_mat_content(content))
    (_, first_variable), *_ = varmats_from_mat(io.BytesIO(content))  # all are unnamed, so loadmat keeps only the last
    root = np.ravel(loadmat(first_variable, struct_as_record=False, squeeze_me=True)[MAT_SUBSYSTEM_NAME])[0]
    cells = root.MCOS.item()[-1] if hasattr(root, "MCOS") else ()
    return [vars(cell) for cell in cells if hasattr(cell, "_fieldnames")]


def _assemble_stereo_parameters(structures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each stereoParameters object with its cameras in place of their references, or [] if that is ambiguous."""
    rigs = [structure for structure in structures if structure.keys() >= {*MAT_CAMERA_NAMES, *MAT_POSE_NAMES}]
    cameras = [structure for structure in structures if "RadialDistortion" in structure]
    object_ids = sorted({rig[name][MAT_OBJECT_ID_INDEX] for rig in rigs for name in MAT_CAMERA_NAMES})
    if len(object_ids) != len(cameras):
        return []
    return [
        {name: rig[name] for name in MAT_POSE_NAMES}
        | {name: cameras[object_ids.index(rig[name][MAT_OBJECT_ID_INDEX])] for name in MAT_CAMERA_NAMES}
        for rig in rigs
    ]


def _parse_mat(content: bytes) -> dict[str, Any]:
    from scipy.io import loadmat

    if content.startswith(b"MATLAB 7.3"):
        raise InputError("MAT-files of version 7.3 are not supported. In MATLAB, save it again with the option '-v7'.")
    _check_decompressed_size(_measure_mat_content(content))
    variables = loadmat(io.BytesIO(content), simplify_cells=True)
    subsystem = variables.get(MAT_SUBSYSTEM_NAME)
    variables = {name: value for name, value in variables.items() if not name.startswith("__") and name != "None"}
    if subsystem is None or any(isinstance(value, dict) or np.size(value) == 9 for value in variables.values()):
        return variables
    rigs = _assemble_stereo_parameters(_list_saved_structures(content[:MAT_HEADER_BYTES], subsystem.tobytes()))
    if len(rigs) != 1:
        raise InputError(
            "The file's MATLAB objects must be one stereoParameters and no other camera. Save it alone with "
            "s = toStruct(stereoParams); save('stereo.mat', 's', '-v7')."
        )
    return rigs[0]


def parse_binary(content: bytes, path: Path) -> dict[str, Any] | None:
    """Return the variables of a NumPy or MATLAB file, or None for any other. A .npy array takes the file's name."""
    try:
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            return {path.stem: _load_array(content)}
        if content.startswith(b"PK\3\4"):
            return _parse_npz(content)
        if content.startswith(b"MATLAB "):
            return _parse_mat(content)
    except (InputError, ImportError):
        raise
    except Exception as error:  # for damaged files, these libraries raise exceptions of many types
        raise InputError(f"The file is damaged ({str(error)[:200]}). Save it again.") from error
    if content.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")):
        raise InputError(f"The file is a pickle. {PICKLE_HINT}")
    return None
