"""Checkpoints as training libraries and hand-written scripts lay them out."""

import argparse
import json
import logging
import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

import distill
from distill import DistillError, load_teacher
from tests.helpers import DATA, QUICK, mlp, without_returns, write
from tests.test_teachers import ENV, HIGH, LOW, NET, X, gives, renamed, to_limits

ELU, TANH = (mlp(3, 8, 8, 2, activation=kind) for kind in (nn.ELU, nn.Tanh))
OTHER, WIDE = mlp(3, 8, 8, 1, seed=5), mlp(3, 8, 8, 4, seed=6)
MEAN, VAR, STD = torch.tensor([0.5, -1, 0.2]), torch.tensor([0.04, 2, 0.5]), torch.zeros(2)
LAYOUTS = DATA / "layouts"
INDEX = json.loads((LAYOUTS / "index.json").read_text()) if DATA.is_dir() else {"absent": None}


def under(prefix, tensors):
    tensors = tensors.state_dict() if isinstance(tensors, nn.Module) else tensors
    return {f"{prefix}.{key}": value for key, value in tensors.items()}


def clipped(y):
    return y.clamp(LOW, HIGH)


EMPIRICAL = {"_mean": MEAN[None], "_var": VAR[None], "_std": VAR[None].sqrt()}
RSL = {"std": STD} | under("actor", ELU) | under("critic", OTHER)
BY_RSL = clipped(ELU((X - MEAN) / (VAR.sqrt() + 0.01)))
TRAINED = {"iter": 9, "infos": None}
A2C = renamed(ELU, "actor_mlp.0", "actor_mlp.2", "mu") | {"sigma": STD} | under("value", OTHER[4])
GAMES = under("a2c_network", A2C) | under(
    "running_mean_std", {"running_mean": MEAN, "running_var": VAR}
)
SKRL = renamed(ELU, "net_container.0", "net_container.2", "policy_layer") | under(
    "value_layer", OTHER[4]
)
SCALER = {"running_mean": MEAN, "running_variance": VAR, "current_count": torch.tensor(9.0)}
TRUNK = "preprocess.model.model.0", "preprocess.model.model.2"
CASES = {
    "rsl_rl": ({"model_state_dict": RSL}, clipped(ELU(X))),
    "rsl_rl with log_std": (
        {"model_state_dict": under("actor", ELU) | {"log_std": STD}} | TRAINED, clipped(ELU(X))
    ),
    "rsl_rl 2": (
        {"model_state_dict": RSL, "obs_norm_state_dict": EMPIRICAL,
         "privileged_obs_norm_state_dict": {key: 2 * v for key, v in EMPIRICAL.items()}},
        BY_RSL,
    ),
    "rsl_rl 3": ({"model_state_dict": RSL | under("actor_obs_normalizer", EMPIRICAL)}, BY_RSL),
    "rsl_rl 5": (
        {"actor_state_dict": under("mlp", ELU) | under("obs_normalizer", EMPIRICAL)
         | {"distribution.std_param": STD}, "critic_state_dict": under("mlp", OTHER)},
        BY_RSL,
    ),
    "rl_games": (
        {"model": under("_orig_mod", GAMES), "last_mean_rewards": np.float32(3)},
        to_limits(ELU(((X - MEAN) / (VAR + 1e-5).sqrt()).clamp(-5, 5)).clamp(-1, 1)),
    ),
    "rl_games SAC": (
        {"actor": under("trunk", WIDE), "frame": 9, "epoch": 1}, to_limits(WIDE(X)[:, :2].tanh())
    ),
    "skrl": (
        {"policy": SKRL | {"log_std_parameter": STD}, "value": SKRL, "state_preprocessor": SCALER},
        clipped(ELU(((X - MEAN) / VAR.sqrt()).clamp(-5, 5))),
    ),
    "Tianshou DDPG": (
        under("actor", renamed(NET, *TRUNK, "last.model.0"))
        | under("actor_old", renamed(WIDE, *TRUNK, "last.model.0")),
        to_limits(NET(X).tanh()),
    ),
    "Tianshou PPO": (
        under("policy.actor", renamed(NET, *TRUNK, "mu.model.0") | {"sigma_param": STD[:, None]}),
        to_limits(NET(X).clamp(-1, 1)),
    ),
    "Spinning Up PPO": (
        {"pi.log_std": STD} | under("pi.mu_net", TANH) | under("v.v_net", OTHER), clipped(TANH(X))
    ),
    "two heads": (
        renamed(NET, "net.0", "net.2", "mu_layer") | under("log_std_layer", TANH[4]),
        to_limits(NET(X).tanh()),
    ),
    "statistics as lists": (
        {"actor": NET.state_dict(), "obs_rms": {"mean": MEAN.tolist(), "var": VAR.tolist()},
         "ret_rms": {"mean": 3.0, "var": 2.0}},
        to_limits(NET((X - MEAN) / VAR.sqrt()).tanh()),
    ),
    "statistics as buffers": (
        NET.state_dict() | {"obs_mean": MEAN, "obs_std": VAR.sqrt()},
        to_limits(NET((X - MEAN) / VAR.sqrt()).tanh()),
    ),
    "a value head, copies and an optimiser": (
        {"agent": {"ac": renamed(NET, "pi.fc1", "pi.fc2", "pi.mu") | under("pi.log_std", WIDE[4])
                   | under("q1", OTHER), "ac_targ": under("pi", WIDE), "log_alpha": STD[0],
                   "actor_opt": {"state": {0: {"exp_avg": torch.zeros(8, 3)}}}},
         "last_states": torch.zeros(4, 3)},
        to_limits(NET(X).tanh()),
    ),
    "a shared trunk": (
        renamed(NET, "fc1", "fc2", "action_head") | under("V", OTHER[4]), to_limits(NET(X).tanh())
    ),
    "a model beside the actor": (
        {"policy": NET.state_dict(), "dynamics": mlp(5, 8, 3).state_dict()},
        to_limits(NET(X).tanh())
    ),
    "numpy and argparse": (
        {"actor": NET.state_dict(), "best": np.float64(2), "scores": np.arange(3),
         "args": argparse.Namespace(lr=0.1)},
        to_limits(NET(X).tanh()),
    ),
}  # fmt: skip


