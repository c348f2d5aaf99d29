"""Validation of output paths before any work starts."""

from collections.abc import Iterable
from pathlib import Path

from densedisp_edge.errors import InputError


def check_overwrite(outputs: list[Path], overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Check that files may be written at `outputs`.

    Raises:
        InputError: An output is a directory or one of `inputs`, or it exists and `overwrite` is false.
    """
    existing_paths = [path for path in outputs if path.exists()]
    input_paths = {path.resolve() for path in inputs} if existing_paths else set()
    for path in existing_paths:
        if path.is_dir() or path.resolve() in input_paths:
            raise InputError(f"{path} is {'a directory' if path.is_dir() else 'an input'}. Choose another output path.")
    if existing_paths and not overwrite:
        raise InputError(f"{existing_paths[0]} exists already. Choose another output path, or add --overwrite.")
