"""What a teacher's file leaves open is checked against episodes, a log, and its saved return."""

import json
import re
import shlex
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import distill
from distill import DistillError, load_teacher
from tests.helpers import THIRD_PARTY, linear_toml, mlp, write
from tests.test_checkpoints import TRUNK, under
from tests.test_graphs import node, save_graph
from tests.test_teachers import renamed

GAIN, LIMIT = np.array([-1.0, -1.2]), 3
SMALL = {"episodes": 8, "eval_episodes": 2}
STATES = np.random.default_rng(0).uniform(-1, 1, (200, 2))


@cache
def actor(activation, squashed=True):
    """For an unstable plant: random hidden layers, and a last one that gives a stabilising law."""
    net = mlp(2, 32, 32, 1, activation=activation)
    x = torch.tensor(STATES, dtype=torch.float32)
    wanted = STATES @ GAIN
    features = np.column_stack([net[:4](x), np.ones(len(x))])
    solved = np.linalg.lstsq(features, np.arctanh(wanted / LIMIT) if squashed else wanted, 1e-3)[0]
    net[4].weight[:], net[4].bias[:] = torch.tensor(solved[:-1]), solved[-1]
    return net


@pytest.fixture
def plant():
    return write("p.toml", linear_toml([[1.1, 0.5], [0, 1]], [[0], [1]], safe=4, limit=LIMIT))


def saved(activation, squashed=True):
    save_file(actor(activation, squashed).state_dict(), "t.safetensors")
    return "t.safetensors"


def logged(actions):
    np.savetxt("log.csv", np.c_[STATES, actions], delimiter=",", header="x0,x1,u0", comments="")
    return "log.csv"


def ending_in_tanh():
    first, second, last = (
        {f"W{i}": layer.weight.numpy(), f"B{i}": layer.bias.numpy()}
        for i, layer in enumerate(actor(nn.Tanh)[::2])
    )
    nodes = []
    for i, (source, target) in enumerate([("x", "a"), ("a", "b"), ("b", "y")]):
        nodes += [node("Gemm", [source, f"W{i}", f"B{i}"], [f"z{i}"], transB=1)]
        nodes += [node("Tanh", [f"z{i}"], [target])]
    save_graph(nodes, shape=("batch", 2), **first, **second, **last)
    return "t.onnx"


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (lambda: saved(nn.Tanh), "--activation tanh --squash tanh"),
        (lambda: saved(nn.ReLU, squashed=False), "--activation relu --squash clip"),
        (ending_in_tanh, "--squash rescale"),
    ],
    ids=["activation", "linear output", "tanh output"],
)
@pytest.mark.parametrize("with_log", [False, True], ids=["episodes", "log"])
def test_a_misread_teacher_stops_with_the_readings_and_saves_nothing(
    make, flags, with_log, plant, cli, refused
):
    command = ["fit", plant, "--teacher", make(), "--json"]
    command += ["--data", logged(STATES @ GAIN)] if with_log else ["--episodes", 8]
    line = refused(*command, naming=["as assumed, with --", f"with {flags}"])
    assert not Path("controller.json").exists()
    assumed = float(re.search(r"(\S+?)%? as assumed", line)[1])
    right = float(re.search(rf"(\S+?)%? with {flags}", line)[1])
    assert abs(right) < abs(assumed) / 1.2
    np.testing.assert_allclose(
        cli(*command, *shlex.split(flags)).json["weights"], [GAIN], atol=0.15
    )


def test_the_usual_reading_needs_no_flag_where_nothing_contradicts_it(plant):
    noisy = STATES @ GAIN + np.random.default_rng(1).normal(0, 0.2, len(STATES))
    with warnings.catch_warnings(action="error"):
        for options in (SMALL, {"data": logged(noisy)}):
            fitted = distill.fit(plant, saved(nn.ReLU), **options)
            np.testing.assert_allclose(fitted.weights, [GAIN], atol=0.15)


def test_a_log_of_states_alone_leaves_the_check_to_episodes(plant):
    with pytest.raises(DistillError, match="Over 16 episodes"):
        distill.fit(plant, saved(nn.Tanh), data=(STATES, None))


def test_another_controllers_log_cannot_confirm_a_guess(plant):
    other = logged(np.random.default_rng(1).normal(size=len(STATES)))
    with pytest.raises(DistillError, match="no reading explains them"):
        distill.fit(plant, saved(nn.ReLU), data=other)
    fitted = distill.fit(plant, "t.safetensors", data=other, activation="relu", squash="tanh")
    np.testing.assert_allclose(fitted.weights, [GAIN], atol=0.15)


def test_a_settled_forward_pass_costs_no_step(plant):
    settled = (
        {"activation": "relu", "squash": "tanh"},
        {"layers": "0 relu 2 relu 4", "squash": "tanh"},
    )
    steps = [
        distill.fit(plant, saved(nn.ReLU), **SMALL, **options).metrics["env_steps"]
        for options in (*settled, {})
    ]
    assert steps[0] == steps[1] == 8 * 50 < steps[2]


def test_a_budget_with_no_room_for_the_check_names_one_that_has(plant, cli, refused):
    command = "fit", plant, "--teacher", saved(nn.ReLU), "--json", "--budget"
    enough = int(re.search(r"--budget (\d+)", refused(*command, 500, naming="--squash tanh"))[1])
    assert cli(*command, enough).json["env_steps"] <= enough


