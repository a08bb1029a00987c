"""`max_features`, and fits to arrays in memory."""

from itertools import combinations

import numpy as np
import pytest
import torch

import distill
from distill import DistillError, DistillWarning, LinearController
from tests.helpers import QUICK


def read_by(controller):
    return np.flatnonzero(
        np.abs(controller.weights).reshape(-1, len(controller.state_names)).sum(0)
    )


@pytest.mark.slow
def test_two_sensors_balance_cartpole(data, cli):
    teacher = data / "zoo/ppo/CartPole-v1_1"
    ran = cli("fit", "CartPole-v1", "--teacher", teacher, "--max-features", 2, "--json")
    assert ran.json["student"]["return_min"] == 500 and "only pole_angle, pole_rate" in ran.err
    assert list(read_by(distill.load("controller.json"))) == [2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_three_badly_scaled_columns_of_twelve_are_found(seed, cli):
    rng = np.random.default_rng(seed)
    unit = rng.normal(size=(600, 12)) + rng.normal(size=(600, 1))
    scales, true = 10.0 ** rng.uniform(-3, 3, 12), np.sort(rng.choice(12, 3, replace=False))
    scales[true] = 1e-6, 1e6, 1e-4
    action = unit[:, true] @ [1, -0.7, 0.4] + rng.normal(0, 0.05, 600)
    np.savetxt("log.csv", np.c_[(unit + 5) * scales, action], delimiter=",")
    cli("fit", "--data", "log.csv", "--max-features", 3)
    fitted = distill.load("controller.json")
    assert list(read_by(fitted)) == list(true)
    np.testing.assert_allclose(fitted.weights[0, true] * scales[true], [1, -0.7, 0.4], atol=0.02)


def test_it_finds_the_best_pair_where_the_best_single_state_misleads():
    a, b, *others = np.random.default_rng(0).normal(size=(6, 2000))
    states, action = np.c_[a, a + 0.1 * b, b + 0.5 * others[0], *others[1:]], b[:, None]

    def error(columns):
        return np.linalg.lstsq(states[:, columns], action)[1][0]

    best = min(combinations(range(6), 2), key=error)
    assert min(range(6), key=lambda i: error([i])) not in best
    assert tuple(read_by(distill.fit(data=(states, action), max_features=2))) == best


def test_it_chooses_among_the_features_and_refine_keeps_to_them(cli):
    among = "--features", "position,angle,angular_velocity"
    cli("fit", "cartpole", "--max-features", 2, *among, *QUICK, "--horizon", 60)
    cli("refine", "controller.json", "--state", "0.05,0.1,0,0", *QUICK)
    before, after = map(distill.load, ("controller.json", "controller.refined.json"))
    assert list(read_by(before)) == list(read_by(after)) == [2, 3]
    assert not np.array_equal(before.matrix, after.matrix)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"goal": "safe"}, {"goal": "return", "iterations": 20}, {"regions": 2, "horizon": 40}],
)
def test_every_search_keeps_to_the_choice(options):
    fitted = distill.fit("lane_keeping", max_features=3, episodes=32, eval_episodes=8, **options)
    assert np.abs(fitted.matrix).reshape(-1, 5)[:, :-1].any(0).sum() == 3


@pytest.mark.parametrize("kind", [np.array, torch.tensor, np.ndarray.tolist])
def test_arrays_are_fitted_as_a_log_is(kind):
    states = np.random.default_rng(0).normal(size=(50, 2))
    fitted = distill.fit(data=(kind(states), kind(states @ [2, -1] + 0.5)))
    np.testing.assert_allclose(fitted.matrix, [[2, -1, 0.5]], atol=1e-6)


@pytest.mark.parametrize(
    ("data", "naming"),
    [
        (np.ones((9, 3)), "a pair"),
        ((np.ones((9, 2)), np.ones(8)), "9.*8"),
        ((np.ones((9, 2)), None), "either their actions or a `teacher`"),
        ((np.full((9, 2), np.nan), np.ones(9)), "NaN"),
    ],
)
def test_bad_arrays_are_refused(data, naming):
    with pytest.raises(DistillError, match=naming):
        distill.fit(data=data)


def test_a_matrix_in_memory_takes_its_environments_names_and_limits():
    matrix = np.array([[-30.0, -15, 1]])
    law = LinearController.from_matrix(matrix, "pendulum")
    matrix[:] = 0
    assert law.state_names == ("angle", "angular_velocity") and law([0.1, 0]) == -2
    assert law([-9, 0]) == 15 and distill.certify(law).verdict == "proved"
    with pytest.warns(DistillWarning, match="no bias column"):
        assert LinearController.from_matrix([-30, -15], "pendulum").bias == 0
    with pytest.raises(DistillError, match="pendulum needs 1 × 3"):
        LinearController.from_matrix(np.ones((2, 3)), "pendulum")
