"""Evaluating a candidate: counting its FLOPs, measuring its latency on the device, training and validating it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from densedisp_edge.data.datasets import DatasetPair
from densedisp_edge.errors import CandidateError, ModelError
from densedisp_edge.graph.cost import count_flops
from densedisp_edge.nn.network import Network, count_parameters
from densedisp_edge.runtime.profiling.latency import Latency
from densedisp_edge.runtime.remote.latency_cache import LatencyCache
from densedisp_edge.runtime.remote.machine_lock import lock_machine_shared
from densedisp_edge.search.candidates import Measurement
from densedisp_edge.search.config import SearchConfig
from densedisp_edge.search.validation import Validator, split_pairs
from densedisp_edge.training import loop, weights
from densedisp_edge.training.config import TRAINING_RECIPES, ProgressCallback

MAX_TRIAL_BATCH_SIZE = 8
CONFIRMATION_RUN_COUNT = 3  # each runs in a new process
CONFIRMATION_SECONDS = 1.5


@contextmanager
def _translate_candidate_errors() -> Iterator[None]:
    """Convert failures of one network to CandidateError. torch reports a lack of memory as RuntimeError."""
    try:
        yield
    except (MemoryError, ModelError, RuntimeError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise CandidateError(f"The model failed on the workstation: {cause}") from error


class CandidateEvaluator:
    """Measures, trains and validates networks. Each method raises CandidateError if its network fails.

    Args:
        config: The settings of the search.
        pairs: The pairs to split into training and validation data. If it is empty, all scenes are procedural.
        latency_cache: Measures the search's workload on its device.
        report_progress: Called periodically during each training run.
    """

    def __init__(
        self,
        config: SearchConfig,
        pairs: Sequence[DatasetPair],
        latency_cache: LatencyCache,
        report_progress: ProgressCallback = lambda *_: None,
    ) -> None:
        self._config, self._latency_cache, self._report_progress = config, latency_cache, report_progress
        self._training_pairs, self._validation_pairs = split_pairs(pairs)
        self._torch_device = loop.select_torch_device("auto")

    @cached_property
    def _validator(self) -> Validator:
        return Validator(self._validation_pairs, self._config.validation_seed, self._config.tolerance_px)

    def _export_graph(self, network: Network) -> bytes:
        with lock_machine_shared(), _translate_candidate_errors():
            return weights.convert_to_model(network, self._config.max_disparity).proto.SerializeToString()

    def _build_measurement(self, network: Network, latency: Latency) -> Measurement:
        workload = network.genotype, self._config.image_size, self._config.max_disparity
        timing, operation_counts = latency.to_dict(), self._config.space.count_operations(*workload)
        return Measurement(
            bad_percent=None,
            median_ms=timing.pop("median_ms"),
            p95_ms=timing.pop("p95_ms"),
            flops=count_flops(*workload).total,
            parameter_count=count_parameters(network),
            filter_weight_count=sum(tensor.numel() for tensor in network.parameters() if tensor.ndim > 1),
            operation_mix={name: count / operation_counts.total() for name, count in operation_counts.items()},
            timing=timing,
        )

    def measure_latency(self, network: Network) -> Measurement:
        """Return a measurement without an error. Its latency may come from the cache."""
        latency = self._latency_cache.get_or_measure(
            network.genotype, lambda: self._export_graph(network), self._config.max_latency_ms
        )
        return self._build_measurement(network, latency)

    def remeasure_latency(self, network: Network) -> list[Measurement]:
        """Return `CONFIRMATION_RUN_COUNT` new measurements without an error, by ascending p95 latency."""
        graph = self._export_graph(network)
        runs = (
            self._latency_cache.measure(network.genotype, graph, CONFIRMATION_SECONDS)
            for _ in range(CONFIRMATION_RUN_COUNT)
        )
        return sorted((self._build_measurement(network, latency) for latency in runs), key=lambda run: run.p95_ms)

    def train_and_validate(
        self, network: Network, steps: int, generation: int, checkpoint_path: Path | None = None
    ) -> float:
        """Train `network` in place, and return its validation error in percent.

        Args:
            network: The network with its initial weights.
            steps: The number of training steps.
            generation: Selects the training scenes, so that a child trains on other scenes than its ancestors did.
            checkpoint_path: Set only for the final training, which also uses the recipe's full batch size.
        """
        seed = int(np.random.default_rng([self._config.seed, generation]).integers(2**31))
        config = replace(TRAINING_RECIPES[network.genotype.space].defaults, steps=steps, seed=seed)
        if not checkpoint_path:
            config = replace(config, batch_size=min(config.batch_size, MAX_TRIAL_BATCH_SIZE))
        with lock_machine_shared():
            validator, dataset = self._validator, loop.create_dataset(network.genotype, config, self._training_pairs)
        try:
            with _translate_candidate_errors():
                loop.train_network(
                    network,
                    config,
                    dataset,
                    self._torch_device,
                    self._report_progress,
                    checkpoint_path,
                    self._lock_step,
                )
                weights.check_finite(network.state_dict())
                with lock_machine_shared():
                    return self._config.space.compute_bad_percent(network, validator)
        finally:
            torch.cuda.empty_cache()

    @contextmanager
    def _lock_step(self) -> Iterator[None]:
        """Hold the machine lock until the GPU is idle. On a Jetson, queued work would slow another worker's timing."""
        with lock_machine_shared():
            yield
            if self._torch_device.type == "cuda":
                torch.cuda.synchronize()
