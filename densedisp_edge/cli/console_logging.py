"""Printing the library's log records while a command runs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _ConsoleHandler(logging.Handler):
    """Looks up the stream for each record, because a progress bar replaces `sys.stdout` and `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr if record.levelno >= logging.WARNING else sys.stdout, flush=True)


@contextmanager
def log_to_console() -> Iterator[None]:
    """Print INFO records to standard output, and warnings to standard error."""
    logger = logging.getLogger("densedisp_edge")
    logger.addHandler(handler := _ConsoleHandler())
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
