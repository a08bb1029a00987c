import json

import numpy as np
import pytest
import torch

import distill
from distill import DistillError, LinearController
from distill.core.spaces import Actions
from distill.fitting.match.critic_labels import improve_actions
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.objectives import ClippedObjective, MomentObjective
from distill.fitting.match.whitening import Samples
from distill.laws.law import Law
from tests.helpers import (
    QUICK,
    controller_for,
    linear_toml,
    lqr,
    without_returns,
    write,
)

A, B = [[1.0, 0.1, 0], [0, 1.0, 0.1], [0.05, 0, 0.9]], [[0, 0], [0.1, 0], [0, 0.1]]
K, OFFSET = lqr(A, B), np.array([0.3, -0.2])
SMALL = {"episodes": 64, "eval_episodes": 64}


def lqr_teacher(x):
    return OFFSET - x @ K.T


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": "lstsq"}, {"optimizer": "nes"}, {"optimizer": "cem"}, {"population": 4},
     {"adam": True}, {"ranks": True}, {"top_pairs": 8}],
    ids=str,
)  # fmt: skip
@pytest.mark.slow
def test_it_recovers_an_lqr_gain_and_its_offset(options):
    plant = write("p.toml", linear_toml(A, B, top="horizon = 10"))
    fitted = distill.fit(plant, lqr_teacher, **SMALL, **options)
    np.testing.assert_allclose(fitted.matrix, np.column_stack([-K, OFFSET]), atol=1e-3)


def test_es_beats_least_squares_on_a_saturating_teacher():
    fitted = distill.fit(write("p.toml", linear_toml(A, B, limit=0.6)), lqr_teacher, **SMALL)
    assert fitted.metrics["policy_distance"] < 1e-3 * fitted.metrics["least_squares_distance"]
    np.testing.assert_allclose(fitted.weights, -K, atol=1e-2)


def test_es_starts_from_zero_and_does_the_work():
    plant = write("p.toml", linear_toml(A, B))
    stalled = distill.fit(plant, lqr_teacher, iterations=2, step_size=1e-9, sigma=1e-9, **SMALL)
    assert np.abs(stalled.matrix).max() < 1e-6 < stalled.metrics["policy_distance"]


def test_no_scale_is_assumed_and_a_still_state_keeps_a_zero():
    text = linear_toml(np.diag([0.9, 0.8, 1.0]), [[0], [0], [0]])
    for box in ("[-1e-7, 1e-7]", "[1e5, 2e5]", "[0.3, 0.3]"):
        text = text.replace("[-1.0, 1.0]", box, 1)
    fitted = distill.fit(write("p.toml", text), lambda x: x @ [[2.0], [1e-12], [0]] + 1e-6, **SMALL)
    np.testing.assert_allclose(fitted.matrix[0], [2, 1e-12, 0, 1e-6], rtol=1e-6, atol=0)


def test_objectives_agree_with_a_plain_loop():
    rng = torch.Generator().manual_seed(0)
    x, y, origin, params = (
        torch.randn(*shape, generator=rng, dtype=torch.float64)
        for shape in ((900, 3), (900, 2), (2, 4), (7, 8))
    )
    limits, parts = (
        Actions.box([-1, -0.5], [1, 2]),
        [Samples(x[:100] + 3, y[:100], 0.3), Samples(x[100:], y[100:], 0.7)],
    )
    imitation = Imitation(parts, limits, np.ones(4, bool))
    around = imitation.coordinates(Law.of(origin, limits))
    for objective, apply in (
        (MomentObjective(imitation.moments, around, 2.0), lambda u: u),
        (ClippedObjective(parts, around, 2.0), limits.apply),
    ):
        expected = [
            sum(
                w * (apply(s @ m[:, :-1].T + m[:, -1]) - t).square().sum(1).mean()
                for s, t, w in parts
            )
            / 4
            for m in around.laws(params).matrix
        ]
        np.testing.assert_allclose(objective(params), expected, rtol=1e-5)


@pytest.mark.slow
def test_the_same_seed_gives_the_same_coefficients():
    a, b, c = (
        distill.fit("lane_keeping", seed=seed, episodes=16, eval_episodes=2, horizon=40)
        for seed in (5, 5, 6)
    )
    assert np.array_equal(a.matrix, b.matrix) and not np.array_equal(a.matrix, c.matrix)


