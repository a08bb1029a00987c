"""Stable-Baselines3 teachers: freshly saved by the real library, and from the RL Zoo."""

import io
import json
import shutil
import zipfile
from collections import OrderedDict
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from sb3_contrib import ARS, QRDQN, TQC, TRPO, RecurrentPPO
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import distill
from distill import DistillError, DistillWarning, load_teacher
from tests.helpers import DATA, ROOT, observations, python, write
from tests.toy_envs import point, with_spaces

ENV, X = "tests.toy_envs:point", 2 * observations(3).numpy()
ZOO = json.loads((DATA / "zoo" / "index.json").read_text()) if DATA.is_dir() else {"absent": None}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:stable_baselines3")


def saved(algorithm, env=None, policy="MlpPolicy", path="agent.zip", **options):
    """An untrained agent with weights large enough to reach its limits."""
    if algorithm in (DDPG, TD3, SAC, TQC, DQN, QRDQN):
        options["buffer_size"] = 10
    model = algorithm(policy, env or point(), seed=0, device="cpu", **options)
    for weights in model.policy.parameters():
        weights.data.normal_(0, 1.5 / weights.shape[-1] ** 0.5)
    model.save(path)
    return model


def matches(model, seen=X, **options):
    expected = model.predict(seen, deterministic=True)[0]
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(load_teacher("agent.zip", **options)(X), expected, atol=1e-4)


def rewrite(change):
    with zipfile.ZipFile("agent.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("agent.zip", "w") as archive:
        for name, content in change(members).items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *((algorithm, {}) for algorithm in (DDPG, TD3, SAC, TQC, PPO, A2C, TRPO, ARS)),
        (SAC, {"use_sde": True}),
        (TQC, {"use_sde": True, "policy_kwargs": {"clip_mean": 0.3}}),
        (PPO, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (
            PPO,
            {
                "policy_kwargs": {
                    "activation_fn": torch.nn.LeakyReLU,
                    "net_arch": {"pi": [8] * 6, "vf": [4]},
                }
            },
        ),
        (TD3, {"policy_kwargs": {"activation_fn": torch.nn.ELU}}),
        (A2C, {"policy_kwargs": {"net_arch": []}}),
        (ARS, {"policy": "LinearPolicy"}),
        (
            ARS,
            {"policy": "LinearPolicy", "policy_kwargs": {"with_bias": True, "squash_output": True}},
        ),
        (ARS, {"policy_kwargs": {"net_arch": []}}),
    ],
)
def test_continuous_agents_match_predict_on_uneven_bounds(algorithm, options):
    matches(saved(algorithm, **options))


@pytest.mark.parametrize("algorithm", [PPO, A2C, TRPO, DQN, QRDQN, ARS])
def test_discrete_agents_match_predict(algorithm):
    matches(saved(algorithm, point(discrete=True)))
    assert load_teacher("agent.zip").scores(X).shape == (len(X), 3)


@pytest.mark.parametrize("algorithm", [DDPG, SAC, TQC])
def test_critics_take_actions_in_the_environments_units(algorithm):
    model, actions = saved(algorithm), np.abs(X[:, :2])
    with torch.no_grad():
        values = model.critic(torch.tensor(X), torch.tensor(model.policy.scale_action(actions)))
    expected = values[:, 0].mean(1) if algorithm is TQC else values[0][:, 0]
    np.testing.assert_allclose(load_teacher("agent.zip").critic(X, actions), expected, atol=1e-4)


def test_only_data_and_policy_are_needed():
    model = saved(TD3)

    def age(members):
        data = json.loads(members["data"])
        for value in data.values():
            if isinstance(value, dict) and ":serialized:" in value:
                value[":serialized:"] = "junk"
        return {
            "data": json.dumps(data),
            "policy.pth": members["policy.pth"],
            "actor.optimizer.pth": "junk",
        }

    rewrite(age)
    matches(model)


def test_shared_layers_of_old_releases():
    model = saved(PPO)

    def share_the_first_layer(members):
        old, file = {}, io.BytesIO()
        for key, value in model.policy.state_dict().items():
            old[
                key.replace("policy_net.0", "shared_net.0").replace("policy_net.2", "policy_net.0")
            ] = value
        torch.save(old, file)
        return members | {"policy.pth": file.getvalue()}

    rewrite(share_the_first_layer)
    matches(model)


