import json
import math
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill import DistillError
from distill.core.bundled import plant_names
from distill.core.operations import NUMPY
from distill.plants.expressions import parse, split_affine, var
from distill.plants.file import builtin_plant, load_plant
from distill.plants.intervals import INTERVALS
from distill.sim.environment import PlantEnvironment
from distill.sim.episodes import Driver, run_episodes
from distill.sim.tensors import torch_operations
from distill.task.sources import resolve_env
from tests.helpers import FIXTURES, VRL, linear_toml, noise_of, plant_of, write

CPU = torch.device("cpu")
PENDULUM = (FIXTURES / "plant_format1.toml").read_text()
NAMES = {"x": var(0), "y": var(1), "lambda": var(2)}


def constant(value):
    return Driver(lambda now: torch.full((len(now.step), 1), value, dtype=torch.float64))


def test_a_step_by_hand():
    env = PlantEnvironment(plant_of(PENDULUM))
    env.reset(np.array([0]), 200, np.array([[0.1, -0.2]]))
    step = env.step(torch.tensor([[99.0]], dtype=torch.float64))
    angle, rate = 0.1 - 0.002, -0.2 + 0.01 * (10 * math.sin(0.1) + 15)
    assert step.observation[0].tolist() == pytest.approx([angle, rate], abs=1e-15)
    assert step.reward.item() == pytest.approx(-(abs(angle) + abs(rate) + 0.005 * 15))
    assert not step.terminated and not step.truncated


@pytest.mark.parametrize(
    ("top", "after"),
    [
        ("dt = 0.5", math.exp(-0.5)),
        ("format = 3\ndt = 0.5", math.exp(-0.5)),
        ("format = 2\ndt = 0.5", math.exp(-0.5)),
        ("format = 1\ndt = 0.5", 0.5),
        ('format = 1\ndt = 0.5\nstepping = "continuous"', math.exp(-0.5)),
        ('format = 3\ndt = 0.5\nstepping = "euler"', 0.5),
        ('dt = 0.5\nstepping = "EULER"', 0.5),
        ("format = 3", -1),
    ],
)
def test_stepping_is_continuous_unless_the_file_says_euler_or_format_1(top, after):
    env = PlantEnvironment(plant_of(linear_toml([[-1]], [[1]], top=top)))
    env.reset(np.array([0]), 1, np.array([[1.0]]))
    step = env.step(torch.zeros(1, 1, dtype=torch.float64))
    assert step.observation.item() == pytest.approx(after, rel=1e-14)


@pytest.mark.parametrize("name", VRL)
def test_built_in_plants_have_the_published_figures(name, data):
    spec, plant = json.loads((data / "plants.json").read_text())[name], builtin_plant(name)
    rng = np.random.default_rng(0)
    x, u = rng.normal(size=(9, len(spec["A"]))), rng.normal(size=(9, len(spec["R"])))
    applied = np.clip(u * 20, -np.array(spec["action_limit"]), spec["action_limit"])
    f = x @ np.transpose(spec["A"]) + applied @ np.transpose(spec["B"])
    for term in spec.get("terms", []):
        f[:, term["row"]] += term["coefficient"] * np.prod(x ** term["powers"], axis=1)
    after = f if spec["dt"] is None else x + spec["dt"] * f
    size = np.abs if spec["cost"] == "absolute" else np.square
    cost = size(after) @ spec["Q"] + size(applied) @ spec["R"]
    for vector, operations in (np.array, NUMPY), (torch.tensor, torch_operations(CPU)):
        action = plant.interface.actions.clip(vector(u * 20), operations)
        state = plant.stepping(vector(x), action, None, operations)
        np.testing.assert_allclose(state, after, rtol=1e-12, atol=1e-13)
        np.testing.assert_allclose(plant.step_cost(state, action, operations), cost, rtol=1e-12)
    assert plant.initial.tolist() == [spec["initial_low"], spec["initial_high"]]
    assert np.where(np.isinf(plant.safe.bounds), None, plant.safe.bounds).tolist() == [
        spec["safe_low"],
        spec["safe_high"],
    ]
    np.testing.assert_allclose(
        plant.transition.D.sum(1), np.multiply(spec.get("disturbance", 0), spec["dt"] or 1)
    )
    assert plant.interface.horizon == spec["horizon"]


@pytest.mark.parametrize("name", plant_names())
def test_gymnasium_version_is_valid_and_gives_the_same_episode(name):
    env = gym.make(f"distill/{name}-v0")
    with warnings.catch_warnings(action="ignore"):
        check_env(env.unwrapped)
    env.reset(seed=7)
    total, done, idle = 0.0, False, np.zeros(env.action_space.shape)
    while not done:
        _, reward, terminated, truncated, _ = env.step(idle)
        total, done = total + reward, terminated or truncated
    ours = distill.evaluate(name, teacher=lambda x: np.zeros((len(x), len(idle))), reset_seed=7)
    assert ours.teacher.return_mean == pytest.approx(total)


