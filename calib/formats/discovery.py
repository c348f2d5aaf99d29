"""Selection of the calibration files in a directory."""

from pathlib import Path

from densedisp_edge.errors import InputError

# The standard file names, each with the number of files that it must match.
STANDARD_PATTERNS = (
    ("rig.yaml", 1),
    ("??trinsics.*", 2),
    ("[lr][ei]*t.yaml", 2),
    ("cam[01]/sensor.yaml", 2),
    ("*/cam[01]/sensor.yaml", 2),
    ("calib_cam_to_cam.txt", 1),
    ("calib*.txt", 1),
)
SUFFIXES = (".npy", ".npz", ".mat", ".yaml", ".yml", ".xml", ".json", ".conf", ".ini", ".txt")
TABLE_SUFFIXES = (".dat", ".csv")  # beside other files, these are likelier to be logs


def _list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in sorted(directory.glob("[!.]*")) if path.suffix.lower() in suffixes]


def find_files(directory: Path) -> list[Path]:
    """Return the files that have standard names, or else every file that has one of `SUFFIXES`."""
    for pattern, file_count in STANDARD_PATTERNS:
        if len(paths := sorted(directory.glob(pattern))) == file_count:
            return paths
    paths = _list_files(directory, SUFFIXES) or _list_files(directory, TABLE_SUFFIXES)
    if arrays := sorted([*directory.glob("[!.]*.npy"), *directory.glob("[lr][ei]*t/[!.]*.npy")]):  # ignore any notes
        return arrays
    if not paths:
        raise InputError(f"{directory} contains no calibration with a standard file name. Pass the files themselves.")
    return paths
