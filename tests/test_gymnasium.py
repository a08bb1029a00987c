import sys
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import distill
from distill import DistillError
from distill.core.spaces import Actions
from distill.laws.law import Law
from distill.sim.episodes import Driver, run_episodes
from distill.sim.gym.environment import GymEnvironment
from distill.sim.gym.source import GymSource
from distill.sim.gym.workers.jobs import Job, Runner
from tests.helpers import QUICK, ROOT, controller_for, linear_toml, mlp, write
from tests.toy_envs import point, with_spaces

ENV = "tests.toy_envs:point"


def first_observation(env, state):
    distill.evaluate(
        env,
        teacher=lambda x: np.zeros((len(x), *gym.make(env).action_space.shape)),
        state=state,
        horizon=1,
        trajectories="t.csv",
    )
    row = np.genfromtxt("t.csv", delimiter=",")[1, 2:]
    return row[: gym.make(env).observation_space.shape[0]]


def test_short_episodes_give_exactly_their_samples_with_one_call_per_step():
    calls = []

    def outputs(now):
        calls.append(len(now.step))
        return torch.ones(len(now.step), 2)

    env = GymEnvironment(GymSource(ENV, {"steps": 2}))
    trace = run_episodes(env, Driver(outputs), np.arange(70), 100, record=True).trace
    assert trace.step.tolist() == [0, 1] * 70 and calls == [64, 64, 6, 6]
    np.testing.assert_allclose(
        trace.states[1::2] - trace.states[::2], [[-0.15, 0, 0]] * 70, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_states_are_set_on_the_simulator():
    np.testing.assert_allclose(
        first_observation("Pendulum-v1", "0.5,-1"), [0.878, 0.479, -1], atol=1e-3
    )
    np.testing.assert_allclose(
        first_observation("CartPole-v1", "0.1,0,0.05,0"), [0.1, 0, 0.05, 0], atol=1e-7
    )
    qpos, qvel = [7, 1.25, 0.01, -0.02, -0.03, 0.04], [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    np.testing.assert_allclose(first_observation("Hopper-v4", qpos + qvel), qpos[1:] + qvel)


def test_box2d_names_the_other_way():
    with pytest.raises(DistillError, match="reset_seed=N"):
        first_observation("LunarLanderContinuous-v3", [0] * 8)


def test_the_worst_episode_is_ready_for_refine(cli):
    torch.save(mlp(3, 16, 2).state_dict(), "t.pt")
    cli("fit", ENV, "--teacher", "t.pt", "--env-kwargs", '{"steps": 7}', *QUICK)
    student = cli("evaluate", "controller.json", "--env", ENV, "--json").json["student"]
    assert student["length_mean"] == 7 and student["return_stderr"] == pytest.approx(
        student["return_std"] / 19**0.5
    )
    worst = student["worst"][0]
    result = cli(
        "refine",
        "controller.json",
        "--trust",
        "--reset-seed",
        worst["reset_seed"],
        "--json",
        *QUICK,
    ).json
    assert (
        result["before"]["local_return"] == pytest.approx(worst["return"]) == student["return_min"]
    )
    assert result["after"]["local_distance"] < result["before"]["local_distance"]


def test_a_stored_module_is_not_imported_without_trust(cli, refused):
    write("my_env.py", "from tests.toy_envs import point\nopen('imported', 'w').close()")
    torch.save(mlp(3, 2).state_dict(), "t.pt")
    cli("fit", "my_env:point", "--teacher", "t.pt", *QUICK)
    del sys.modules["my_env"]
    for command in (["evaluate"], ["report"], ["refine", "--reset-seed", 1]):
        refused(*command, "controller.json", naming=["--trust", "--env"])
    refused("certify", "controller.json", naming="needs a plant")
    cli("export", "controller.json", "-o", "c.onnx")
    assert "my_env" not in sys.modules


def test_a_module_that_registers_an_id(cli):
    write("registers.py", "import gymnasium\ngymnasium.register('Mine-v0', 'tests.toy_envs:Point')")
    torch.save(mlp(3, 2).state_dict(), "t.pt")
    result = cli("evaluate", "registers:Mine-v0", "--teacher", "t.pt", "--json").json
    assert result["teacher"]["length_mean"] == 20 and "student" not in result


@pytest.mark.slow
def test_discrete_teachers_with_scores_and_without():
    gain = np.array([0.1, 0.5, 3, 1])
    by_score = distill.fit(
        "CartPole-v1",
        lambda x: np.stack([5 - x @ gain, 5 + x @ gain], 1),
        episodes=4,
        eval_episodes=4,
    )
    assert by_score.metrics["policy_distance"] == 0 and by_score.dt == 0.02
    by_choice = distill.fit("CartPole-v1", lambda x: x @ gain > 0, episodes=4, eval_episodes=4)
    assert 0 < by_choice.metrics["policy_distance"] < 0.2


@pytest.mark.parametrize(
    ("make", "naming"),
    [
        (partial(point, nan_at=3), "environment .* gave an observation that is NaN"),
        (partial(point, size=1025), "limit is 1,024"),
        (
            partial(with_spaces, gym.spaces.Dict(a=gym.spaces.Box(0, 1))),
            "Dict obs.*FlattenObservation",
        ),
        (partial(with_spaces, gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)), "images"),
        (
            partial(with_spaces, gym.spaces.Box(0, 1), gym.spaces.MultiBinary(2)),
            "MultiBinary actions",
        ),
        (lambda: 1 / 0, "division by zero"),
    ],
)
def test_environments_that_cannot_be_used(make, naming):
    with pytest.raises(DistillError, match=naming):
        distill.fit(make, lambda x: x[:, :2], episodes=2)


def test_what_needs_a_plant_says_so(refused):
    refused("fit", "Pendulum-v1", "--goal", "safe", naming="needs a plant")
    refused("falsify", "Pendulum-v1", naming="needs a plant")
    refused("fit", "Pendulum-v1", naming="--teacher")


def test_a_missing_extra_gives_the_install_command(monkeypatch, refused):
    monkeypatch.setitem(sys.modules, "onnx", None)
    controller_for("pendulum", [[1, 2, 3]]).save("c.json")
    refused("export", "c.json", "-o", "c.onnx", naming='pip install ".[onnx]"')


def balancing(x):
    return x @ [0.1, 0.5, 3, 1] > 0


class TestWrappers:
    def test_returns_are_in_the_environments_own_reward(self):
        def make():
            env = gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))
            return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.ClipReward(env, -0.5, 0.5))

        assert distill.evaluate(make, teacher=balancing, episodes=2).teacher.return_mean == 500

    @staticmethod
    def normalised(count=100, outside=lambda x: x.clip(-10, 10)):
        env = gym.wrappers.NormalizeObservation(point())
        env.obs_rms.mean[:], env.obs_rms.var[:], env.obs_rms.count = 0.5, 4, count
        return gym.wrappers.TransformObservation(env, outside, None)

    def test_normalised_observations_are_folded_into_the_law(self):
        fitted = distill.fit(self.normalised, lambda x: 2 - x[:, :2], episodes=4, eval_episodes=2)
        np.testing.assert_allclose(
            fitted.matrix, [[-0.5, 0, 0, 2.25], [0, -0.5, 0, 2.25]], atol=0.01
        )
        wrapped, plain = (
            distill.evaluate(fitted, env=env, teacher=fitted).student
            for env in (self.normalised, point)
        )
        assert wrapped == plain

    def test_a_stored_teacher_is_not_run_without_the_wrappers_statistics(self):
        torch.save(mlp(3, 2).state_dict(), "t.pt")
        fitted = distill.fit(self.normalised, "t.pt", squash="tanh", episodes=1, eval_episodes=1)
        distill.evaluate(fitted, env=self.normalised, episodes=1)
        with pytest.raises(distill.DistillError, match="which this environment lacks"):
            distill.evaluate(fitted, env=point)

    def test_a_law_that_was_stored_on_normalised_observations_still_reads_them(self):
        fitted = distill.fit(self.normalised, lambda x: 2 - x[:, :2], episodes=4, eval_episodes=2)
        older = replace(
            fitted,
            weights=-np.eye(2, 3),
            bias=np.full(2, 2.0),
            env={"kind": "python", "name": "Point"},
        )
        before, after = (
            distill.evaluate(law, env=self.normalised, teacher=law).student.return_mean
            for law in (older, fitted)
        )
        assert before == pytest.approx(after, rel=0.01)

    @pytest.mark.parametrize(
        ("options", "naming"),
        [({"count": 1e-4}, "still empty"), ({"outside": np.tanh}, "after NormalizeObservation")],
    )
    def test_statistics_that_cannot_be_folded(self, options, naming):
        with pytest.raises(distill.DistillError, match=naming):
            distill.evaluate(lambda: self.normalised(**options), teacher=lambda x: x[:, :2])

    @pytest.mark.parametrize(
        ("repeat", "limit", "dt"), [(1, 1000, 0.05), (4, 50, 0.2), (4, 20, 0.2), (3, 1000, 0.15)]
    )
    def test_time_limits_and_repeated_actions_are_as_in_gymnasium(self, repeat, limit, dt):
        class Repeat(gym.Wrapper):
            def step(self, action):
                total = 0.0
                for _ in range(repeat):
                    seen, reward, ended, cut, info = self.env.step(action)
                    total += reward
                    if ended or cut:
                        break
                return seen, total, ended, cut, info

        def make():
            return gym.wrappers.TimeLimit(Repeat(gym.make("Pendulum-v1")), limit)

        env, rewards, cut = make(), [], False
        env.reset(seed=0)
        while not cut:
            _, reward, _, cut, _ = env.step(np.float32([1]))
            rewards.append(reward)
        teacher = lambda x: 1 + 0 * x[:, :1]  # noqa: E731
        run = distill.evaluate(make, teacher=teacher, episodes=1).teacher
        assert (run.length_mean, run.return_mean) == pytest.approx((len(rewards), sum(rewards)))
        assert (
            distill.evaluate(make, teacher=teacher, episodes=1, horizon=300).teacher.length_mean
            == 300
        )
        assert distill.LinearController.from_matrix([[0, 0, 0, 1]], make).dt == pytest.approx(dt)

    def test_integer_actions_are_rounded(self):
        applied = []

        class Gears(gym.ActionWrapper):
            action_space = gym.spaces.Box(-5, 5, (2,), np.int64)

            def action(self, action):
                applied.append(action.tolist())
                return np.float32([1, 1])

        distill.evaluate(
            Gears(point()), teacher=lambda x: 0 * x[:, :2] + [2.9999, -0.6], episodes=1, horizon=1
        )
        assert applied == [[3, -1]]

    def test_an_episode_does_not_depend_on_those_that_its_box2d_world_has_seen(self):
        source, rng = GymSource("BipedalWalker-v3"), np.random.default_rng(0)
        law = Law.of(rng.normal(size=(4, 25)), Actions.box([-1] * 4, [1] * 4))
        jobs, used = [Job(law, seed, 120) for seed in range(6)], Runner(source)
        assert [used.run(job).total for job in jobs] == [
            Runner(source).run(job).total for job in jobs
        ]

    def test_clip_action_leaves_the_limits_and_a_lambda_is_named_by_its_spec(self):
        fitted = distill.fit(
            lambda: gym.wrappers.ClipAction(gym.make("Pendulum-v1")),
            lambda x: x[:, :1],
            episodes=1,
            eval_episodes=1,
        )
        assert fitted.action.limits.tolist() == [[-2], [2]] and fitted.env["name"] == "Pendulum-v1"


