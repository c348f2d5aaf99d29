"""The decisions of a search, on a real study with a simulated device and simulated training."""

import itertools
import logging
import math
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import optuna
import pytest
import torch

from densedisp_edge.errors import CandidateError, InputError
from densedisp_edge.genotype import EdgeGenotype, HourglassGenes
from densedisp_edge.graph.cost import count_flops
from densedisp_edge.runtime.system_info import read_system_info
from densedisp_edge.search.candidates import Candidate, Measurement
from densedisp_edge.search.config import SAMPLERS, SearchConfig
from densedisp_edge.search.evaluator import CandidateEvaluator
from densedisp_edge.search.latency_model import LatencyModel
from densedisp_edge.search.results import check_results_directory, write_results
from densedisp_edge.search.runner import configure_for_device
from densedisp_edge.search.samplers.energy_model import fit_energy_model, sample_effects
from densedisp_edge.search.spaces.edge import GENES, EdgeSpace
from densedisp_edge.search.storage import Database, parse_postgres_url
from densedisp_edge.search.study_store import StudyStore
from densedisp_edge.search.trials import TrialRunner
from densedisp_edge.training.weights import create_network

SYSTEM = read_system_info()
GPU_SYSTEM = replace(SYSTEM, gpu="Orin")


def simulate_measurement(genotype):
    flops = count_flops(genotype, (640, 480), 128)
    median_ms = 1 + (flops.convolution + flops.correlation + 0.2 * flops.message_passing) / 1e8
    return Measurement(None, median_ms, 1.1 * median_ms, flops.total, 1, 1)


class FakeEvaluator:
    """Slower networks are more accurate, and each training run adds 1 to the first bias."""

    def __init__(self):
        self.slow_when_remeasured = set()

    def measure_latency(self, network):
        return simulate_measurement(network.genotype)

    def remeasure_latency(self, network):
        run = simulate_measurement(network.genotype)
        return [run, run, replace(run, p95_ms=99) if network.genotype in self.slow_when_remeasured else run]

    def train_and_validate(self, network, *_):
        next(bias for bias in network.parameters() if bias.ndim == 1).data += 1
        return 10 + 20 / simulate_measurement(network.genotype).median_ms


def open_store(directory, system=SYSTEM, **options):
    """Open the study in `directory`, for a device on which "auto" is TensorRT if it has a GPU."""
    device = Mock(resolve_backend=lambda name: "tensorrt" if name == "auto" else name)
    config = configure_for_device(SearchConfig.from_options(**options), device, system)
    return StudyStore(Database(directory / "study.db"), "search", config, system, [])


def create_runner(directory, **options):
    return TrialRunner(open_store(directory, **options), FakeEvaluator())


def sample_genotypes(rng, count):
    return [EdgeSpace().decode(lambda _, choice_count: int(rng.integers(choice_count))) for _ in range(count)]


@pytest.fixture
def info_log(caplog):
    caplog.set_level(logging.INFO, "densedisp_edge")
    return caplog


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampler_resumes_without_repeats_and_respects_budget(tmp_path, sampler):
    for trial_count in (5, 11):
        runner = create_runner(tmp_path, sampler_name=sampler, max_latency_ms=15)
        list(runner.run_trials(trial_count))
    candidates = runner.store.load_candidates()
    assert [candidate.number for candidate in candidates] == list(range(1, 12))
    assert candidates[0].genotype == EdgeGenotype()
    assert len({candidate.genotype for candidate in candidates}) == 11
    assert all(candidate.is_trained == (candidate.measurement.p95_ms <= 15) for candidate in candidates)
    assert sum(candidate.is_trained for candidate in candidates) >= 6
    child = next(candidate for candidate in candidates if candidate.parent_number == 1)
    assert runner.store.load_network(child).features.entry.bias[0] == 2


def test_best_trial_must_meet_budget_when_remeasured(tmp_path, info_log):
    runner = create_runner(tmp_path, max_latency_ms=8)
    first, second, *_ = sorted(runner.run_trials(6), key=lambda candidate: candidate.measurement.error_percent)
    runner.evaluator.slow_when_remeasured.add(first.genotype)
    best = runner.train_best_trial(tmp_path, 1)
    assert best.measurement.bad_percent == second.measurement.bad_percent
    assert best.number != first.number
    assert info_log.messages == [
        f"Trial {first.number} is over the budget when measured again, at 99.0 ms.",
        f"Final training of trial {best.number}",
    ]