def test_a_lambda_activation_needs_the_flag(refused):
    model = saved(PPO, policy_kwargs={"activation_fn": lambda: torch.nn.SiLU()})
    refused("evaluate", ENV, "--teacher", "agent.zip", naming="--activation")
    matches(model, activation="silu")


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


@pytest.mark.parametrize(
    ("make", "naming"),
    [
        (partial(saved, RecurrentPPO, policy="MlpLstmPolicy"), "recurrent"),
        (
            partial(saved, PPO, policy_kwargs={"features_extractor_class": Doubling}),
            "feature extractor",
        ),
        (
            lambda: saved(
                PPO, with_spaces(gym.spaces.Dict(a=gym.spaces.Box(0, 1))), "MultiInputPolicy"
            ),
            "Dict",
        ),
        (
            lambda: saved(
                PPO, with_spaces(gym.spaces.Box(0, 255, (1, 36, 36), np.uint8)), "CnnPolicy"
            ),
            "images",
        ),
    ],
)
def test_refusals_name_the_cause(make, naming, refused):
    make()
    refused("evaluate", ENV, "--teacher", "agent.zip", naming=naming)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b[: len(b) // 2] + bytes(64) + b[len(b) // 2 + 64 :]],
)
def test_damaged_zips(damage, refused):
    saved(PPO)
    Path("agent.zip").write_bytes(damage(Path("agent.zip").read_bytes()))
    refused("evaluate", ENV, "--teacher", "agent.zip", naming="corrupt")


def normalising(make=point, width=3):
    env = VecNormalize(DummyVecEnv([make]), clip_obs=1.5, training=False, norm_reward=False)
    env.obs_rms.mean, env.obs_rms.var = np.linspace(-0.3, 0.4, width), np.linspace(0.2, 2, width)
    return env


@pytest.mark.parametrize(
    "where", ["vecnormalize.pkl", "vec_normalize.pkl", "agent/vecnormalize.pkl", "other.pkl"]
)
def test_statistics_are_found_and_applied(where):
    env = normalising()
    model = saved(PPO, env)
    Path("agent").mkdir()
    env.save(where)
    matches(model, env.normalize_obs(X), normalize=where if where == "other.pkl" else None)


def test_statistics_of_a_checkpoint_and_of_a_live_model():
    env = normalising()
    model = saved(PPO, env, path="rl_model_300_steps.zip")
    env.save("rl_model_vecnormalize_300_steps.pkl")
    expected = model.predict(env.normalize_obs(X), deterministic=True)[0]
    np.testing.assert_allclose(load_teacher("rl_model_300_steps.zip")(X), expected, atol=1e-4)
    live, filed = (
        distill.evaluate(ENV, teacher=t).teacher for t in (model, "rl_model_300_steps.zip")
    )
    assert live.return_mean == pytest.approx(filed.return_mean, rel=1e-4)


def test_squash_output_without_sde_only_rescales():
    model = saved(PPO)
    model.policy._squash_output = True  # older releases took this without use_sde

    def squashing(members):
        data = json.loads(members["data"]) | {"policy_kwargs": {"squash_output": True}}
        return members | {"data": json.dumps(data)}

    rewrite(squashing)
    expected = np.clip(model.predict(X, deterministic=True)[0], [0, -1], [5, 3])
    np.testing.assert_allclose(load_teacher("agent.zip")(X), expected, atol=1e-4)


@pytest.mark.parametrize("holder", ["config.yml", "args.yml"])
def test_the_zoos_env_kwargs_apply_unless_overridden_and_another_version_is_named(holder):
    saved(PPO, gym.make("Pendulum-v1"))
    files = {"config.yml": {}, "args.yml": {"env": "Pendulum-v0"}}
    files[holder]["env_kwargs"] = {"g": 1.6}
    for name, content in files.items():
        write(name, yaml.dump(OrderedDict(content)))
    for given, used in ({}, 1.6), ({"g": 3.7}, 3.7):
        with pytest.warns(DistillWarning, match="Pendulum-v1 is another version"):
            fitted = distill.fit(
                "Pendulum-v1", "agent.zip", env_kwargs=given, episodes=1, eval_episodes=1, horizon=5
            )
        assert fitted.env["kwargs"] == {"g": used}


