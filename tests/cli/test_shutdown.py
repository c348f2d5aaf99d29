import signal
import threading

from densedisp_edge.cli.shutdown import handle_stop_signals


def test_signal_calls_stop_once_without_deadlock():
    lock, stopped, acquisitions = threading.Lock(), threading.Event(), []

    def stop():
        acquisitions.append(lock.acquire(timeout=5))
        stopped.set()

    previous_handler = signal.getsignal(signal.SIGHUP)
    try:
        with handle_stop_signals(stop) as received:
            with lock:
                signal.raise_signal(signal.SIGHUP)
                signal.raise_signal(signal.SIGHUP)
            assert stopped.wait(10)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert (received, acquisitions) == ([signal.SIGHUP] * 2, [True])
