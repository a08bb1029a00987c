"""Checkpoints whose settings, statistics or packing say more than their tensors do."""

import io
import json
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from packaging.version import Version
from torch import nn

import distill
from distill import DistillError, load_teacher
from tests.helpers import DATA, mlp, write
from tests.test_checkpoints import (
    A2C,
    ELU,
    MEAN,
    OTHER,
    RSL,
    SKRL,
    STD,
    TANH,
    TRAINED,
    VAR,
    WIDE,
    clipped,
    under,
)
from tests.test_teachers import ENV, HIGH, LOW, NET, Bomb, X, gives, renamed, to_limits

SAVED = DATA / "saved"
INDEX = json.loads((SAVED / "index.json").read_text()) if DATA.is_dir() else {"absent": None}
GAUSSIAN = mlp(3, 8, 8, 4, activation=nn.Tanh, seed=7)
STANDARD = (X - MEAN) / VAR.sqrt()


def with_settings(content, name, settings):
    torch.save(content, "t.pt")
    Path(name).parent.mkdir(exist_ok=True)
    write(name, json.dumps(settings) if name.endswith(".json") else yaml.dump(settings))
    return "t.pt"


def games(**params):
    return {"params": {"network": {"mlp": {"activation": "elu"}}} | params}


def skrl(**policy):
    return {"models": {"policy": policy, "value": {"output": "ONE", "hidden_activation": ["relu"]}}}