def test_missing_statistics_are_an_error(cli, refused):
    model = saved(PPO, normalising(), n_steps=2, batch_size=2)
    model.learn(2).save("agent.zip")
    refused(
        "evaluate", ENV, "--teacher", "agent.zip", naming=["vecnormalize.pkl", "--no-normalize"]
    )
    cli("evaluate", ENV, "--teacher", "agent.zip", "--no-normalize")
    saved(SAC)
    write("config.yml", "normalize: true")
    refused("evaluate", ENV, "--teacher", "agent.zip", naming=["config.yml", "--no-normalize"])
    write("config.yml", "normalize: \"{'norm_obs': False, 'norm_reward': True}\"")
    cli("evaluate", ENV, "--teacher", "agent.zip")


def test_an_input_that_never_varied_keeps_its_value_and_need_not_be_observed():
    env = normalising()
    env.obs_rms.var[2], env.obs_rms.count = 1e-10, 1e6
    model = saved(PPO, env)
    env.save("vecnormalize.pkl")
    as_trained = np.column_stack([X[:, :2], np.full(len(X), env.obs_rms.mean[2])])
    matches(model, env.normalize_obs(as_trained))
    shorter = load_teacher("agent.zip", ENV, env_kwargs={"size": 2})
    np.testing.assert_allclose(shorter(X[:, :2]), load_teacher("agent.zip")(X), atol=1e-6)


def test_an_input_in_small_units_is_not_taken_for_one_that_never_varied():
    env = normalising()
    env.obs_rms.mean[2], env.obs_rms.var[2], env.obs_rms.count = 0, 1e-8, 1e6
    model = saved(PPO, env)
    env.save("vecnormalize.pkl")
    matches(model, env.normalize_obs(X))


def test_the_optimiser_shows_an_input_that_was_always_zero():
    model = saved(TD3)
    inputs = torch.tensor(X * [1, 1, 0], dtype=torch.float32)
    model.actor(inputs).sum().backward()
    model.actor.optimizer.step()
    for state in model.actor.optimizer.state.values():
        state["step"] += 5000
    model.save("agent.zip")
    matches(model, inputs.numpy())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("task", ["Pendulum-v1", "MountainCarContinuous-v0"])
def test_an_off_policy_agent_behind_vecnormalize_needs_its_statistics(task, seed):
    plain = DummyVecEnv([lambda: gym.make(task)])
    for env in (plain, VecNormalize(plain)):
        options = {"buffer_size": 50, "policy_kwargs": {"net_arch": [4]}, "device": "cpu"}
        SAC("MlpPolicy", env, seed=seed, **options).learn(30).save("agent.zip")
        with nullcontext() if env is plain else pytest.raises(DistillError, match="VecNormalize"):
            load_teacher("agent.zip")


def test_a_wrapper_of_training_that_the_task_lacks_is_a_question(cli, refused):
    saved(PPO, gym.make("Pendulum-v1"))
    write("config.yml", "env_wrapper: rl_zoo3.wrappers.ActionSmoothingWrapper")
    command = "evaluate", "Pendulum-v1", "--teacher", "agent.zip", "--episodes", 1
    refused(*command, naming=["ActionSmoothingWrapper", "module:factory", "--expected-return"])
    cli(*command, "--expected-return", -1500)


def test_an_activation_that_the_zip_contradicts_is_refused():
    model = saved(TD3)
    matches(model, activation="ReLU")
    with pytest.raises(DistillError, match=r"no effect.*with relu"):
        load_teacher("agent.zip", activation="tanh")


def test_the_zoos_ant_scores_as_in_training_whatever_its_contact_forces(data):
    for options in ({}, {"use_contact_forces": True}):
        run = distill.evaluate(
            "Ant-v4", teacher=data / "zoo/trpo/Ant-v3_1", env_kwargs=options, episodes=1
        )
        assert run.teacher.return_mean == pytest.approx(5100, rel=0.05)


def test_time_feature_and_frame_stack_give_the_zoos_view():
    inner = normalising(lambda: TimeFeatureWrapper(point(), max_steps=20), width=4)
    env = VecFrameStack(inner, 3)
    model = saved(PPO, env)
    inner.save("vecnormalize.pkl")
    wrapper = "sb3_contrib.common.wrappers.TimeFeatureWrapper"
    write("config.yml", yaml.dump(OrderedDict(env_wrapper=wrapper, frame_stack=3, normalize=True)))
    env.seed(5)
    expected = evaluate_policy(model, env, 1, warn=False)[0]
    run = distill.evaluate(ENV, teacher="agent.zip", reset_seed=5).teacher
    assert run.return_mean == pytest.approx(expected, rel=1e-4)
    assert distill.fit(ENV, "agent.zip", episodes=4).weights.shape == (2, 3)


