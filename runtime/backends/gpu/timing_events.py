"""Timing a frame's stages with CUDA events."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from densedisp_edge.runtime.backends.gpu.driver import CudaStream
from densedisp_edge.tracing import Stage, StageTimer


class TimingEvent:
    """A launch that records the end of `stage` on `stream`.

    Attributes:
        handle: The CUDA event, or None until it is first recorded.
        substage_ms: A finer breakdown of the current frame's stage, if a library's profiler reports one.
    """

    def __init__(self, stream: CudaStream, stage: Stage) -> None:
        self.stream, self.stage = stream, stage
        self.handle: Any = None
        self.substage_ms = defaultdict[Stage, float](float)

    def __call__(self) -> None:
        """Record the event, if the stream is timed."""
        if not self.stream.is_timed:
            return
        gpu = self.stream.gpu
        if self.handle is None:
            self.handle = gpu.call("cuEventCreate", 0)
            gpu.register_finalizer(self, "cuEventDestroy", self.handle)
        # In a CUDA graph, only an external event records a timestamp.
        is_capturing = int(gpu.call("cuStreamIsCapturing", self.stream.handle)) != 0
        flags = int(gpu.api.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL) if is_capturing else 0
        gpu.call("cuEventRecordWithFlags", self.handle, self.stream.handle, flags)


def record_stage_times(timer: StageTimer, events: Sequence[TimingEvent]) -> None:
    """Add the intervals between a completed frame's `events` to `timer`.

    Host time that those intervals do not cover is attributed to the stage of the first event.
    """
    host_ms = timer.read_and_restart()
    for start, end in pairwise(event for event in events if event.handle is not None):
        host_ms -= (elapsed_ms := end.stream.gpu.call("cuEventElapsedTime", start.handle, end.handle))
        timer.distribute(elapsed_ms, end.substage_ms or {end.stage: 1})
        end.substage_ms.clear()
    timer.distribute(max(host_ms, 0), {events[0].stage: 1})
    timer.read_and_restart()  # excludes the time spent reading the events
