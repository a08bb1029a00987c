"""Messages and names, as people read them."""

import ast
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import distill
from distill import DistillError, DistillWarning, LinearController
from distill.core.wording import for_the_caller, number
from distill.task.sources import interface_of, resolve_env
from tests.helpers import QUICK, ROOT, linear_toml, write


def test_python_names_keywords_and_the_command_line_flags(refused):
    refused("evaluate", "pendulum", "--noise", "1,2,3", naming="--noise takes")
    with pytest.raises(DistillError, match=r"^`noise` takes"):
        distill.evaluate("pendulum", noise=[1, 2, 3])


def test_no_flag_in_the_librarys_text_is_left_as_a_flag():
    """Outside docstrings, which no message quotes."""
    texts = []
    for path in set(ROOT.glob("distill/**/*.py")) - set(ROOT.glob("distill/commands/*")):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        docs = [node.value for node in nodes if isinstance(node, ast.Expr)]
        texts += [str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docs]
    flags = {flag for text in texts for flag in re.findall(r"(?<![\w-])--[a-z][\w-]+", text)}
    assert len(flags) > 20 and [flag for flag in flags if for_the_caller(flag) == flag] == []


@pytest.mark.parametrize(
    ("said", "read"),
    [
        ("Try --goal safe.", 'Try `goal="safe"`.'),
        ("Add --trust, or --no-normalize.", "Add `trust=True`, or `normalize=False`."),
        ("runs/--seed.json and a--goal", "runs/--seed.json and a--goal"),
    ],
)
def test_a_flag_is_spelt_as_its_keyword(said, read):
    assert for_the_caller(said) == read


@pytest.mark.parametrize(
    ("value", "text"), [(171.3, "171"), (-0.0, "0"), (0.01234, "0.012"), (3e20, "3e+20")]
)
def test_numbers_have_an_exponent_only_where_they_are_huge(value, text):
    assert number(value, 2) == text


@pytest.mark.parametrize(("size", "warned"), [(1e-3, False), (1, True)])
def test_a_gap_of_next_to_nothing_is_not_clearly_worse(size, warned, cli):
    write("p.toml", linear_toml([[0.95, 0], [0, 0]], [[1], [0]], initial=size))
    flags = "--teacher", write("t.csv", "-0.6,0,0"), "--features", "x1", "--json"
    ran = cli("fit", "p.toml", *flags, *QUICK[:2])
    assert ran.json["student"]["return_mean"] < 3 * ran.json["teacher"]["return_mean"] < 0
    assert ("clearly worse" in ran.err) == warned


class TestNames:
    def test_they_are_shown_and_taken_while_files_keep_the_numbered_ones(self, cli):
        teacher = "--teacher", write("t.csv", "0,0,-3,-1,0\n0,0,3,1,0.5")
        for features in ("x2,x3", "pole_angle,pole_rate"):
            shown = cli("fit", "CartPole-v1", *teacher, "--features", features, "--episodes", 2).out
            assert "push_right if 6*pole_angle + 2*pole_rate > -0.5, else push_left" in shown
        assert distill.load("controller.json").state_names == ("x0", "x1", "x2", "x3")
        numbered, named = (
            cli("evaluate", "controller.json", "--state", state, "--json").json
            for state in (
                "x0=0,x1=0,x2=0.2,x3=2",
                "pole_rate=2,pole_angle=0.2,cart_position=0,cart_velocity=0",
            )
        )
        assert numbered == named and named["student"]["return_mean"] < 5

    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:.*out of date")
    @pytest.mark.parametrize(
        ("name", "title", "joint", "of"),
        [
            ("Hopper-v4", "leg_rate", "leg_joint", "qvel"),
            ("Walker2d-v5", "foot_left_angle", "foot_left_joint", "qpos"),
            ("HalfCheetah-v5", "x_velocity", "rootx", "qvel"),
            ("Swimmer-v5", "motor2_angle", "motor2_rot", "qpos"),
            ("Ant-v5", "ankle_3_rate", "ankle_3", "qvel"),
            ("InvertedPendulum-v5", "pole_angle", "hinge", "qpos"),
        ],
    )
    def test_a_mujoco_title_is_that_joints(self, name, title, joint, of):
        env, interface = gym.make(name), interface_of(resolve_env(name))
        titles = [interface.titles.get(own) for own in interface.state_names]
        seen = env.reset(seed=0)[0]
        assert seen[titles.index(title)] == getattr(env.unwrapped.data.joint(joint), of)[0]
        assert set(interface.action_names) <= set(interface.titles)

    def test_a_wrapper_that_may_change_their_meaning_takes_them_away(self):
        def reversed_pendulum():
            env = gym.make("Pendulum-v1")
            return gym.wrappers.TransformObservation(env, np.flip, env.observation_space)

        for env, shown in (("Pendulum-v1", True), (reversed_pendulum, False)):
            LinearController.from_matrix([[1, 2, 3, 0]], env).save("c.json")
            assert ("cos_angle" in Path("c.json").read_text()) == shown

    def test_states_that_are_numbered_from_one_get_none(self, cli):
        states = np.random.default_rng(0).normal(size=(30, 3))
        np.savetxt("log.csv", np.c_[states, 0.3 * states[:, 0]], header="x1 x2 x3 u", comments="")
        assert "torque = clip(0.3*x1" in cli("fit", "Pendulum-v1", "--data", "log.csv").out


class TestWarnings:
    def test_python_is_told_of_a_law_that_fails(self):
        with pytest.warns(DistillWarning, match='safe in 0.0%.*goal="safe"'):
            distill.fit("cartpole", features=["position"], episodes=8, eval_episodes=8)

    def test_actions_in_other_units(self):
        states = np.random.default_rng(0).normal(size=(50, 2))
        with pytest.raises(DistillError, match=r"outside its limits.*column_scale"):
            distill.fit("pendulum", data=(states, 1e4 * states[:, 0]))
        with pytest.warns(DistillWarning) as said:
            distill.fit("pendulum", lambda x: 99 + x[:, :1], episodes=2, eval_episodes=2)
        assert "never leaves its action limit" in str(said[0].message)

    def test_a_key_that_slipped_under_parameters(self):
        text = linear_toml([[0.5]], [[1]]) + "[parameters]\ndt = 0.1\n"
        with pytest.raises(DistillError, match="dt goes at the top"):
            resolve_env(write("p.toml", text))

    def test_a_poor_match_on_few_states_suggests_more_states(self, cli):
        states = np.random.default_rng(0).normal(size=(200, 2))
        np.savetxt("log.csv", np.c_[states, states.sum(1)])
        assert "try more states" in cli("fit", "--data", "log.csv", "--max-features", 1).out
