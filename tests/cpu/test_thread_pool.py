import threading

import pytest

from densedisp_edge.cpu.thread_pool import ThreadPool


def test_run_tasks_runs_each_task_once():
    completed_tasks = []
    ThreadPool(3).run_tasks(1000, lambda worker, task: completed_tasks.append(task))
    assert sorted(completed_tasks) == list(range(1000))


def test_run_tasks_starts_no_task_after_interrupt():
    completed_tasks, interrupted = [], threading.Event()

    def run_task(worker, task):
        if worker == 0:
            threading.Timer(0.2, interrupted.set).start()
            raise KeyboardInterrupt
        interrupted.wait()
        completed_tasks.append(task)

    with pytest.raises(KeyboardInterrupt):
        ThreadPool(2).run_tasks(32, run_task)
    assert len(completed_tasks) <= 1
