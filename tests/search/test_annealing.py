import optuna

from densedisp_edge.search.samplers.annealing import AnnealingSampler


class GridSpace:
    """A search space of the integer points in a 9x9x9 cube."""

    initial_genotype = (0, 0, 0)

    def encode(self, point):
        return dict(zip("abc", point, strict=True))

    def decode(self, choose_index):
        return tuple(choose_index(name, 9) for name in "abc")

    def mutate(self, point, rng):
        return tuple(min(max(coordinate + int(rng.integers(-1, 2)), 0), 8) for coordinate in point)


def read_point(trial):
    return tuple(trial.params.values())


def run_annealing(study, trial_count, scale=1.0, predict_budget_ratio=lambda point: 0):
    def compute_distance(trial):
        return scale * sum(
            abs(coordinate - 6)
            for coordinate in GridSpace().decode(lambda name, count: trial.suggest_int(name, 0, count - 1))
        )

    def predict_energy(_parent, child):
        return max(predict_budget_ratio(child), 1)

    for _ in range(trial_count):
        study.sampler = AnnealingSampler(
            GridSpace(), 90, 1, read_point, set(map(read_point, study.trials)), predict_energy
        )
        study.optimize(compute_distance, n_trials=1)
    return study


def test_annealing_finds_minimum_without_repeats():
    study = run_annealing(optuna.create_study(), 90)
    visited = list(map(read_point, study.trials))
    assert visited[0] == (0, 0, 0)
    assert len(set(visited)) == 90
    assert study.best_value == 0


def test_annealing_accepts_only_slightly_worse_trials():
    def accepts_worse_trial(scale):
        study = optuna.create_study()
        return any(
            run_annealing(study, 1, scale).sampler.find_current_trial(study).value > study.best_value for _ in range(25)
        )

    assert accepts_worse_trial(0.01)
    assert not accepts_worse_trial(100)


def test_annealing_stays_within_predicted_budget():
    study = run_annealing(optuna.create_study(), 40, predict_budget_ratio=lambda point: sum(point) / 12)
    assert max(sum(read_point(trial)) for trial in study.trials) == 12


def test_annealing_leaves_over_budget_start_in_one_trial():
    study = run_annealing(optuna.create_study(), 2, predict_budget_ratio=lambda point: 15 / (1 + sum(point)))
    assert sum(read_point(study.trials[1])) >= 14
