"""The timing loop and its stopping rules. The clock is simulated, so nothing depends on this machine's speed."""

import itertools
from types import SimpleNamespace

import pytest

from densedisp_edge.runtime.profiling import timing
from densedisp_edge.runtime.profiling.latency import measure_relative_latency, repeat_until_stable


class FakeClock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds

    def advance(self, milliseconds):
        self.seconds += milliseconds / 1000


def simulate_run(durations_ms, budget_ms=None, watts=None):
    clock = FakeClock()
    meter = SimpleNamespace(read_watts=lambda: watts)
    return repeat_until_stable(lambda: clock.advance(next(durations_ms)), 1, budget_ms, meter, clock)


def test_stable_run_excludes_warm_up_and_reports_energy():
    durations_ms, is_stable, joules = simulate_run(itertools.chain([9000], [30] * 5, itertools.repeat(10)), watts=6)
    assert is_stable
    assert 100 <= len(durations_ms) < 150
    assert max(durations_ms) == pytest.approx(10)
    assert joules == pytest.approx(0.06)


def test_drifting_run_times_out_as_unstable():
    durations_ms, is_stable, joules = simulate_run(itertools.count(10, 0.02))
    assert not is_stable
    assert 2900 < sum(durations_ms) < 3300
    assert joules is None


def test_slow_run_continues_until_p95_frame_count():
    durations_ms, is_stable, _ = simulate_run(itertools.repeat(400))
    assert is_stable
    assert len(durations_ms) == 40


def test_run_far_over_budget_stops_early():
    assert len(simulate_run(itertools.repeat(200), budget_ms=15)[0]) == 2


def test_relative_latency_cancels_speed_change():
    clock = FakeClock()

    def create_call(milliseconds):
        return lambda: clock.advance(milliseconds * (1 if clock() < 0.3 else 1.7))

    assert measure_relative_latency(create_call(15), create_call(5), clock) == pytest.approx(3)


def test_time_calls_interleaves_and_drops_warm_up():
    order = []
    durations_ms = timing.time_calls({"a": lambda: order.append("a"), "b": lambda: order.append("b")}, 2, warm_up=1)
    assert order == ["a", "b"] * 3
    assert {name: len(values) for name, values in durations_ms.items()} == {"a": 2, "b": 2}


def test_percentiles_interpolate_linearly():
    assert timing.compute_percentiles([100, 0]) == pytest.approx({"p50": 50, "p95": 95, "p99": 99, "max": 100})
