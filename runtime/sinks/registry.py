"""The table of output kinds. `dde --help` imports it, so it names each class instead of importing it."""

from collections.abc import Sequence
from dataclasses import dataclass

from densedisp_edge.errors import InputError


@dataclass(frozen=True)
class SinkType:
    """An output kind."""

    class_path: str  # "module:Class", relative to this package
    is_default: bool = False  # saved without --save, unless the source is live or a required calibration is missing
    needs_calibration: bool = False
    writes_files: bool = True  # if so, --save accepts it and it runs on the writer thread; otherwise it must not block


SINK_TYPES = {
    "picture": SinkType("frame_files:PictureSink", is_default=True),
    "disparity": SinkType("frame_files:DisparitySink", is_default=True),
    "confidence": SinkType("frame_files:ConfidenceSink"),
    "depth": SinkType("frame_files:DepthSink", is_default=True, needs_calibration=True),
    "points": SinkType("frame_files:PointCloudSink", needs_calibration=True),
    "video": SinkType("video:VideoSink"),
    "raw": SinkType("frame_files:RawSink"),
    "view": SinkType("live_view:LiveViewSink", writes_files=False),
}
SAVE_KINDS = [kind for kind, sink_type in SINK_TYPES.items() if sink_type.writes_files]
DEFAULT_KINDS = [kind for kind, sink_type in SINK_TYPES.items() if sink_type.is_default]


def resolve_save_kinds(kinds: Sequence[str] | None, *, is_live: bool, has_calibration: bool) -> list[str]:
    """Return `kinds` without duplicates, or the default kinds if it is None.

    Raises:
        InputError: A kind is not in SAVE_KINDS, or needs a calibration that is missing.
    """
    available_kinds = [kind for kind in SAVE_KINDS if has_calibration or not SINK_TYPES[kind].needs_calibration]
    if kinds is None:
        return [kind for kind in DEFAULT_KINDS if kind in available_kinds and not is_live]
    for kind in kinds:
        if kind not in SAVE_KINDS:
            raise InputError(f"--save has the unknown kind '{kind}'. Choose from {', '.join(SAVE_KINDS)}.")
        if kind not in available_kinds:
            raise InputError(f"--save {kind} needs a calibration. Give --calib, or make one with `dde calibrate`.")
    return list(dict.fromkeys(kinds))