def test_the_box_includes_its_edge_and_leaving_ends_the_episode():
    env = PlantEnvironment(plant_of(linear_toml([[1]], [[1]], initial=0, safe=1)))
    run = run_episodes(env, constant(0.5), np.array([0]), 50, record=True)
    assert run.trace.states[:, 0].tolist() == [0, 0.5, 1.0]
    assert run.terminated[0] and run.final[0, 0] == 1.5


@pytest.mark.parametrize("cost", ["x0^2 + u0^2", "-1 - abs(x0)", "5 + exp(x0) * cos(u0)"])
def test_leaving_never_outscores_staying(cost):
    text = linear_toml([[0]], [[1]], safe=2, limit=3, top=f'horizon = 50\ncost = "{cost}"')
    env, seeds = PlantEnvironment(plant_of(text)), np.arange(1)
    stays = [run_episodes(env, constant(u), seeds, 50).returns[0] for u in (0.0, 2.0, -2.0)]
    late = Driver(lambda now: 2 + (now.step[:, None] == 49).double() / 100)
    leaves = [run_episodes(env, driver, seeds, 50) for driver in (constant(2.001), late)]
    assert all(run.terminated[0] and run.returns[0] < min(stays) for run in leaves)


def test_a_reset_seed_fixes_its_episode_wherever_it_stands_in_a_batch():
    plant = plant_of(linear_toml([[0.9]], [[1]], safe=1.2, disturbance=0.4))
    env = PlantEnvironment(plant)
    many = run_episodes(env, constant(0.0), np.arange(100), 50)
    assert 0 < many.terminated.mean() < 1
    assert run_episodes(env, constant(0.0), np.array([63]), 50).returns[0] == many.returns[63]
    noise = noise_of(plant, np.arange(300), np.arange(300))[..., 0]
    assert np.abs(noise).max() <= 0.4 and noise.std() == pytest.approx(0.4 / 3**0.5, rel=0.01)
    assert abs(np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1]) < 0.02


def test_a_plant_that_diverges_gives_finite_figures():
    write("p.toml", linear_toml([[1e30]], [[1]]))
    run = distill.evaluate("p.toml", teacher=lambda x: 0 * x, episodes=4).teacher
    assert run.safe_rate == 0 and np.isfinite([run.return_mean, run.return_std]).all()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-x^2", -4), ("2^-1", 0.5), ("2^3^2", 512), ("x - y - 1", -2), ("x / y / 2", 1 / 3),
        ("x**2 * y", 12), ("min(x, y, 1) + max(x, y)", 4), ("1e-1 + .5 + 2.", 2.6),
        ("clip(y, 0, x) + clip(-y, -1, 1) + sign(-x) + sign(0)", 0),
        ("atan2(-x, -x)", -0.75 * math.pi),
        ("asin(1 / x) + acos(1 / x) + atan(1)", 0.75 * math.pi),
        ("cosh(x) - sinh(x)", math.exp(-2)),
        ("lambda * −x", -10), ("sqrt(abs(-x * 8)) + log(exp(y)) + tan(0) + tanh(0)", 7),
    ],
)  # fmt: skip
def test_expressions_follow_the_usual_precedence(text, value):
    assert parse(text, NAMES).compute([2.0, 3.0, 5.0]) == pytest.approx(value)


@pytest.mark.parametrize(
    "text",
    ["__import__('os')", "x.real", "x[0]", "x if y else 1", "2x", "x y", "", "(x", "x,y", "1/0",
     "9^9^9^9", "1e999", "sin(x, y)", "min(x)", "clip(x, 1)", "atan2(x)", "x <= 1",
     "x % 2", "'a'", "x²"],
)  # fmt: skip
def test_what_is_not_arithmetic_is_refused(text):
    with pytest.raises(DistillError):
        parse(text, NAMES)


@given(
    st.lists(
        st.sampled_from([*"xy()+-*/^,.019e ", "**", "sin(", "max(", "1e308", "é", "\0"]),
        max_size=25,
    )
)
def test_any_text_parses_to_something_computable_or_is_refused(parts):
    try:
        node = parse("".join(parts), NAMES)
        row, rest = split_affine(node, 3)
    except DistillError as error:
        assert str(error)
        return
    point = np.array([0.3, -1.7, 2.0])
    with np.errstate(all="ignore"):
        whole = node.compute(point)
        split = row @ [*point, 1] + sum(part.compute(point) for part in rest)
    assert not np.isfinite(whole) or split == pytest.approx(whole)