class TestHardware:
    def states(self, **options):
        write("p.toml", linear_toml([[1]], [[1]], limit=0.4))
        law = controller_for("p.toml", [[-0.5, 0]])
        distill.evaluate(law, trajectories="t.csv", **{"state": [1], "horizon": 4, **options})
        return np.genfromtxt("t.csv", delimiter=",", skip_header=1)[:, 2]

    def test_gain_scales_the_clipped_action(self):
        np.testing.assert_allclose(self.states(gain=1.5), [1, 0.4, 0.1, 0.025, 0.00625])

    def test_delay(self):
        np.testing.assert_allclose(self.states(delay=2), [1, 1, 1, 0.6, 0.2])

    def test_noise_reaches_the_sensor_only(self):
        x = self.states(noise=0.1, horizon=120, state=[[1]] * 40).reshape(40, -1)[:, 20:]
        assert np.std(x[:, 1:] - 0.5 * x[:, :-1]) == pytest.approx(0.05, rel=0.05)


def test_an_instance_is_run_as_it_stands_and_left_open():
    env, closed = gym.make("Pendulum-v1"), []
    env.unwrapped.g, env.unwrapped.close = 3.0, lambda: closed.append(True)
    options = {"teacher": lambda x: -x[:, 2:], "episodes": 3, "horizon": 250}
    same = distill.evaluate("Pendulum-v1", env_kwargs={"g": 3.0}, **options)
    assert distill.evaluate(env, **options) == same != distill.evaluate("Pendulum-v1", **options)
    assert distill.fit(env, eval_episodes=1, **options).env["kind"] == "python"
    env.reset()
    assert [env.step([0])[3] for _ in range(200)].index(True) == 199 and not closed


def test_a_loaded_teacher_predicts_as_stable_baselines_does():
    teacher, x = distill.load_teacher(ROOT / "envs/pendulum.safetensors"), np.eye(2)
    actions, state = teacher.predict(x, deterministic=True)
    assert state is None and np.array_equal(actions, teacher(x))


def test_the_manuals_way_with_dict_observations():
    space = gym.spaces.Dict(goal=gym.spaces.Box(-9, 9, (1,)), at=gym.spaces.Box(-9, 9, (2,)))

    def make():
        env = gym.wrappers.TransformObservation(
            point(), lambda x: {"at": x[:2], "goal": x[2:]}, space
        )
        return gym.wrappers.FlattenObservation(env)

    def teacher(flat):
        seen = gym.spaces.unflatten(space, flat)
        return [2.5, 1] - 0.5 * seen["at"] + 0.25 * seen["goal"]

    rows = {"at": [[-0.5, 0], [0, -0.5]], "goal": [[0.25], [0.25]]}
    expected = np.hstack([*(rows[key] for key in space), [[2.5], [1]]])
    np.testing.assert_allclose(distill.fit(make, teacher).matrix, expected, atol=1e-4)