def test_reported_figures_are_from_fresh_episodes_and_match_evaluate(cli):
    fitted = cli("fit", "pendulum", "--episodes", 1, "--eval-episodes", 40, "--json").json
    evaluated = cli("evaluate", "controller.json", "--episodes", 40, "--json").json
    assert without_returns(evaluated) == {key: fitted[key] for key in evaluated}
    assert (
        fitted["policy_distance"]
        > 2 * LinearController.load("controller.json").history[-1]["distance"]
    )
    assert fitted["env_steps"] == 200 and fitted["seconds"] > 0


@pytest.mark.parametrize("goal", ["match", "safe", "return"])
def test_constraints_hold_for_every_goal_and_through_refine(goal):
    write("p.toml", linear_toml([[1.05, 0.1], [0, 0.5]], [[1], [0]], safe=1.5, top="horizon = 20"))
    options = {"goal": goal, "bias": False, "features": ["p"], "names": ["p", "q"], **SMALL}
    fitted = distill.fit("p.toml", lambda x: 0.3 - 0.01 * x.sum(1), **options)
    refined = distill.refine(fitted, "p=1, q=0", teacher=lambda x: 0.3 - x.sum(1), **SMALL)
    for law in (fitted, refined):
        assert law.state_names == ("p", "q") and law.weights[0, 0] != 0
        assert law.weights[0, 1] == law.bias[0] == 0


@pytest.mark.parametrize("optimizer", ["es", "nes", "cem"])
@pytest.mark.slow
def test_goal_return_reaches_lqr_from_a_poor_teacher(optimizer):
    plant = write("p.toml", linear_toml(A, B, top="horizon = 100"))
    fitted = distill.fit(
        plant, lambda x: 0.2 - 0.35 * x @ K.T, goal="return", optimizer=optimizer, episodes=64
    )
    best = -distill.evaluate(plant, teacher=lambda x: -x @ K.T).teacher.return_mean
    assert -fitted.metrics["teacher"]["return_mean"] > 2 * best
    assert -fitted.metrics["student"]["return_mean"] < 1.02 * best


def test_goal_return_rescues_a_failing_imitation_within_its_budget():
    options = {"goal": "return", "budget": 100_000_000, "eval_episodes": 200}
    fitted = distill.fit("pendulum", lambda x: -8 * x[:, :1], action_noise=0.5, **options)
    assert (
        fitted.metrics["teacher"]["safe_rate"] < 0.6 and fitted.metrics["student"]["safe_rate"] == 1
    )
    assert 50_000_000 < fitted.metrics["env_steps"] <= 100_000_000


def test_a_worse_controller_is_called_out(cli, data):
    teacher = data / "ddpg" / "cartpole.safetensors"
    assert "Try --goal safe" in cli("fit", "cartpole", "--teacher", teacher, *QUICK).err
    assert "Warning" not in cli("fit", "pendulum", "-o", "other.json", *QUICK).err