def test_sizes_that_differ_name_the_id_to_try(refused):
    saved(PPO, gym.make("Ant-v5"))
    refused("evaluate", "Ant-v4", "--teacher", "agent.zip", naming=["105", "27", "Try Ant-v5"])
    saved(PPO, with_spaces(gym.spaces.Box(-1, 1, (111,)), gym.spaces.Box(-1, 1, (8,))))
    refused(
        "evaluate", "Ant-v5", "--teacher", "agent.zip", naming=["111", "105", "Ant-v4 --env-kwargs"]
    )


def test_the_two_cartpoles_are_told_apart(refused):
    saved(PPO, gym.make("CartPole-v1"))
    refused("fit", "cartpole", "--teacher", "agent.zip", naming=["discrete", "CartPole-v1"])


def test_a_model_from_python_and_a_controller_in_evaluate_policy():
    fitted = distill.fit(point, saved(SAC), episodes=4, eval_episodes=1)
    env = DummyVecEnv([lambda: gym.wrappers.TransformAction(point(), np.float32, None)])
    env.seed(0)
    mean = evaluate_policy(fitted, env, 1, warn=False)[0]
    assert mean == pytest.approx(fitted.metrics["student"]["return_mean"], rel=1e-5)


@pytest.mark.slow
def test_the_zoo_gives_its_actions_without_the_libraries(data):
    code = f"""
import json, sys, numpy as np
sys.modules.update(dict.fromkeys(["stable_baselines3", "sb3_contrib", "gym"]))
import distill
zoo = {str(data / "zoo")!r}
expected = np.load(zoo + "/expected.npz")
for path in json.load(open(zoo + "/index.json")):
    key = path.rpartition("_1/")[0]
    actions = distill.load_teacher(f"{{zoo}}/{{path}}")(expected[key + "/observations"])
    print(np.abs(actions - expected[key + "/actions"].reshape(actions.shape)).max())
"""
    errors = [float(line) for line in python(code, cwd=ROOT).split()]
    assert len(errors) == 13 and max(errors) < 1e-4


@pytest.mark.parametrize("path", ZOO)
@pytest.mark.slow
def test_the_zoo_gives_its_returns(path, data):
    entry = ZOO[path]
    allowed = max(3 * entry["return_std"] / 10**0.5, 0.01 * abs(entry["return_mean"]))
    # The fewest that keep three standard errors within that.
    episodes = max(round((3 * entry["return_std"] / allowed) ** 2), 2)
    folder = (data / "zoo" / path).parent
    run = distill.evaluate(entry["env"], teacher=folder, episodes=episodes, workers=1).teacher
    assert run.return_mean == pytest.approx(entry["return_mean"], abs=allowed)


def test_a_zoo_agent_without_its_statistics_is_refused(data, refused):
    shutil.copy(data / "zoo/ppo/Hopper-v3_1/Hopper-v3.zip", ".")
    refused("evaluate", "Hopper-v4", "--teacher", "Hopper-v3.zip", naming="vecnormalize.pkl")


def test_a_teacher_from_a_task_of_the_same_size_gets_a_warning(data):
    with pytest.warns(DistillWarning, match="trained on Walker2d-v3"):
        load_teacher(data / "zoo/sac/Walker2d-v3_1", "HalfCheetah-v4")


@pytest.mark.parametrize(
    ("env", "folder", "least"),
    [
        ("CartPole-v1", "ppo/CartPole-v1_1", 500),
        ("MountainCarContinuous-v0", "ddpg/MountainCarContinuous-v0_1", 90),
    ],
)
@pytest.mark.slow
def test_matching_alone_solves_the_easy_tasks(env, folder, least, data, cli):
    result = cli("fit", env, "--teacher", data / "zoo" / folder, "--json").json
    assert result["student"]["return_mean"] >= least and result["student"]["safe_rate"] is None


def test_a_task_that_no_linear_law_can_do_says_how_far_short_it_falls(data, cli):
    assert "short by" in cli("fit", "Pendulum-v1", "--teacher", data / "zoo/ddpg/Pendulum-v1_1").err
