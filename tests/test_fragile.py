"""Coefficients that the data barely decides."""

import warnings

import gymnasium as gym
import numpy as np
import pytest

import distill
from distill import DistillWarning
from tests.helpers import write

SMALL = {"episodes": 32, "eval_episodes": 8, "horizon": 30}
# The second observation hardly moves, the third never, and the fourth is nearly the first.
PLANT = """
    states.x = {dynamics = "1.05 * x + u", initial = [-1, 1], safe = [-1.2, 1.2]}
    states.y = {dynamics = "-0.9 * y", initial = [-1, 1]}
    states.z = {dynamics = "0.8 * z", initial = [-1, 1]}
    actions.u.limits = [-5, 5]
    observations = {x = "x", still = "1e-6 * y", fixed = "3", twin = "x + 1e-6 * z"}
"""
SLOPES = [2, -1, 0.5]


def teacher(x):
    """It holds the plant near rest only weakly, so that goals safe and return have work to do."""
    return -0.52 * x[:, 0] + 0.02 * np.sin(9 * x[:, 0]) + x[:, 1:] @ SLOPES + 3


class Toy(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gym.spaces.Box(-5, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return self.step([0])[0], {}

    def step(self, action):
        self.x, (y, z) = 0.9 * self.x + float(action[0]), 1e-6 * self.np_random.normal(size=2)
        return np.array([self.x, y, 3, self.x + z]), -(self.x**2), False, False, {}


@pytest.mark.parametrize(
    ("env", "goal"),
    [
        *[("p.toml", "match"), ("p.toml", "safe"), (Toy, "match")],
        *(pytest.param(env, "return", marks=pytest.mark.slow) for env in ("p.toml", Toy)),
    ],
)
def test_weak_directions_follow_the_teachers_slope(env, goal):
    write("p.toml", PLANT)
    options = {"budget": 30_000, "workers": 1} if env is Toy else {}
    (weights,) = distill.fit(env, teacher, goal=goal, **SMALL, **options).weights
    np.testing.assert_allclose(weights[1:3], SLOPES[:2], rtol=1e-2)
    assert np.abs(weights).max() < 10
    assert goal != "match" or weights[3] == pytest.approx(SLOPES[2], abs=0.05)


def test_least_squares_stays_plain_and_is_hardly_closer():
    plain, steady = (
        distill.fit(write("p.toml", PLANT), teacher, optimizer=name, **SMALL)
        for name in ("lstsq", "es")
    )
    assert np.abs(plain.weights).max() > 100 and plain.weights[0, 2] == 0
    assert steady.metrics["policy_distance"] < 1.1 * plain.metrics["policy_distance"]


def test_a_large_gain_that_is_worth_its_place_stays_with_a_warning():
    text = PLANT.replace('"1e-6 * y"', '"1e-6 * x^2"')
    with pytest.warns(DistillWarning, match="^still barely moves"):
        fitted = distill.fit(
            write("p.toml", text), lambda x: 0.2 * x[:, 0] ** 2 - x[:, 0] / 2, **SMALL
        )
    assert fitted.weights[0, 1] == pytest.approx(2e5, rel=0.01)


def test_a_teacher_with_no_value_off_its_path_is_still_fitted():
    def picky(x):
        return np.where(x[:, 2] > 3, np.nan, -0.5 * x[:, 0])

    weights = distill.fit(write("p.toml", PLANT), picky, **SMALL).weights
    np.testing.assert_allclose(weights, [[-0.5, 0, 0, 0]], atol=1e-4)


def test_a_log_names_the_coefficients_that_it_leaves_open():
    a, b, c, d, e, noise = np.random.default_rng(0).normal(size=(6, 500))
    columns = {
        "a": a,
        "tiny": 1e-7 * b,
        "fixed": 0 * a + 2,
        "c": c,
        "twin": c + 1e-5 * d,
        "small": 1e-4 * e,
    }
    table = np.column_stack([*columns.values(), a + c + e + 0.1 * noise])
    np.savetxt("log.csv", table, delimiter=",", header=",".join([*columns, "u"]), comments="")
    with pytest.warns(DistillWarning, match="coefficients of fixed, c, twin:"):
        distill.fit(data="log.csv", features=["a", "fixed", "c", "twin", "small"])
    with pytest.warns(DistillWarning, match="coefficients of tiny:"):
        distill.fit(data="log.csv", features=["a", "tiny", "c", "small"])
    with warnings.catch_warnings(action="error"):
        distill.fit(data="log.csv", features=["a", "c", "small"])
