"""`dde calibrate --refine`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from densedisp_edge.cli.output_lock import lock_output_file
from densedisp_edge.errors import InputError
from densedisp_edge.output_paths import check_overwrite

if TYPE_CHECKING:
    from densedisp_edge.calib.calibration import Calibration


def refine_calibration_file(
    sources: Sequence[Path],
    calibration: "Calibration | None",
    calibration_paths: Sequence[Path],
    output_path: Path | None,
    file_format: str,
    overwrite: bool,
) -> None:
    """Refine `calibration`, or else the one that is stored with `sources`, and write the result."""
    from densedisp_edge.calib.formats import get_output_format
    from densedisp_edge.runtime.refinement import MAX_PAIR_COUNT, refine_calibration
    from densedisp_edge.runtime.sources.factory import open_file_source

    output_format = get_output_format(file_format)
    output_path = output_path or Path("rig-refined" if output_format.file_names else "rig-refined.yaml")
    lock_output_file((output_paths := output_format.list_paths(output_path))[0])
    with open_file_source(sources) as source:
        if not (calibration := calibration or source.load_calibration()):
            raise InputError("--refine needs the calibration to start from. Give it with --calib.")
        check_overwrite(output_paths, overwrite, [*source.paths, *calibration_paths])
        frames = source.subsample((source.frame_count or 0) // (MAX_PAIR_COUNT + 1) + 1)
        refinement = refine_calibration(calibration, ((frame.first, frame.second) for frame in frames))
    refinement.calibration.save(output_path, file_format)
    print(f"{refinement}\nWrote {output_path}")
