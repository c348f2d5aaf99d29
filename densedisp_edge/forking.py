"""Fork safety. A child process inherits locks in their current state, and only the thread that called `fork`."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Generic, TypeVar

Value = TypeVar("Value")

_fork_depth = 0


def get_fork_depth() -> int:
    """Return the number of forks since this module was imported. Unlike a PID, it never equals an ancestor's."""
    return _fork_depth


class ProcessLocal(Generic[Value]):
    """A lock, thread pool or similar value that `factory` creates on first use in each process."""

    def __init__(self, factory: Callable[[], Value]) -> None:
        self._factory = factory
        self._values: dict[int, Value] = {}

    def get(self) -> Value:
        """Return this process's value, creating it if necessary."""
        if _fork_depth not in self._values:
            self._values.setdefault(_fork_depth, self._factory())  # atomic, so racing threads get the same value
        return self._values[_fork_depth]


def _reset_cached_property_locks() -> None:
    """Before Python 3.12, each `cached_property` holds one lock for all instances while it computes a value."""
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{__package__}.") and module]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    for attribute in (attribute for owner in classes for attribute in vars(owner).values()):
        if isinstance(attribute, cached_property):
            vars(attribute)["lock"] = threading.RLock()


def _initialize_child() -> None:
    global _fork_depth
    _fork_depth += 1
    if sys.version_info < (3, 12):
        _reset_cached_property_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_initialize_child)
