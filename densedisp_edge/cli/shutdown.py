"""Graceful shutdown on a signal, also when the terminal or the pipe that the output goes to has closed."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TextIO

SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has none


@contextmanager
def handle_stop_signals(stop: Callable[[], object]) -> Iterator[list[int]]:
    """Call `stop` once, in a thread, on SIGINT, SIGTERM or SIGHUP, and yield the list of the signals received.

    A second SIGINT or SIGTERM raises KeyboardInterrupt. SIGHUP never does: both the kernel and the shell send it.
    """
    received: list[int] = []
    # A handler can interrupt another handler, or code that holds a lock that `stop` needs. SimpleQueue is reentrant.
    stop_requests: SimpleQueue[bool] = SimpleQueue()
    threading.Thread(target=lambda: stop_requests.get() and stop(), name="dde-shutdown", daemon=True).start()

    def handle_signal(signal_number: int, _frame: object) -> None:
        is_repeated = signal_number != SIGHUP and any(earlier != SIGHUP for earlier in received)
        received.append(signal_number)
        if is_repeated:
            raise KeyboardInterrupt
        stop_requests.put(True)

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if SIGHUP and signal.getsignal(SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal_numbers.append(SIGHUP)
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield received
    finally:
        stop_requests.put(False)
        for number, handler in previous_handlers.items():
            # After a stop, the command may still have a report or a calibration to write.
            signal.signal(number, signal.SIG_IGN if received and number == SIGHUP else handler)


class _DisconnectTolerantStream:
    """Forwards to `stream`, and redirects its descriptor to the null device once the reader is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _redirect_on_disconnect(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), self._stream.fileno())

    def write(self, text: str) -> int:
        """Write `text`, or discard it if the reader is gone."""
        with self._redirect_on_disconnect():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        """Flush the stream, or discard its buffer if the reader is gone."""
        with self._redirect_on_disconnect():
            self._stream.flush()


def tolerate_disconnected_output() -> None:
    """Wrap stdout and stderr, so that a message printed after a hangup cannot fail the command and lose its results."""
    sys.stdout, sys.stderr = (stream and _DisconnectTolerantStream(stream) for stream in (sys.stdout, sys.stderr))
