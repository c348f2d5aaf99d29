"""The timing loop, percentiles and power sampling that every latency measurement uses."""

import statistics
import time
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from densedisp_edge.runtime.system_info import PowerMeter

WARM_UP_ROUNDS = 3
WARM_UP_SECONDS = 0.25
POWER_SAMPLE_INTERVAL_SECONDS = 0.05
MIN_FRAME_COUNT = 2  # for any result
P95_FRAME_COUNT = 40  # for a meaningful p95

Call = Callable[[], object]
Clock = Callable[[], float]  # returns seconds


def time_rounds(
    calls: Sequence[Call], clock: Clock = time.perf_counter, *, seconds: float = float("inf")
) -> Iterator[tuple[list[float], float]]:
    """Run `calls` in order, round after round, until `seconds` have passed. There is at least one round.

    Interleaving the calls makes a change in the machine's speed affect all of them equally.

    Yields:
        The duration of each call of the round in milliseconds, and the seconds since the first round started.
    """
    loop_start = clock()
    while True:
        durations_ms = []
        for call in calls:
            start = clock()
            call()
            durations_ms.append(1000 * (clock() - start))
        yield durations_ms, clock() - loop_start
        if clock() - loop_start >= seconds:
            return


def run_warm_up(call: Call, clock: Clock = time.perf_counter) -> None:
    """Repeat `call` for `WARM_UP_SECONDS`."""
    list(time_rounds([call], clock, seconds=WARM_UP_SECONDS))


def time_calls(calls: Mapping[str, Call], rounds: int, warm_up: int = WARM_UP_ROUNDS) -> dict[str, list[float]]:
    """Time `calls` for `rounds` interleaved rounds, after `warm_up` untimed ones. Return milliseconds by name."""
    rows = [durations_ms for durations_ms, _ in islice(time_rounds(list(calls.values())), warm_up, warm_up + rounds)]
    return {name: [row[index] for row in rows] for index, name in enumerate(calls)}


def compute_percentiles(values: Sequence[float]) -> dict[str, float]:
    """Return the linearly interpolated percentiles of `values`, under the keys that latency reports store."""
    import numpy as np  # the agent imports this module before the cold start that it measures

    return dict(zip(("p50", "p95", "p99", "max"), np.percentile(values, [50, 95, 99, 100]).tolist(), strict=True))


class PowerSampler:
    """Averages the readings of a power meter, taken between frames."""

    def __init__(self, meter: PowerMeter) -> None:
        self._meter = meter
        self._samples_watts = array("d")
        self._last_sample_time = 0.0

    def sample(self, now: float) -> None:
        """Read the meter if the sampling interval has passed at `now`, which is in seconds."""
        if now - self._last_sample_time > POWER_SAMPLE_INTERVAL_SECONDS:
            self._last_sample_time = now
            self._samples_watts.extend(filter(None, [self._meter.read_watts()]))

    @property
    def mean_watts(self) -> float | None:
        """The mean power, or None if the meter gave no reading."""
        return statistics.fmean(self._samples_watts) if self._samples_watts else None
