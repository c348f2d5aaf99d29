import threading

import servers
from densedisp_edge.runtime.remote.machine_lock import lock_machine_exclusive, lock_machine_shared


def test_exclusive_holder_overlaps_no_other_holder():
    holders, snapshots = [], []
    stop_event = threading.Event()

    def hold_repeatedly(lock, mode, pause_seconds):
        while not stop_event.is_set():
            with lock():
                holders.append(mode)
                stop_event.wait(0.002)
                snapshots.append(tuple(holders))
                holders.remove(mode)
            stop_event.wait(pause_seconds)

    thread_arguments = [(lock_machine_shared, "shared", 0), (lock_machine_exclusive, "exclusive", 0.01)] * 2
    threads = [threading.Thread(target=hold_repeatedly, args=arguments, daemon=True) for arguments in thread_arguments]
    for thread in threads:
        thread.start()
    try:
        servers.wait_until(lambda: snapshots.count(("exclusive",)) > 20 and ("shared", "shared") in snapshots)
    finally:
        stop_event.set()
    for thread in threads:
        thread.join()
    assert all(len(modes) == 1 for modes in snapshots if "exclusive" in modes)
