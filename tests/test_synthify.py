import numpy as np
import pytest

from distill import DistillError
from distill.synthify import evolution_policy, policy_distance, refine

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")
STEPS = 60


class Environment:
    """With Synthify's conventions: np.matrix columns, and `terminal` long before the end."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.A, self.B = np.matrix([[0, 1], [4, -0.1]]), np.matrix([[0], [1.0]])

    def reset(self, x0=None):
        self.xk = np.matrix(self.rng.uniform(-1, 1, (2, 1))) if x0 is None else x0
        return self.xk

    def step(self, u):
        self.xk += 0.02 * (self.A * self.xk + self.B * u)
        return self.xk, -1.0, bool(abs(self.xk[0, 0]) < 0.5)


class Actor:
    s_dim, a_dim = 2, 1

    def predict(self, x):
        assert x.shape == (1, 2)
        return 9 * np.tanh(x @ [[-1.5], [-0.6]] + 0.05)


def episode(env, x0=None):
    rows, x = [], env.reset(x0)
    for _ in range(STEPS):
        u = Actor().predict(np.array(x).T)
        rows.append([x[0, 0], x[1, 0], 1, u[0, 0]])
        x = env.step(u.T)[0]
    return np.array(rows)


def distance(matrix, rows):
    return np.mean((rows[:, :3] @ np.ravel(matrix) - rows[:, 3]) ** 2)


@pytest.fixture(scope="module")
def coffset():
    return evolution_policy(Environment(), Actor(), 3, 1, STEPS, n_population=10, sigma=0.3)


def test_it_ends_within_five_percent_of_least_squares(coffset):
    env = Environment(seed=1)
    rows = np.vstack([episode(env) for _ in range(300)])
    best = np.linalg.lstsq(rows[:, :3], rows[:, 3])[0]
    assert coffset.shape == (1, 3) and distance(coffset, rows) < 1.05 * distance(best, rows)


def test_the_distance_is_of_one_episode_and_is_not_clipped():
    far = np.matrix([[100.0, 0, 3]])
    measured = policy_distance(Environment(2), Actor(), 3, far, STEPS)
    assert measured == pytest.approx(distance(far, episode(Environment(2))))


def test_refining_comes_closer_from_the_state_and_changes_neither_argument(coffset):
    state, given = np.matrix([[0.95], [0.9]]), coffset.copy()
    refined = refine(Environment(), Actor(), given, 3, 1, state, STEPS, alpha=0.01)
    assert state.tolist() == [[0.95], [0.9]] and np.array_equal(given, coffset)
    rows = episode(Environment(), state)
    assert distance(refined, rows) < 0.5 * distance(coffset, rows)


@pytest.mark.parametrize(
    ("call", "naming"),
    [
        (lambda env: evolution_policy(env, Actor(), 2, 1, 5), "counts the bias.* 3"),
        (lambda env: evolution_policy(env, object(), 3, 1, 5), "predict, s_dim and a_dim"),
        (lambda env: policy_distance(env, Actor(), 3, np.ones((1, 2)), 5), r"shape \(1, 3\)"),
        (lambda env: refine(env, Actor(), np.ones((1, 3)), 3, 1, [1], 5), "2 values"),
    ],
)
def test_mistakes_are_named(call, naming):
    with pytest.raises(DistillError, match=naming):
        call(Environment())