GAMES, SHARED = {"model": under("a2c_network", A2C)}, {"policy": SKRL, "value": SKRL}
SKRL_1 = renamed(ELU, "net.0", "net.2", "mean_net.0") | under("value_net.0", OTHER[4])
MU_TANH = {"mlp": {"activation": "elu"}, "space": {"continuous": {"mu_activation": "tanh"}}}
ISAAC = {
    "rsl_rl clips": (
        {"model_state_dict": RSL} | TRAINED, {"clip_actions": 0.2}, ELU(X).clamp(-0.2, 0.2)
    ),
    "rl_games squashes": (GAMES, games(network=MU_TANH), to_limits(ELU(X).tanh())),
    "rl_games behind its wrapper": (
        GAMES,
        games(env={"clip_actions": 2.0, "clip_observations": 0.5}),
        2 * ELU(X.clamp(-0.5, 0.5)).clamp(-1, 1),
    ),
    "rl_games without rescaling": (GAMES, games(config={"clip_actions": False}), ELU(X)),
    "skrl": (SHARED, skrl(output="2 * tanh(ACTIONS)"), 2 * ELU(X).tanh()),
    "skrl 1.1": (
        {"policy": SKRL_1 | {"log_std_parameter": STD}},
        skrl(hidden_activation=["elu", "elu"], output_activation="tanh", output_scale=3.0),
        3 * ELU(X).tanh(),
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:.*trained with action limits")
@pytest.mark.parametrize(("content", "settings", "expected"), ISAAC.values(), ids=ISAAC)
def test_isaac_labs_settings_give_the_output(content, settings, expected):
    gives(
        load_teacher(with_settings(content, "params/agent.yaml", settings), ENV), clipped(expected)
    )


@pytest.mark.parametrize(
    "policy", [{"output": "ACTIONS + STATES"}, {"hidden_activation": ["elu", "tanh"]}]
)
def test_settings_that_cannot_be_followed_are_not_passed_over(policy):
    with pytest.raises(DistillError, match=r"its settings.*layers="):
        load_teacher(with_settings(SHARED, "params/agent.yaml", skrl(**policy)), ENV)


def as_arrays(tensors):
    return {key: tensor.numpy() for key, tensor in tensors.items()}


class TestRllib:
    MEANS = to_limits(GAUSSIAN(X)[:, :2].clamp(-1, 1))
    MODULE = renamed(
        GAUSSIAN,
        "encoder.actor_encoder.net.mlp.0",
        "encoder.actor_encoder.net.mlp.2",
        "pi.net.mlp.0",
    ) | renamed(
        OTHER,
        "encoder.critic_encoder.net.mlp.0",
        "encoder.critic_encoder.net.mlp.2",
        "vf.net.mlp.0",
    )

    def test_an_old_model(self):
        names = "_hidden_layers.0._model.0", "_hidden_layers.1._model.0", "_logits._model.0"
        torch.save(renamed(GAUSSIAN, *names) | under("_value_branch._model.0", OTHER[4]), "t.pt")
        gives(load_teacher("t.pt", ENV), self.MEANS)
        write("params.json", '{"normalize_actions": false, "model": {"fcnet_activation": "tanh"}}')
        gives(load_teacher("t.pt", ENV), clipped(GAUSSIAN(X)[:, :2]))

    def test_an_old_policys_state_holds_its_settings(self):
        names = "_hidden_layers.0._model.0", "_hidden_layers.1._model.0", "_logits._model.0"
        spec = {"config": {"model": {"fcnet_activation": "relu", "post_fcnet_activation": "elu"}}}
        state = {"weights": as_arrays(renamed(WIDE, *names)), "policy_spec": spec}
        Path("policy_state.pkl").write_bytes(pickle.dumps(state | {"version": Version("1.1")}))
        gives(load_teacher("policy_state.pkl", ENV), to_limits(WIDE(X)[:, :2].clamp(-1, 1)))

    def test_a_modules_pickle_and_its_filter(self):
        path = Path("learner_group/learner/rl_module/default_policy/module_state.pkl")
        path.parent.mkdir(parents=True)
        path.write_bytes(pickle.dumps(as_arrays(self.MODULE)))
        for given in (path, "."):
            gives(load_teacher(given, ENV), self.MEANS)
        Path("env_runner/env_to_module_connector/MeanStdFilter").mkdir(parents=True)
        with pytest.raises(DistillError, match="MeanStdFilter"):
            load_teacher(path, ENV)


class TestD3rlpy:
    LAYERS = "_encoder._layers.0", "_encoder._layers.2", "_fc"
    LIMITS = {"type": "min_max", "params": {"minimum": LOW.tolist(), "maximum": HIGH.tolist()}}  # noqa: RUF012
    RANGE = {"type": "min_max", "params": {"minimum": [-1, -1, 0], "maximum": [3, 1, 1]}}  # noqa: RUF012
    SHARE = (X - torch.tensor([-1, -1, 0])) / torch.tensor([4, 2, 1])

    def test_version_1_and_its_scalers(self):
        policy = renamed(NET, "_encoder._fcs.0", "_encoder._fcs.1", "_mu") | under(
            "_logstd", ELU[4]
        )
        content = {"_policy": policy, "_targ_policy": under("_encoder._fcs", WIDE)}
        torch.save(content, "t.pt")
        gives(load_teacher("t.pt", ENV), clipped(NET(X).tanh()))
        settings = {"algorithm": "CQL", "scaler": self.RANGE, "action_scaler": self.LIMITS}
        teacher = load_teacher(with_settings(content, "params.json", settings), ENV)
        gives(teacher, to_limits(NET(self.SHARE).tanh()))

    def packed(self, kind):
        weights = io.BytesIO()
        torch.save({"policy": renamed(TANH, *self.LAYERS)}, weights)
        factory = {"type": "vector", "params": {"activation": "tanh", "last_activation": None}}
        params = {"observation_scaler": self.RANGE, "action_scaler": self.LIMITS}
        config = {"config": {"type": kind, "params": params | {"actor_encoder_factory": factory}}}
        content = {"torch": weights.getvalue(), "config": json.dumps(config), "version": "2.8.1"}
        Path("t.d3").write_bytes(pickle.dumps(content))
        return "t.d3"

    def test_version_2(self):
        gives(load_teacher(self.packed("td3"), ENV), to_limits(TANH(2 * self.SHARE - 1).tanh()))

    def test_an_algorithm_that_samples(self):
        with pytest.raises(DistillError, match="does not act by one network"):
            load_teacher(self.packed("crr"), ENV)


def test_brax(monkeypatch):
    def member(module, name, thing):
        thing.__module__, thing.__qualname__ = module, name
        parts = module.split(".")
        for end in range(len(parts)):
            key = ".".join(parts[: end + 1])
            monkeypatch.setitem(sys.modules, key, types.ModuleType(key))
        setattr(sys.modules[module], name, thing)
        return thing

    rebuild = member("jax._src.array", "_reconstruct_array", lambda *_: pytest.fail("it was run"))
    statistics = member("brax.training.acme.running_statistics", "State", type("State", (), {}))()

    class Array:
        def __init__(self, tensor):
            self.values = tensor.numpy()

        def __reduce__(self):
            return rebuild, (*self.values.__reduce__(), {"weak_type": False})

    def flax(net):
        layers = ({"bias": Array(each.bias), "kernel": Array(each.weight.T)} for each in net[::2])
        return {"params": {f"hidden_{index}": layer for index, layer in enumerate(layers)}}

    vars(statistics).update(mean=Array(MEAN), std=Array(VAR.sqrt()), summed_variance=Array(VAR))
    net = mlp(3, 8, 8, 4, activation=nn.SiLU)
    Path("t").write_bytes(pickle.dumps((statistics, flax(net), flax(OTHER))))
    for options, seen in ({}, STANDARD), ({"normalize": "t"}, STANDARD), ({"normalize": False}, X):
        gives(load_teacher("t", ENV, **options), clipped(net(seen)[:, :2].tanh()))
    Path("t").write_bytes(pickle.dumps((statistics, flax(net))))  # SAC, or an older PPO
    with pytest.raises(DistillError, match="activation"):
        load_teacher("t", ENV)


def test_omnisafe_with_a_clip_for_each_input():
    clip = torch.tensor([1.0, 5, 0.5])
    moments = {"_mean": MEAN, "_sumsq": VAR, "_var": VAR, "_std": VAR.sqrt(), "_clip": clip}
    torch.save({"pi": under("mean", TANH) | {"log_std": STD}, "obs_normalizer": moments}, "t.pt")
    gives(load_teacher("t.pt", ENV), to_limits(TANH(STANDARD.clamp(-clip, clip)).clamp(-1, 1)))


@pytest.mark.parametrize(
    "content",
    [under("module.0.module", GAUSSIAN), TANH.state_dict() | {"5.var_param": STD}],
    ids=["TorchRL", "a free deviation"],
)
def test_an_actor_with_no_usual_form_is_a_question(content):
    torch.save(content, "t.pt")
    with pytest.raises(DistillError, match=r"activation=.*squash="):
        load_teacher("t.pt", ENV)
    net = GAUSSIAN if len(content) == 6 else TANH
    gives(
        load_teacher("t.pt", ENV, activation="tanh", squash="tanh"), to_limits(net(X)[:, :2].tanh())
    )


def test_twice_the_outputs_are_means_and_deviations_once_the_user_says_how_they_act():
    torch.save(WIDE.state_dict(), "t.pt")
    with pytest.raises(DistillError, match=r"gives 4 outputs.*squash"):
        load_teacher("t.pt", ENV)
    gives(load_teacher("t.pt", ENV, squash="tanh"), to_limits(WIDE(X)[:, :2].tanh()))


@pytest.mark.parametrize(
    ("name", "save", "seen"),
    [
        ("obs_norm.pt", lambda path: torch.save({"_mean": MEAN, "_var": VAR}, path),
         (X - MEAN) / (VAR + 0.01).sqrt()),
        ("stats.npz", lambda path: np.savez(path, mean=MEAN, std=VAR.sqrt()), STANDARD),
        ("obs_rms.json",
         lambda path: write(path, json.dumps({"mean": MEAN.tolist(), "var": VAR.tolist()})),
         STANDARD),
    ],
)  # fmt: skip
def test_statistics_in_the_next_file_are_a_question(name, save, seen):
    torch.save(NET.state_dict(), "t.pt")
    save(name)
    with pytest.raises(DistillError, match=f"{name} beside it"):
        load_teacher("t.pt", ENV)
    gives(load_teacher("t.pt", ENV, normalize=name), to_limits(NET(seen).tanh()))
    gives(load_teacher("t.pt", ENV, normalize=False), to_limits(NET(X).tanh()))


def test_a_path_pickled_by_python_3_13(monkeypatch):
    monkeypatch.setitem(sys.modules, "pathlib._local", module := types.ModuleType("pathlib._local"))
    module.PosixPath = type("PosixPath", (), {"__module__": "pathlib._local"})
    module.PosixPath.__reduce__ = lambda self: (type(self), ("runs", "a"))
    torch.save({"actor": NET.state_dict(), "folder": module.PosixPath()}, "t.pt")
    gives(load_teacher("t.pt", ENV), to_limits(NET(X).tanh()))


@pytest.mark.parametrize("holder", ["weights", "inner file", "settings"])
def test_no_pickle_of_these_kinds_runs_code(holder):
    arrays, inner = as_arrays(TestRllib.MODULE), io.BytesIO()
    torch.save(Bomb(), inner)
    contents = {
        "weights": arrays | {"notes": Bomb()},
        "inner file": {"torch": inner.getvalue(), "config": "{}"},
        "settings": arrays,
    }
    Path("t.pkl").write_bytes(pickle.dumps(contents[holder]))
    Path("class_and_ctor_args.pkl").write_bytes(pickle.dumps(Bomb()))
    with pytest.raises(DistillError, match="could run code"):
        load_teacher("t.pkl", ENV)
    assert not Path("exploded").exists()


# What the questions are answered with. Those with None are refused for what they are.
ANSWERS = {
    "onnx_metadata_scale": {"action_scale": 0.25, "action_offset": 0.4},
    "statistics_in_sibling_pt": {
        "normalize": "obs_normalizer.pt", "activation": "tanh", "squash": "clip"
    },
    "torchrl_loc_scale": {"activation": "tanh", "squash": "tanh"},
    "log_action_with_next_state": {"lag": 1},
    "log_cmd_columns": {"actions": ["cmd_pos_1", "cmd_pos_2"]},
    "log_last_is_battery": {"actions": ["torque"], "features": ["angle", "rate"]},
    "log_state_named_u": {"actions": ["elevator"]},
    "log_sentinel": {"missing": -9999},
    "onnx_int8_dynamic": None,
    "log_ulog": None,
}  # fmt: skip


@pytest.mark.parametrize("name", INDEX)
def test_the_shared_files_give_their_actions_or_ask(name, data, monkeypatch):
    monkeypatch.chdir(SAVED / name)
    entry, expected, answer = INDEX[name], np.load("expected.npz"), ANSWERS.get(name)

    def opened(**keywords):
        if "data" in entry:
            return distill.fit(entry.get("env"), data=entry["data"], **keywords)
        return load_teacher(entry["teacher"], entry["env"], **keywords)

    if name in ANSWERS:
        assert entry["may_ask"]
        with pytest.raises(DistillError, match=f"`{next(iter(answer or ['(teacher|data)']))}"):
            opened()
    if answer or name not in ANSWERS:
        policy, seen = opened(**answer or {}), expected["observations"]
        seen = np.pad(seen, ((0, 0), (0, int(name == "log_last_is_battery"))))  # its weight is zero
        np.testing.assert_allclose(policy(seen), expected["actions"], atol=1e-3)
