"""Attributing one frame's time to its stages. Outside `trace_stages`, `end_stage` does nothing."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

Stage = tuple[str, str]  # (group, name); latency reports store both strings

RECTIFICATION = "Rectification"
TRANSFERS = "Transfers"
FEATURES = "Features"
PENALTY_NETWORK = "Guide"
CORRELATION = "Correlation"
MESSAGE_PASSING = "Message passing"
REFINEMENT = "Refinement"
DEPTH = "Depth"
STAGE_GROUPS = (RECTIFICATION, TRANSFERS, FEATURES, PENALTY_NETWORK, CORRELATION, MESSAGE_PASSING, REFINEMENT, DEPTH)
HEALTH_CHECK = (RECTIFICATION, "health check")

# By the first component of a stored weight name.
_GROUP_BY_PREFIX = {"features": FEATURES, "guide": PENALTY_NETWORK, "preview": PENALTY_NETWORK}


def get_stage(layer_name: str) -> Stage:
    """Return the stage of a convolution layer, such as "head.entry". An operator's is `OperatorSchema.stage`."""
    return _GROUP_BY_PREFIX.get(layer_name.partition(".")[0], REFINEMENT), layer_name


class StageTimer:
    """Accumulates the `milliseconds` of each stage of one frame."""

    def __init__(self) -> None:
        self.milliseconds: dict[Stage, float] = defaultdict(float)
        self._start_time = time.perf_counter()

    def read_and_restart(self) -> float:
        """Return the milliseconds since the previous call, or since construction."""
        previous_start_time, self._start_time = self._start_time, time.perf_counter()
        return 1000 * (self._start_time - previous_start_time)

    def distribute(self, milliseconds: float, weights: Mapping[Stage, float]) -> None:
        """Add `milliseconds` to the stages in `weights`, in proportion to their weights."""
        total_weight = sum(weights.values()) or 1
        for stage, weight in weights.items():
            self.milliseconds[stage] += milliseconds * weight / total_weight


_current_timer: ContextVar[StageTimer | None] = ContextVar("stage_timer", default=None)
get_current_timer = _current_timer.get


def end_stage(group: str, name: str) -> None:
    """Attribute the time since the end of the previous stage to the stage (`group`, `name`)."""
    if timer := get_current_timer():
        timer.milliseconds[group, name] += timer.read_and_restart()


@contextmanager
def trace_stages() -> Iterator[StageTimer]:
    """Yield a timer that receives the stages which this thread ends inside the block."""
    token = _current_timer.set(timer := StageTimer())
    try:
        yield timer
    finally:
        _current_timer.reset(token)