class TestRefine:
    FROM = "--state", "0.3,0.3", "--horizon", 200

    def local_least_squares(self, cli):
        cli("evaluate", "pendulum", *self.FROM, "--trajectories", "t.csv")
        rows = np.genfromtxt("t.csv", delimiter=",", skip_header=1)[:-1]
        design = np.column_stack([rows[:, 2:4], np.ones(len(rows))])
        return np.linalg.lstsq(design, rows[:, 4])[1][0] / len(rows)

    def test_weight_one_is_least_squares_on_that_trajectory(self, cli, pendulum):
        after = cli("refine", pendulum, *self.FROM, "--weight", 1, "--json", *QUICK).json["after"]
        assert after["local_distance"] == pytest.approx(self.local_least_squares(cli), rel=1e-3)

    def test_the_default_trades_local_gain_against_drift(self, cli, pendulum):
        result = cli("refine", pendulum, *self.FROM, "--json", *QUICK).json
        before, after = result["before"], result["after"]
        assert self.local_least_squares(cli) < after["local_distance"] < before["local_distance"]
        assert {"policy_distance", "return_mean", "safe_rate"} <= set(after)
        assert LinearController.load("pendulum.refined.json").weights.tolist() == result["weights"]

    def test_weight_zero_changes_nothing(self, pendulum):
        refined = distill.refine(pendulum, [0.3, 0.3], weight=0, radius=0.5, **SMALL)
        np.testing.assert_allclose(
            refined.matrix, LinearController.load(pendulum).matrix, atol=1e-9
        )

    def test_an_unexcited_direction_keeps_its_coefficient(self):
        write("p.toml", linear_toml(np.diag([0.9, 0.5]), [[1], [0]]))
        given = controller_for("p.toml", [[0.0, 7.0, 0.0]])
        refined = distill.refine(given, [1, 0], teacher=lambda x: -0.1 * x[:, 0], weight=1, **SMALL)
        np.testing.assert_allclose(refined.matrix, [[-0.1, 7, 0]], atol=1e-9)

    def test_a_radius_excites_it(self):
        write("p.toml", linear_toml(np.diag([0.9, 0.5]), [[1], [0]]))
        given = controller_for("p.toml", [[0.0, 7.0, 0.0]])
        refined = distill.refine(
            given, [1, 0], teacher=lambda x: -0.1 * x[:, 0], weight=1, radius=1, **SMALL
        )
        np.testing.assert_allclose(refined.matrix, [[-0.1, 0, 0]], atol=1e-9)

    def test_a_return_controller_is_not_pulled_back_to_its_teacher(self):
        plant, teacher = write("p.toml", linear_toml(A, B)), lambda x: 0.2 - 0.35 * x @ K.T
        fitted = distill.fit(plant, teacher, goal="return", **SMALL)
        result = distill.refine(fitted, [1, 1, 1], teacher=teacher, **SMALL).metrics
        assert result["after"]["local_return"] > result["before"]["local_return"]
        assert result["after"]["return_mean"] > 1.1 * result["before"]["return_mean"]


class TestCriticLabels:
    LIMITS = Actions.box([0, -1], [4, 1])

    @staticmethod
    def critic(x, u):
        return -(u - x).square().sum(-1)

    def improve(self, critic, **options):
        rng = torch.Generator().manual_seed(0)
        x, own = (torch.rand(600, 2, generator=rng, dtype=torch.float64) * s - 1 for s in (6, 2))
        own = self.LIMITS.apply(own)
        return x, own, improve_actions(critic, x, own, self.LIMITS, rng, **options)

    @pytest.mark.parametrize("critic", [critic.__func__, lambda x, u: (40 * u * x).sin().sum(-1)])
    def test_q_never_falls_and_limits_hold(self, critic):
        x, own, better = self.improve(critic)
        assert (critic(x, better) >= critic(x, own)).all() and critic(x, better).mean() > critic(
            x, own
        ).mean()
        assert torch.equal(self.LIMITS.apply(better), better)

    def test_it_finds_the_optimum_of_a_quadratic(self):
        x, _, better = self.improve(self.critic, iterations=60)
        assert (better - self.LIMITS.apply(x)).abs().max() < 0.1

    def test_the_distance_is_still_to_the_teacher(self):
        plain, guided = (
            distill.fit("pendulum", labels=labels, episodes=16, eval_episodes=16, horizon=40)
            for labels in ("actor", "critic")
        )
        assert guided.metrics["least_squares_distance"] == plain.metrics["least_squares_distance"]
        assert (
            guided.metrics["policy_distance"]
            == distill.evaluate(guided, episodes=16).policy_distance
        )
        assert not np.allclose(guided.matrix, plain.matrix, rtol=1e-3)

    def test_a_teacher_without_one_is_refused(self):
        with pytest.raises(DistillError, match="needs a critic"):
            distill.fit("pendulum", lambda x: x[:, 0], labels="critic")


def test_flags_beat_the_config_which_beats_defaults(cli, refused):
    entry = {
        "fit": {"episodes": 3, "eval_episodes": 2, "horizon": 10},
        "var_map": {},
        "spec_lens": 1,
    }
    write("c.json", json.dumps({"Pendulum": entry}))
    ran = cli("fit", "pendulum", "--config", "c.json", "--episodes", 5, "--json")
    assert (ran.json["env_steps"], ran.json["episodes"]) == (50, 2)
    assert ran.err.count("own boxes") == 1
    write("c.json", '{"pendulum": {"actor_rl": 1}}')
    refused("fit", "pendulum", "--config", "c.json", naming=["c.json", "'actor_lr'"])


def test_an_unknown_keyword_is_refused():
    with pytest.raises(DistillError, match="Did you mean 'population'"):
        distill.fit("pendulum", populaton=4)