@pytest.mark.parametrize(("content", "expected"), CASES.values(), ids=CASES)
def test_layouts(content, expected):
    torch.save(content, "t.pt")
    gives(load_teacher("t.pt", ENV), expected)


def test_tianshous_dqn():
    net = mlp(4, 8, 8, 2)
    torch.save(
        under("model.model.model", net) | under("model_old.model.model", mlp(4, 8, 8, 2, seed=1)),
        "t.pt",
    )
    seen = torch.cat([X, X[:, :1]], 1)
    np.testing.assert_allclose(
        load_teacher("t.pt", "CartPole-v1").scores(seen), net(seen), atol=1e-6
    )


def test_the_usual_activation_is_stated_unless_the_runs_own_settings_give_one(caplog):
    caplog.set_level(logging.INFO, "distill")
    torch.save({"model_state_dict": RSL}, "model_9.pt")
    load_teacher("model_9.pt", ENV)
    assert "ELU between layers, as is usual with rsl_rl" in caplog.text
    Path("params").mkdir()
    write("params/agent.yaml", "policy:\n  activation: tanh\n  dims: !!python/tuple [8, 8]")
    gives(load_teacher("model_9.pt", ENV), clipped(TANH(X)))


@pytest.mark.parametrize("name", INDEX)
def test_the_shared_layouts_give_their_expected_actions(name, data):
    entry, expected = INDEX[name], np.load(LAYOUTS / name / "expected.npz")
    if "data" in entry:
        policy = distill.fit(data=LAYOUTS / name / entry["data"])
    else:
        policy = load_teacher(LAYOUTS / name / entry["teacher"], entry["env"], **entry["keywords"])
    np.testing.assert_allclose(policy(expected["observations"]), expected["actions"], atol=1e-3)