def test_trial_with_disturbed_timing_is_retried(tmp_path, info_log):
    runner = create_runner(tmp_path, max_latency_ms=15)
    runner.evaluator.measure_latency = lambda network: replace(simulate_measurement(network.genotype), p95_ms=99)
    list(runner.run_trials(1))
    runner.retry_over_budget()
    assert not runner.store.load_candidates()[0].is_trained

    resumed = create_runner(tmp_path, max_latency_ms=15)
    resumed.retry_over_budget()
    [candidate] = open_store(tmp_path, max_latency_ms=15).load_candidates()
    assert info_log.messages == [f"Trial 1 is within the budget when measured again: {candidate.measurement}"]
    assert resumed.store.load_network(candidate).features.entry.bias[0] == 1
    assert resumed.train_best_trial(tmp_path, 1).number == 1


def test_one_disturbed_confirmation_is_repeated(tmp_path):
    runner = create_runner(tmp_path, max_latency_ms=15)
    [candidate] = runner.run_trials(1)
    normal, disturbed = candidate.measurement, replace(candidate.measurement, p95_ms=99)
    runs = [[normal, normal, disturbed], [normal] * 3, [disturbed] * 3, [normal] * 3]
    runner.evaluator.remeasure_latency = Mock(side_effect=runs)
    assert runner.train_best_trial(tmp_path, 1) == candidate


def test_format_4_study_resumes_under_cpu_quota(tmp_path):
    runner = create_runner(tmp_path, system=replace(SYSTEM, cores=16))
    list(runner.run_trials(1))
    with pytest.raises(InputError, match="16 cores"):
        open_store(tmp_path, replace(SYSTEM, cores=2))
    runner.store.study.set_user_attr("settings", runner.store.study.user_attrs["settings"] | {"format": 4})
    assert open_store(tmp_path, replace(SYSTEM, cores=2)).config.thread_count == 4


def test_study_without_backend_resumes_on_cpu(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "released/search-0.4.0/study.db", tmp_path)
    study = optuna.load_study(study_name="search", storage=f"sqlite:///{tmp_path}/study.db")
    study.set_user_attr("settings", study.user_attrs["settings"] | {"board": SYSTEM.device_type})
    options = {"image_size": (64, 48), "max_disparity": 32, "trial_steps": 3, "thread_count": 2}
    with pytest.raises(InputError, match="seed was 0; backend was cpu"):
        open_store(tmp_path, GPU_SYSTEM, seed=1, backend="tensorrt", **options)
    config = open_store(tmp_path, GPU_SYSTEM, **options).config
    assert (config.backend, config.gpu_name) == ("cpu", "")


def test_paper_space_uses_only_supported_backends():
    def configure(backend):
        device = Mock(resolve_backend=lambda _: "native")
        return configure_for_device(SearchConfig.from_options("paper", backend=backend), device, GPU_SYSTEM)

    assert (configure("auto").backend, configure("auto").gpu_name) == ("cpu", "")
    with pytest.raises(InputError, match=r"native backend\. Use --backend tensorrt or cpu"):
        configure("native")


def test_early_stopping_counts_trials_after_the_best(tmp_path):
    runner = create_runner(tmp_path)
    runner.evaluator.train_and_validate = Mock(side_effect=[50, 50, 1] + [50] * 9)
    assert len(list(runner.run_trials(12, patience=3))) == 6


def test_interrupted_genotype_is_retried_once(tmp_path):
    runner = create_runner(tmp_path)
    runner.evaluator.measure_latency = Mock(side_effect=KeyboardInterrupt)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            list(runner.run_trials(1))
    genotypes = [call.args[0].genotype for call in runner.evaluator.measure_latency.call_args_list]
    assert genotypes[0] == genotypes[1] != genotypes[2]
    assert not runner.store.load_candidates()


