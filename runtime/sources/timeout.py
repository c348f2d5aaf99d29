"""A timeout for an iterator that blocks in native code."""

import threading
from collections.abc import Generator
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


def iterate_with_timeout(
    items: Generator[Item, None, None], first_timeout: float, timeout: float
) -> Generator[Item, None, None]:
    """Advance `items` on a worker thread, and stop if an item takes over `timeout` seconds (`first_timeout` at first).

    `items` is always closed on the worker thread. After a timeout, that happens when the blocked call returns.
    """
    requests: SimpleQueue[bool] = SimpleQueue()  # True for the next item, False to close
    responses: SimpleQueue[tuple[Item] | Exception] = SimpleQueue()

    def serve_requests() -> None:
        with closing(items):
            try:
                while requests.get():
                    responses.put((next(items),))
            except Exception as error:
                responses.put(error)

    worker = threading.Thread(target=serve_requests, name="dde-read", daemon=True)
    worker.start()
    current_timeout, is_blocked = first_timeout, False
    try:
        while True:
            requests.put(True)
            if isinstance(response := responses.get(timeout=current_timeout), Exception):
                raise response
            current_timeout = timeout
            yield response[0]
    except (Empty, StopIteration) as error:
        is_blocked = isinstance(error, Empty)
    finally:
        requests.put(False)
        worker.join(0 if is_blocked else timeout)