def with_statistics(norm):
    rng = torch.Generator().manual_seed(0)
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5, generator=rng)
    return norm.eval().requires_grad_(False)


class TestSpeltOut:
    def save(self, **extra):
        self.parts = {"fc1": NET[0], "fc2": NET[2], "fc3": NET[4], **extra}
        actor = nn.ModuleDict(self.parts).state_dict()
        torch.save({"actor": actor, "actor_target": {k: 0 * v for k, v in actor.items()}}, "t.pt")

    def run(self, words):
        functions = self.parts | {"relu": nn.ReLU(), "tanh": nn.Tanh()}
        return nn.Sequential(*(functions[word] for word in words.split()))(X)

    @pytest.mark.parametrize(
        "words",
        ["fc1 bn1 relu fc2 relu fc3", "fc1 relu bn1 fc2 relu fc3", "bn0 fc1 relu fc2 relu fc3",
         "fc1 ln relu fc2 tanh fc3", "fc1 relu fc2 relu fc3 tanh", "fc1 relu fc3"],
    )  # fmt: skip
    def test_words_run_in_order_and_other_tensors_are_ignored(self, words):
        norms = {"bn0": nn.BatchNorm1d(3), "bn1": nn.BatchNorm1d(8), "ln": nn.LayerNorm(8)}
        self.save(**{name: with_statistics(norm) for name, norm in norms.items()})
        gives(load_teacher("t.pt", ENV, layers=words), clipped(self.run(words)))
        gives(
            load_teacher("t.pt", ENV, layers=words, squash="tanh"),
            to_limits(self.run(words).tanh()),
        )

    @pytest.mark.parametrize(
        ("extra", "words"),
        [
            ({"bn1": nn.BatchNorm1d(8)}, "fc1 bn1 relu fc2 relu fc3"),
            ({"bn0": nn.BatchNorm1d(3)}, "bn0 fc1 relu fc2 relu fc3"),
            ({"gate": OTHER[4]}, "fc1 relu fc2 relu fc3"),
        ],
    )
    def test_a_refusal_gives_flags_that_work_and_are_stored(self, extra, words, cli, refused):
        self.save(**extra)
        line = refused("fit", ENV, "--teacher", "t.pt", naming=f'--layers "{words}"')
        flags = shlex.split(re.search(r"--layers.*(?=\.$)", line)[0])
        fitted = cli("fit", ENV, "--teacher", "t.pt", *flags, "--json", *QUICK).json
        again = cli("evaluate", "controller.json", "--trust", "--episodes", 16, "--json").json
        assert without_returns(again)["teacher"] == fitted["teacher"]

    @pytest.mark.parametrize(
        ("words", "naming"),
        [("fc1 relu fc4", "'fc4'"), ("fc2 relu fc1", "one chain"), ("relu", "one chain")],
    )
    def test_faults(self, words, naming, refused):
        self.save()
        refused("evaluate", ENV, "--teacher", "t.pt", "--layers", words, naming=naming)


def test_scale_and_offset_come_last_before_the_clip_and_are_stored(cli, refused):
    torch.save(NET.state_dict(), "t.pt")
    teacher = load_teacher("t.pt", ENV, squash="clip", action_scale=[9, -2], action_offset=2)
    gives(teacher, clipped(NET(X) * torch.tensor([9, -2]) + 2))
    flags = (
        "--squash",
        "clip",
        "--activation",
        "relu",
        "--action-scale",
        "9,-2",
        "--action-offset",
        -1,
    )
    fitted = cli("fit", ENV, "--teacher", "t.pt", *flags, "--json", *QUICK).json
    again = cli("evaluate", "controller.json", "--trust", "--episodes", 16, "--json").json
    assert without_returns(again)["teacher"] == fitted["teacher"]
    refused("fit", ENV, "--teacher", "t.pt", "--action-scale", "1,2,3", naming="got 3")
    refused("fit", ENV, "--teacher", "t.pt", "--action-offset", "x", naming="action_offset")
    with pytest.raises(DistillError, match="continuous actions"):
        distill.evaluate("CartPole-v1", teacher=lambda x: x[:, 2] > 0, action_offset=1)