def test_out_of_memory_fails_one_trial(tmp_path, monkeypatch):
    runner = create_runner(tmp_path)
    monkeypatch.setattr("densedisp_edge.training.loop.train_network", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    monkeypatch.setattr("densedisp_edge.search.evaluator.Validator", Mock())
    runner.evaluator.train_and_validate = CandidateEvaluator(runner.config, [], None).train_and_validate
    assert "allocate" in next(runner.run_trials(9)).error_message
    assert len(runner.store.load_candidates()) == 1


@pytest.mark.parametrize(("trial_count", "failure_count"), [(2, 2), (6, 5)])
def test_consecutive_failures_are_discarded(tmp_path, trial_count, failure_count):
    runner = create_runner(tmp_path)
    runner.evaluator.measure_latency = Mock(side_effect=CandidateError("disk full"))
    with pytest.raises(CandidateError, match=f"{failure_count} in a row.*disk full"):
        list(runner.run_trials(trial_count))
    candidates = list(create_runner(tmp_path).run_trials(2))
    assert [candidate.number for candidate in candidates] == [1, 2]
    assert candidates[0].genotype == EdgeGenotype()


def test_failed_final_training_falls_back_to_next_trial(tmp_path, info_log):
    runner = create_runner(tmp_path)
    first, second = sorted(runner.run_trials(2), key=lambda candidate: candidate.energy)
    runner.evaluator.train_and_validate = Mock(side_effect=[CandidateError("No memory."), 7])
    assert runner.train_best_trial(tmp_path, 1).number == second.number
    assert f"Trial {first.number} failed in its final training or measurement. No memory." in info_log.messages


def test_settings_can_change_until_first_trial(tmp_path):
    mistyped, corrected = create_runner(tmp_path, image_size=(640, 48)), create_runner(tmp_path)
    assert len(list(corrected.run_trials(1))) == 1
    for attempt in (lambda: list(mistyped.run_trials(2)), lambda: open_store(tmp_path, image_size=(640, 48))):
        with pytest.raises(InputError, match=r"size was \[640, 480\].*another --out\.$"):
            attempt()


def test_results_directory_belongs_to_one_study(tmp_path):
    first, second = open_store(tmp_path / "a"), open_store(tmp_path / "b")
    write_results(tmp_path, first, "device")
    check_results_directory(tmp_path, first)
    with pytest.raises(InputError, match="another study's results"):
        check_results_directory(tmp_path, second)


def test_varying_device_speed_does_not_change_energies(tmp_path):
    def measure_at_varying_speed(network):
        run = simulate_measurement(network.genotype)
        timing = {"relative": run.median_ms / 7, "version": "1"}
        return replace(run, median_ms=run.median_ms * next(slowdowns), timing=timing)

    slowdowns = itertools.cycle([1, 3, 0.5])
    constant, varying = create_runner(tmp_path / "constant"), create_runner(tmp_path / "varying")
    varying.evaluator.measure_latency = measure_at_varying_speed
    expected = [candidate.energy for candidate in constant.run_trials(4)]
    assert [candidate.energy for candidate in varying.run_trials(4)] == pytest.approx(expected)


def test_latency_model_learns_device_costs():
    genotypes = sample_genotypes(np.random.default_rng(0), 40)
    candidates = [Candidate(0, 0, genotype, simulate_measurement(genotype), 0) for genotype in genotypes]
    model = LatencyModel(SearchConfig.from_options(max_latency_ms=20), candidates[:25])
    held_out = {candidate.genotype: candidate.measurement for candidate in candidates[25:]}
    errors = [abs(model.predict_median_ms(genotype) / result.median_ms - 1) for genotype, result in held_out.items()]
    assert np.median(errors) < 0.1
    assert min(result.p95_ms for genotype, result in held_out.items() if model.is_over_budget(genotype)) > 20


def test_annealing_approaches_budget_from_slow_initial_genotype(tmp_path):
    candidates = list(create_runner(tmp_path, max_latency_ms=4).run_trials(8))
    assert sum(candidate.is_trained for candidate in candidates) >= 5
    assert 3.2 < min(candidates, key=lambda candidate: candidate.energy).measurement.p95_ms <= 4


def test_trials_outweigh_prior_effects():
    rng = np.random.default_rng(0)
    candidates = [
        Candidate(0, 0, genotype, Measurement(10 / 1.2**genotype.color, 1, 1, 1, 1), 0)
        for genotype in sample_genotypes(rng, 150)
    ]
    prior, posterior = (
        dict(zip(GENES, sample_effects(EdgeSpace(), trained, rng), strict=True)) for trained in ([], candidates)
    )
    assert prior["stride"] > 0.1 > abs(prior["colour"])
    assert posterior["colour"] == pytest.approx(-math.log(1.2), abs=0.04)
    assert abs(posterior["stride"]) < 0.02


def test_energy_model_separates_latency_from_flops():
    """On the simulated device, a wider head adds FLOPs but no latency."""

    def predict_energy_increase(**weights):
        config = SearchConfig.from_options(error_weight=0, **weights)
        head_widths = [(4, 8), (8, 8, 16, 32), (16, 16, 24, 32), (16, 32, 48, 64)]
        genotypes = [EdgeGenotype(head=HourglassGenes(widths, 1)) for widths in head_widths]
        candidates = [Candidate(0, 0, genotype, Measurement(9, 5, 5, 1, 1), 0) for genotype in genotypes]
        predict_energy = fit_energy_model(config, LatencyModel(config, candidates), [], np.random.default_rng(0))
        return predict_energy(EdgeGenotype(), genotypes[-1]) - predict_energy(EdgeGenotype(), EdgeGenotype())

    assert predict_energy_increase(latency_weight=0, flops_weight=1) == pytest.approx(math.log(2.78), abs=0.01)
    assert predict_energy_increase(latency_weight=1, flops_weight=0) < 0.15


def test_resumed_study_supplies_unspecified_weights(tmp_path):
    list(create_runner(tmp_path, latency_weight=0.5).run_trials(1))
    assert open_store(tmp_path).config.latency_weight == 0.5
    with pytest.raises(InputError, match=r"latency_weight was 0\.5"):
        open_store(tmp_path, latency_weight=0.15)


def test_energy_prefers_accuracy_only_within_budget():
    fast, accurate = Measurement(10, 5, 6, 10**9, 1), Measurement(9, 12, 14, 10**9, 1)

    def find_best(**options):
        return min(fast, accurate, key=SearchConfig.from_options(**options).compute_energy)

    assert find_best(max_latency_ms=15) == find_best(latency_weight=0) == accurate
    assert find_best(max_latency_ms=10) == find_best() == fast


@pytest.mark.parametrize(("scenario", "expected"), [(1, 0.15), (2, 0.156), (3, 0.144), (4, 0.044)])
def test_paper_energy_matches_scenario(scenario, expected):
    measurement = Measurement(20, 1, 1, 1, 1, filter_weight_count=round(1.87e6 / 3))
    config = SearchConfig.from_options("paper", scenario=scenario)
    assert config.compute_energy(measurement) == pytest.approx(expected, abs=1e-6)


def test_measurement_round_trips_under_its_stored_keys():
    keys = "bad_percent median_ms p95_ms flops parameters filter_weights operations predicted_ms timing steady_ms"
    measurement = Measurement(*range(10))
    assert list(measurement.to_dict().items()) == [(key, index) for index, key in enumerate(keys.split())]
    assert Measurement.from_dict(measurement.to_dict()) == measurement


def test_last_pairs_of_each_dataset_are_held_out(monkeypatch):
    large, small, single = ([Mock(dataset=size) for _ in range(size)] for size in (200, 10, 1))
    monkeypatch.setattr("densedisp_edge.search.evaluator.loop", loop := Mock())
    monkeypatch.setattr("densedisp_edge.search.evaluator.Validator", validator_class := Mock())
    evaluator = CandidateEvaluator(SearchConfig.from_options(), large + small + single, None)
    evaluator.train_and_validate(create_network(EdgeGenotype(), 0), 1, 1)
    assert loop.create_dataset.call_args.args[2] == large[:-8] + small[:-2] + single
    assert validator_class.call_args.args[0] == large[-8:] + small[-2:]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:se@cret@host/db",
        "postgresql://me:secret/db",
        "me:secret@host",
        "postgresql://me@host/db&password=secret",
        "postgresql://host/db;user=me;Password=secret",
        "postgresql://host/db?sslmode=require?password=secret",
        "postgres://h/d?password=se@cret",
    ],
)
def test_malformed_url_is_omitted_from_error(url):
    with pytest.raises(InputError) as error_info:
        parse_postgres_url(url)
    assert "cret" not in str(error_info.value)