def test_a_short_horizon_does_not_hide_a_misreading(plant):
    with pytest.raises(DistillError, match="does clearly better"):
        distill.evaluate(plant, teacher=saved(nn.Tanh), horizon=1)


def test_a_loaded_teacher_keeps_its_guesses_and_takes_their_answers(plant):
    teacher = load_teacher(saved(nn.Tanh), plant)
    with pytest.raises(DistillError, match='activation="tanh"'):
        distill.fit(plant, teacher, **SMALL)
    fitted = distill.fit(plant, teacher, activation="tanh", **SMALL)
    np.testing.assert_allclose(fitted.weights, [GAIN], atol=0.15)


def test_tianshous_max_action_is_a_question_that_a_log_can_answer():
    net = mlp(3, 8, 8, 1)
    torch.save(under("actor", renamed(net, *TRUNK, "last.model.0")), "t.pt")
    with pytest.raises(DistillError, match="action_scale=2"):
        distill.evaluate("Pendulum-v1", teacher="t.pt", activation="relu", squash="tanh")
    states = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
    distill.fit("Pendulum-v1", "t.pt", data=(states, 2 * net(states).tanh()))
    with pytest.raises(DistillError, match="another reading explains them better"):
        distill.fit("Pendulum-v1", "t.pt", data=(states, (4 * net(states).tanh()).clamp(-2, 2)))


def test_a_gain_given_as_a_matrix_is_not_read_with_the_wrong_sign(plant, refused):
    write("k.csv", ",".join(map(str, -GAIN)))
    refused("fit", plant, "--teacher", "k.csv", naming="with --action-scale -1")
    refused("certify", "k.csv", "--env", plant, naming="looks like a gain K")


def test_a_teacher_stuck_at_its_limit_is_asked_for_its_units(plant, cli, refused):
    weights = {"W": np.float32([GAIN]), "B": np.float32([10])}
    save_graph([node("Gemm", ["x", "W", "B"], ["y"], transB=1)], shape=("batch", 2), **weights)
    command = "fit", plant, "--teacher", "t.onnx", "--episodes", 8, "--json"
    refused(*command, naming="--action-offset")
    np.testing.assert_allclose(cli(*command, "--action-offset", -10).json["weights"], [GAIN], 0.01)


def test_a_score_far_below_the_saved_one_stops_with_both(plant, cli, refused):
    command = "evaluate", plant, "--teacher", saved(nn.ReLU), "--episodes", 80, "--json"
    score = cli(*command).json["teacher"]["return_mean"]
    np.savez("evaluations.npz", timesteps=[1, 2], results=[[-900.0] * 5, [score] * 5])
    cli(*command)
    np.savez("evaluations.npz", timesteps=[1, 2], results=[[score] * 5, [4997.0] * 5])
    line = refused(*command, naming="far below the 4997 of evaluations.npz")
    assert float(re.search(r"scores (\S+)", line)[1]) == pytest.approx(score, rel=0.5)
    cli(*command, *re.search(r"--expected-return \S+(?=\.$)", line)[0].split())


class TestNoFlagIsIgnored:
    def test_an_activation_for_a_file_that_has_its_own(self, plant, cli, refused):
        command = "evaluate", plant, "--teacher", ending_in_tanh(), "--squash", "rescale"
        refused(*command, "--activation", "relu", naming=["no effect", "with tanh"])
        cli(*command, "--activation", "tanh", "--episodes", 1)

    @pytest.mark.parametrize(
        ("teacher", "options"),
        [
            (lambda x: x[:, :1], {"activation": "relu"}),
            ("t.safetensors", {"activation": "elu", "layers": "0 relu 2 relu 4"}),
            (None, {"squash": "tanh"}),
        ],
    )
    def test_other_flags_that_would_do_nothing(self, teacher, options, plant):
        saved(nn.ReLU)
        with pytest.raises(DistillError, match=next(iter(options))):
            distill.fit(plant, teacher, data=logged(STATES @ GAIN), **options)

    def test_one_that_a_controller_stored_still_opens(self, plant, cli):
        distill.fit(plant, ending_in_tanh(), squash="rescale", output="c.json", **SMALL)
        stored = json.loads(Path("c.json").read_text())
        stored["teacher"]["activation"] = "relu"
        write("c.json", json.dumps(stored))
        cli("evaluate", "c.json", "--episodes", 1)

    def test_a_config_with_no_entry_for_the_plant(self, refused):
        write("k.json", '{"pendulm": {"fit": {"goal": "safe"}}}')
        refused("fit", "pendulum", "--config", "k.json", naming="Did you mean 'pendulm'")


@pytest.mark.parametrize("name", ["tanh_net.pt", "relu_linear_out.pt", "tanh_out.onnx"])
def test_the_shared_guesses_are_stopped(name, data, refused):
    refused("fit", "pendulum", "--teacher", data / "guesses" / name, naming="as assumed")


@pytest.mark.parametrize("name", THIRD_PARTY)
@pytest.mark.slow
def test_real_actors_need_no_flag_though_some_are_beaten_by_a_wrong_reading(name, data):
    assert distill.evaluate(name, teacher=data / f"ddpg/{name}.safetensors", episodes=1).teacher


def test_a_log_shows_a_teachers_scale(plant, refused):
    command = "fit", plant, "--teacher", saved(nn.ReLU), "--data"
    actions = load_teacher("t.safetensors", plant)(STATES)
    refused(*command, logged(0.7 * actions), naming="--action-scale 0.7,")
