"""A closable queue between two threads that either blocks the producer or drops the oldest item when it is full."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from densedisp_edge.errors import SetupError
from densedisp_edge.forking import ProcessLocal, get_fork_depth

Item = TypeVar("Item")
BACKGROUND_NICENESS = 6  # with more, a thread that is preempted while it holds the GIL stalls the matching thread


class BoundedQueue(Generic[Item]):
    """A FIFO queue whose consumer iterates over it until it is closed.

    Args:
        drop_oldest: Whether `put` on a full queue drops the oldest item instead of blocking.
        capacity: The maximum number of queued items.

    Attributes:
        dropped_count: The number of items that were dropped.
    """

    def __init__(self, *, drop_oldest: bool, capacity: int = 1) -> None:
        self.dropped_count = 0
        self._drop_oldest, self._capacity = drop_oldest, capacity
        self._items: deque[Item] = deque(maxlen=capacity)
        self._condition = ProcessLocal(threading.Condition)
        self._worker_fork_depth: int | None = None
        self._is_closed = False
        self._error: BaseException | None = None

    def check_not_forked(self) -> None:
        """Raise SetupError if the worker thread belongs to a parent process, as waiting for it would never end."""
        if self._worker_fork_depth not in (None, get_fork_depth()):
            raise SetupError(
                "This Stream was started before fork(), and its threads do not exist in the child process. "
                "Create the Stream in the child."
            )

    def put(self, item: Item) -> bool:
        """Append `item` and return True, or return False if the queue is closed."""
        with (condition := self._condition.get()):
            condition.wait_for(lambda: self._drop_oldest or self._is_closed or len(self._items) < self._capacity)
            if self._is_closed:
                return False
            if len(self._items) == self._capacity:
                self.dropped_count += 1
            self._items.append(item)  # a full deque discards its oldest item
            condition.notify_all()
            return True

    def close(self, error: BaseException | None = None) -> None:
        """Refuse further items. The consumer receives the queued items, and then the first `error`, if any."""
        with (condition := self._condition.get()):
            self._is_closed, self._error = True, self._error or error
            condition.notify_all()

    def raise_if_failed(self) -> None:
        """Raise the error that the queue was closed with, if any."""
        if self._error:
            raise self._error

    def __iter__(self) -> Iterator[Item]:
        while True:
            self.check_not_forked()
            with (condition := self._condition.get()):
                condition.wait_for(lambda: self._items or self._is_closed)
                if not self._items:
                    break
                item = self._items.popleft()
                condition.notify_all()
            yield item
        self.raise_if_failed()

    def start_worker(self, function: Callable[[], object], name: str) -> threading.Thread:
        """Run a producer or consumer `function` on a daemon thread, and close the queue when it returns or raises."""

        def run_worker() -> None:
            try:
                function()
            except BaseException as error:
                self.close(error)
            self.close()

        self._worker_fork_depth = get_fork_depth()
        thread = threading.Thread(target=run_worker, name=f"dde-{name}", daemon=True)
        thread.start()
        return thread


def lower_thread_priority() -> None:
    """Raise the calling thread's niceness to BACKGROUND_NICENESS. Only Linux has a niceness for each thread."""
    if sys.platform == "linux":
        niceness = max(os.getpriority(os.PRIO_PROCESS, 0), BACKGROUND_NICENESS)
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)