def test_gymnasiums_pickled_statistics():
    statistics = RunningMeanStd(shape=(3,))
    statistics.mean, statistics.var = MEAN.numpy(), VAR.numpy()
    Path("rms.pkl").write_bytes(pickle.dumps(statistics))
    torch.save(NET.state_dict(), "t.pt")
    gives(
        load_teacher("t.pt", ENV, normalize="rms.pkl"),
        to_limits(NET((X - MEAN) / VAR.sqrt()).tanh()),
    )


def test_an_array_of_objects_is_never_built(refused):
    torch.save({"actor": NET.state_dict(), "notes": np.array([{}], object)}, "t.pt")
    refused("evaluate", ENV, "--teacher", "t.pt", naming="state_dict()")


def test_a_module_that_gives_a_distribution_acts_by_its_mode():
    class Squashed(nn.Module):
        def forward(self, x):
            normal = torch.distributions.Normal(NET(x), 1.0)
            return torch.distributions.TransformedDistribution(
                normal, torch.distributions.TanhTransform()
            )

    ours, theirs = (
        distill.evaluate(ENV, teacher=t).teacher
        for t in (Squashed(), nn.Sequential(NET, nn.Tanh()))
    )
    assert ours == theirs


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_that_keeps_a_state_is_refused_as_recurrent(refused):
    class Filtered(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("memory", torch.zeros(1, 2))

        def forward(self, x):
            self.memory[:] = 0.9 * self.memory + x[:, :2]
            return self.memory.clone()

    torch.jit.script(Filtered()).save("t.pt")
    refused("evaluate", ENV, "--teacher", "t.pt", "--trust", naming="recurrent")


@pytest.mark.parametrize(
    "beside",
    [
        {"config": {"obs_noise_mean": [0.0] * 3, "obs_noise_std": [0.01] * 3}},
        {"obs_mean": None, "obs_std": None, "grad_norm": {"mean": 1.0, "std": 2.0}},
        {"normalize_obs": False, "obs_rms": {"mean": [1.0] * 3, "var": [2.0] * 3}},
    ],
    ids=["noise", "empty", "switched off"],
)
def test_what_only_looks_like_a_normaliser_or_a_librarys_layout_is_not_one(beside):
    torch.save({"actor_state_dict": under("mlp", NET), **beside}, "t.pt")
    gives(load_teacher("t.pt", ENV), to_limits(NET(X).tanh()))


@pytest.mark.parametrize(
    "names", ["obs_mu obs_sigma", "mean_obs std_obs", "state_means state_stds", "X_mean X_std"]
)
def test_other_spellings_of_statistics(names):
    statistics = dict(zip(names.split(), (MEAN.numpy(), VAR.sqrt().numpy()), strict=True))
    torch.save({"actor": NET.state_dict(), **statistics}, "t.pt")
    gives(load_teacher("t.pt", ENV), to_limits(NET((X - MEAN) / VAR.sqrt()).tanh()))


@pytest.mark.parametrize(
    "beside",
    [
        {"obs_rms": ([0.0] * 3, [1.0] * 3)},
        {"filter": {"mean": [0.0] * 3, "M2": [1.0] * 3}},
        {"action_mean": [1.0, 2.0]},
        {"obs_scale": [1.0, 2.0, 3.0]},
    ],
    ids=str,
)
def test_statistics_that_cannot_be_applied_are_a_question(beside):
    torch.save({"actor": NET.state_dict(), **beside}, "t.pt")
    with pytest.raises(DistillError, match=r"does not say how that is applied.*normalize=False"):
        load_teacher("t.pt", ENV)
    gives(load_teacher("t.pt", ENV, normalize=False), to_limits(NET(X).tanh()))


def test_a_lone_vector_of_weights_is_a_prelu_or_is_refused(refused):
    net = nn.Sequential(NET[0], nn.PReLU(init=0.4), NET[4], nn.RMSNorm(2)).requires_grad_(False)
    torch.save(net.state_dict(), "t.pt")
    gives(load_teacher("t.pt", ENV, layers="0 1 2"), clipped(net[:3](X)))
    refused("evaluate", ENV, "--teacher", "t.pt", "--layers", "0 1 2 3", naming="RMS norm")


def test_the_suggested_layers_never_end_in_the_critic(refused):
    heads = renamed(OTHER, "fc1", "fc2", "value_head") | under("action_head", OTHER[4])
    torch.save(heads | under("norm", nn.LayerNorm(3)), "t.pt")
    refused("evaluate", "Pendulum-v1", "--teacher", "t.pt", naming="fc2 relu action_head")


@pytest.mark.parametrize("first", ["", "running_mean_std "])
def test_a_stored_normaliser_applies_once_under_layers(first):
    torch.save({"model": GAMES}, "t.pt")
    teacher = load_teacher("t.pt", ENV, layers=f"{first}actor_mlp.0 elu actor_mlp.2 elu mu")
    near = MEAN + X * VAR.sqrt() / 2  # within the normaliser's clip
    np.testing.assert_allclose(teacher(near), clipped(ELU(X / 2)), atol=1e-4)


def test_the_suggested_layers_follow_a_sequentials_numbers(refused):
    norm = nn.BatchNorm1d(8)
    for middle, words in ((norm, nn.ReLU()), "0 1 relu 3"), ((nn.ReLU(), norm), "0 relu 2 3"):
        torch.save(nn.Sequential(NET[0], *middle, NET[4]).state_dict(), "t.pt")
        refused("evaluate", ENV, "--teacher", "t.pt", naming=f'--layers "{words}"')


@pytest.mark.parametrize("inside", [False, True], ids=["beside the actor", "as its buffer"])
def test_a_max_action_is_held_against_the_limits(inside, refused):
    def save(bound):
        actor = OTHER.state_dict() if inside else {"actor": OTHER.state_dict()}
        torch.save(actor | {"max_action": torch.tensor(bound)}, "t.pt")

    save(2.0)
    gives(load_teacher("t.pt", "Pendulum-v1"), 2 * OTHER(X).tanh())
    save(1.4)
    for flags in ((), ("--layers", "0 relu 2 relu 4", "--squash", "tanh")):
        refused(
            "evaluate", "Pendulum-v1", "--teacher", "t.pt", *flags, naming="--action-scale 0.7."
        )
    gives(
        load_teacher("t.pt", "Pendulum-v1", squash="tanh", action_scale=0.7), 1.4 * OTHER(X).tanh()
    )


def test_a_checkpoints_own_settings_give_its_activation():
    torch.save({"actor": TANH.state_dict(), "config": {"activation": "Tanh"}}, "t.pt")
    gives(load_teacher("t.pt", ENV), to_limits(TANH(X).tanh()))


def test_several_networks_are_all_offered(refused):
    torch.save({"ema": NET.state_dict(), "model": TANH.state_dict()}, "t.pt")
    refused("evaluate", ENV, "--teacher", "t.pt", naming=['"ema.0 relu ema.2', '"model.0 relu'])
    heads = renamed(NET, "fc1", "fc2", "alpha_head") | under("beta_head", TANH[4])
    torch.save(heads, "t.pt")
    refused("evaluate", ENV, "--teacher", "t.pt", naming="do not form one chain")
