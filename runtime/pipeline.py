"""The loop of `dde run`: it passes each result of a `Stream` to the sinks, until the source ends or it is stopped."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from densedisp_edge.runtime.sinks.background import BackgroundSink
from densedisp_edge.runtime.sinks.base import Sink, SinkContext
from densedisp_edge.runtime.sinks.registry import SINK_TYPES
from densedisp_edge.runtime.sinks.replacement import plan_replacement


@dataclass(frozen=True)
class RunSummary:
    """The outcome of `Pipeline.run`. `Stream.status` has the frame count, the latencies and the rig's health."""

    seconds: float
    valid_fraction: float  # of all pixels, averaged over the frames
    unsaved_count: int  # results that were dropped because the disk was too slow
    output_directory: Path | None  # None if nothing was saved; the staging directory after an incomplete overwrite
    frame_paths: list[Path]  # the per-frame files, if the source is a single image pair


def create_sink(kind: str, context: SinkContext) -> Sink:
    """Import and construct the sink of `kind`, which is a key of SINK_TYPES."""
    return resolve_name(f"densedisp_edge.runtime.sinks.{SINK_TYPES[kind].class_path}")(context)


class Pipeline:
    """A stream and its sinks. Call `run` once, inside a `with` block. The live page is served until the block ends.

    Args:
        context: The stream and the output settings.
        kinds: Keys of SINK_TYPES. `resolve_save_kinds` validates those that come from a user.
        overwrite: Whether earlier results may be replaced.
        input_paths: Files that must not be replaced, in addition to those of the source.

    Raises:
        InputError: An output is an input, or it exists and `overwrite` is false.
    """

    def __init__(
        self, context: SinkContext, kinds: Sequence[str], *, overwrite: bool = False, input_paths: Sequence[Path] = ()
    ) -> None:
        self._context, self._is_stopped = context, False
        file_sinks = [create_sink(kind, context) for kind in kinds if SINK_TYPES[kind].writes_files]
        self._writer = BackgroundSink(context, file_sinks)
        self._inline_sinks = [create_sink(kind, context) for kind in kinds if not SINK_TYPES[kind].writes_files]
        self._replacement = plan_replacement(self._writer, overwrite, input_paths)

    def __enter__(self) -> "Pipeline":
        with ExitStack() as stack:
            self._replacement.start()
            stack.callback(self._replacement.close)
            for sink in self._inline_sinks:
                stack.enter_context(sink)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def stop(self) -> None:
        """End `run` early. Unless the source is live, earlier results are then not replaced. Any thread may call it."""
        self._is_stopped = True
        self._context.stream.stop()

    def run(self, max_frames: int | None = None, on_frame: Callable[[], object] = lambda: None) -> RunSummary:
        """Process up to `max_frames` frames, calling `on_frame` after each. Then close the stream and the files."""
        stream, writer = self._context.stream, self._writer
        valid_fraction_sum, start_time = 0.0, time.monotonic()
        with stream, writer:
            for result in islice(stream, max_frames):
                self._replacement.prepare_write()
                for sink in (writer, *self._inline_sinks):
                    sink.write(result)
                valid_fraction_sum += np.count_nonzero(result.valid) / result.valid.size
                on_frame()
        if stream.source.is_live or not self._is_stopped:
            self._replacement.commit()
        directory, frame_names = self._context.output_directory, stream.source.frame_names or []
        paths = writer.list_paths(directory, frame_names) if writer.saved_count == len(frame_names) == 1 else []
        run_paths = writer.list_paths(directory, []) if paths else []
        return RunSummary(
            seconds=time.monotonic() - start_time,
            valid_fraction=valid_fraction_sum / max(stream.status.frames, 1),
            unsaved_count=writer.queue.dropped_count,
            output_directory=directory if writer.saved_count else None,
            frame_paths=[path for path in paths if path not in run_paths],
        )