@pytest.mark.parametrize(
    ("text", "by_hand"),
    [
        ("x * y - x^3", (-2 - 1, 4 + 8)),
        ("abs(x) / (2 + y^2)", (0, 2 / 2)),
        ("exp(x) * sin(y) + tanh(x)", (-math.e + math.tanh(-2), math.e + math.tanh(1))),
        ("max(x, y)^2", (0, 4)),
        ("cosh(x) + sign(y) + acos(y / 2)", (1 - 1 + math.pi / 3, math.cosh(2) + 1 + math.pi)),
        ("(x + 3)^-2 + (x + 3)^y", (1 / 16 + 1 / 16, 1 + 4)),
    ],
)
def test_intervals_are_those_worked_by_hand_and_enclose_samples(text, by_hand):
    node, points = parse(text, NAMES), np.random.default_rng(0).uniform(-2, 1, (2, 500))
    (low, high), values = node.compute([(-2.0, 1.0)] * 2, INTERVALS), node.compute(points)
    assert (low, high) == pytest.approx(by_hand)
    assert low <= values.min() and values.max() <= high


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8"])
def test_files_saved_on_windows(encoding, tmp_path):
    (tmp_path / "p.toml").write_bytes(PENDULUM.replace("\n", "\r\n").encode(encoding))
    assert load_plant(tmp_path / "p.toml").text == PENDULUM


def test_a_file_pasted_from_a_document():
    text = (FIXTURES / "plant_format3.toml").read_text()
    pasted = text.replace(" - ", " \N{EN DASH} ").replace(" ", "\N{NO-BREAK SPACE}")
    plant = plant_of(pasted)
    assert plant.dynamics.slopes.tolist() == [[-2, 1]] and plant.interface.dt == 0.5


@pytest.mark.parametrize(
    ("old", "new", "naming"),
    [
        ("horizon", "horizen", ["horizen", "'horizon'"]),
        ("initial =", "inital =", ["states.angle", "'initial'"]),
        ("g * sin(angle)", "g * sin(angel)", ["states.rate.dynamics", "'angel'", "'angle'"]),
        ("[-15, 15]", "[15, -15]", ["actions.torque.limits", "above"]),
        ("[-0.35, 0.35]", "[-0.9, 0.35]", ["states.angle", "within safe"]),
        ("format = 1", "format = 4", ["format 4"]),
        ("dt = 0.01", "dt = 0,01", ["TOML", "line"]),
        ("dt = 0.01", "dt = -1", ["dt", "greater than 0"]),
        ("g = 10.0", "angle = 1", ["'angle'", "more than one"]),
        ('dynamics = "rate"', "", ["states.angle.dynamics", "missing"]),
        ('"rate"', '"' + "rate + " * 2000 + '1"', ["limit is 10,000"]),
        ('"rate"', '"' + "(" * 101 + "rate" + ")" * 101 + '"', ["limit is 100"]),
    ],
    ids=range(12),
)
def test_a_faulty_file_names_the_key(old, new, naming, refused):
    assert old in PENDULUM
    refused("evaluate", write("p.toml", PENDULUM.replace(old, new, 1)), naming=["p.toml", *naming])


def test_ragged_and_oversized_plants(refused):
    ragged = linear_toml(np.eye(2), [[0], [1]]).replace("[0.0, 1.0]]", "[0.0]]")
    refused("evaluate", write("p.toml", ragged), naming=["A: row 2", "expected 2"])
    many = "".join(f"[states.s{i}]\n" for i in range(1025))
    refused("evaluate", write("p.toml", many), naming="limit is 1,024")


def test_the_deepest_and_longest_allowed_expressions_work():
    deep, long = "sin(" * 100 + "x" + ")" * 100, "+".join(["x*y"] * 2400)
    assert 0 < parse(deep, NAMES).compute([1.0]) < 0.2
    assert parse(long, NAMES).compute([1.0, 2.0]) == 4800


def test_names_of_environments(refused):
    assert resolve_env("Cartpole").name == resolve_env("distill/cartpole-v0").name == "cartpole"
    assert resolve_env("self-driving").name == "self_driving"
    assert resolve_env("CartPole-v1").name == "CartPole-v1"
    assert resolve_env("CartPole-v0").name == "CartPole-v0"
    refused("evaluate", "cartpol", naming="Did you mean 'cartpole'")
    refused("evaluate", "Hopper-v3", naming="Hopper-v4")
    refused("evaluate", "LunarLander-v2", naming="LunarLander-v3")
