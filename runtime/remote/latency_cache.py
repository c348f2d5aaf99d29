"""A disk cache of latencies by genotype, workload and device state. Weights do not affect a latency."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from densedisp_edge.errors import SetupError
from densedisp_edge.files import get_cache_directory, write_json
from densedisp_edge.genotype import Genotype, serialize_genotype
from densedisp_edge.runtime.profiling.latency import Latency, Workload
from densedisp_edge.runtime.remote.device import Device
from densedisp_edge.runtime.system_info import SystemInfo


class LatencyCache:
    """Measures and caches the latencies of one workload on one device, in the state that `system_info` describes."""

    def __init__(self, device: Device, system_info: SystemInfo, workload: Workload) -> None:
        self.device, self.system_info, self.workload = device, system_info, workload

    def _get_entry_path(self, genotype: Genotype) -> Path:
        key = [
            serialize_genotype(genotype),
            self.workload.to_dict(),
            self.device.destination,
            self.device.port,
            self.system_info.to_dict(),
        ]
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        return get_cache_directory() / "latencies" / f"{digest}.json"

    def get_or_measure(
        self, genotype: Genotype, serialize_model: Callable[[], bytes], budget_ms: float | None
    ) -> Latency:
        """Return a cached stable latency, or call `serialize_model` and measure one.

        Other load only ever adds latency, so a p95 above `budget_ms` is measured once more and is never reused.
        """

        def is_within_budget(latency: Latency) -> bool:
            return budget_ms is None or latency.p95_ms <= budget_ms

        with suppress(KeyError, OSError, TypeError, ValueError):
            cached = Latency.from_dict(json.loads(self._get_entry_path(genotype).read_bytes()))
            if cached.is_stable and is_within_budget(cached):
                return cached
        model_bytes = serialize_model()
        first_attempt = self.measure(genotype, model_bytes, 1, budget_ms)
        if is_within_budget(first_attempt):
            return first_attempt
        return min(first_attempt, self.measure(genotype, model_bytes, 1, budget_ms), key=lambda latency: latency.p95_ms)

    def measure(
        self, genotype: Genotype, model_bytes: bytes, min_seconds: float, budget_ms: float | None = None
    ) -> Latency:
        """Measure a latency and store it. Raise SetupError if the device's power mode has changed."""
        latency = self.device.measure_latency(model_bytes, self.workload, min_seconds, budget_ms)
        if latency.power_mode != self.system_info.power_mode:
            raise SetupError(
                f"The power mode of {self.device.name} changed from {self.system_info.power_mode} to "
                f"{latency.power_mode}. Set it back, then repeat the command."
            )
        with suppress(OSError):
            write_json(self._get_entry_path(genotype), latency.to_dict())
        return latency
