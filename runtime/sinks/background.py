"""The sink that runs other sinks on a writer thread."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from densedisp_edge.runtime.bounded_queue import BoundedQueue, lower_thread_priority
from densedisp_edge.runtime.result import Result
from densedisp_edge.runtime.sinks.base import Sink, SinkContext

LIVE_QUEUE_CAPACITY = 8  # results that can wait for the disk


class BackgroundSink(Sink):
    """Enters, writes to and closes `sinks` on a separate thread. `write` or `close` re-raises their first error.

    With a live source, `write` never blocks: if the disk is too slow, the oldest queued result is dropped.

    Attributes:
        queue: The pending results. Its `dropped_count` is the number of results that were not saved.
        saved_count: The number of results that every sink has written.
    """

    def __init__(self, context: SinkContext, sinks: Sequence[Sink]) -> None:
        super().__init__(context)
        self.sinks, self.saved_count = sinks, 0
        is_live = context.stream.source.is_live
        self.queue = BoundedQueue[Result](drop_oldest=is_live, capacity=LIVE_QUEUE_CAPACITY if is_live else 1)

    def __enter__(self) -> "BackgroundSink":
        self._thread = self.queue.start_worker(self._write_queued_results, "writer")
        return self

    def list_paths(self, directory: Path, frame_names: Sequence[str] | None) -> list[Path]:
        """Return the paths of all wrapped sinks."""
        return [path for sink in self.sinks for path in sink.list_paths(directory, frame_names)]

    def write(self, result: Result) -> None:
        """Validate `result` on the caller's thread, and queue it."""
        for sink in self.sinks:
            sink.validate(result)
        if self.sinks:
            self.queue.put(result)
            self.queue.raise_if_failed()

    def close(self) -> None:
        """Wait until the queued results are written and the wrapped sinks are closed."""
        self.queue.close()
        self._thread.join()
        self.queue.raise_if_failed()

    def _write_queued_results(self) -> None:
        if self.context.stream.source.is_live:
            lower_thread_priority()
        with ExitStack() as stack:
            sinks = [stack.enter_context(sink) for sink in self.sinks]
            for result in self.queue:
                self.context.output_directory.mkdir(parents=True, exist_ok=True)
                for sink in sinks:
                    sink.write(result)
                self.saved_count += 1
