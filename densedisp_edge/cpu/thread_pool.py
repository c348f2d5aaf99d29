"""A thread pool for kernels that release the GIL. Idle threads sleep, so they do not compete with other libraries."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from densedisp_edge.cgroups import get_cpu_quota
from densedisp_edge.forking import ProcessLocal

MIN_PARALLEL_NANOSECONDS = 300_000  # waking and joining a thread takes about a third of this


def count_available_cores() -> int:
    """Return the number of cores in the affinity mask, capped by the cgroup's CPU quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, get_cpu_quota() or core_count)


def get_default_thread_count(core_count: int | None = None) -> int:
    """Return `core_count`, by default this machine's, capped at 4 to leave cores for a robot's other processes."""
    return min(core_count or count_available_cores(), 4)


class ThreadPool:
    """A fork-join pool in which the calling thread is worker 0.

    Attributes:
        count: Number of workers, including the calling thread.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._executor = ProcessLocal(partial(ThreadPoolExecutor, max(count - 1, 1), thread_name_prefix="dde"))

    def limit_for_duration(self, nanoseconds: float) -> "ThreadPool":
        """Return this pool, or a single-threaded one if `nanoseconds` of serial work is too short to parallelize."""
        return self if nanoseconds >= MIN_PARALLEL_NANOSECONDS else ThreadPool(1)

    def run_partitioned(self, size: int, function: Callable[[int, int, int], object]) -> None:
        """Call `function(worker, start, stop)` on `count` equal partitions of `range(size)`, and wait for all."""
        partitions = [
            (worker, size * worker // self.count, size * (worker + 1) // self.count) for worker in range(self.count)
        ]
        futures: list[Future] = []
        try:
            futures.extend(self._executor.get().submit(function, *partition) for partition in partitions[1:])
            function(*partitions[0])
            for future in futures:
                future.result()
        except BaseException:
            wait(futures)  # the other workers are still writing to the caller's buffers
            raise

    def run_tasks(self, task_count: int, function: Callable[[int, int], object]) -> None:
        """Call `function(worker, task)` for each task in `range(task_count)`, and wait for all.

        Tasks are scheduled dynamically, so a preempted worker runs fewer of them.
        """
        tasks = iter(range(task_count))

        def run_worker(worker: int, *_: int) -> None:
            try:
                for task in tasks:
                    function(worker, task)
            finally:
                list(tasks)  # drain the queue, so that no task starts after an exception or Ctrl-C

        self.run_partitioned(self.count, run_worker)
