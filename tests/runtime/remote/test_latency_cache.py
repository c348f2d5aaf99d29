"""The latency cache, with a device that returns prepared latencies."""

import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from densedisp_edge.errors import SetupError
from densedisp_edge.files import get_cache_directory
from densedisp_edge.genotype import EdgeGenotype
from densedisp_edge.runtime.profiling.latency import Latency, Workload
from densedisp_edge.runtime.remote.latency_cache import LatencyCache
from densedisp_edge.runtime.system_info import SystemInfo

pytestmark = pytest.mark.usefixtures("isolated_user_directories")

WORKLOAD = Workload((64, 48), 16, 1)
SYSTEM_INFO = SystemInfo("Orin", 6, "15W", "1 2", "robot", "Linux aarch64", {"numpy": "1.26"})
LATENCY = Latency(5, 6, 100, True, "cpu", 1, "15W", None, None)


def create_device(*latencies):
    return SimpleNamespace(name="jetson", destination=None, port=None, measure_latency=Mock(side_effect=latencies))


def is_cache_miss(genotype=None, system_info=SYSTEM_INFO, workload=WORKLOAD, latency=LATENCY):
    device = create_device(latency)
    LatencyCache(device, system_info, workload).get_or_measure(genotype or EdgeGenotype(), bytes, None)
    return device.measure_latency.called


def test_key_includes_genotype_workload_and_system_info():
    assert is_cache_miss()
    assert not is_cache_miss()
    assert is_cache_miss(EdgeGenotype(stride=4))
    assert is_cache_miss(workload=replace(WORKLOAD, size=(64, 64)))
    assert is_cache_miss(system_info=replace(SYSTEM_INFO, clocks="other"))


def test_unstable_latency_is_not_reused():
    assert is_cache_miss(latency=replace(LATENCY, is_stable=False))
    assert is_cache_miss()


def test_entry_has_stored_keys_and_damaged_entry_is_ignored():
    assert is_cache_miss()
    [path] = (get_cache_directory() / "latencies").iterdir()
    assert " ".join(json.loads(path.read_text())) == (
        "median_ms p95_ms frames is_stable backend threads power_mode celsius joules relative version"
    )
    for content in ("{", "{}", "[]"):
        path.write_text(content)
        assert is_cache_miss()


def test_power_mode_change_raises():
    with pytest.raises(SetupError, match="changed from MAXN to 15W"):
        is_cache_miss(system_info=replace(SYSTEM_INFO, power_mode="MAXN"))


def test_latency_over_budget_is_repeated_and_not_reused():
    device = create_device(*(replace(LATENCY, p95_ms=p95_ms) for p95_ms in (40, 30, 50, 6)))
    cache = LatencyCache(device, SYSTEM_INFO, WORKLOAD)
    assert [cache.get_or_measure(EdgeGenotype(), bytes, 10).p95_ms for _ in range(3)] == [30, 6, 6]
