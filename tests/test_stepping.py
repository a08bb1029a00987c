"""Continuous plants against scipy, and bounds that are broken only between samples."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import distill
from distill import DistillWarning
from distill.loops.closed_loop import ClosedLoop
from distill.plants.ranges import random_corners
from distill.sim.environment import PlantEnvironment
from distill.sim.episodes import Driver, run_episodes
from distill.verification.verdicts import Proved
from distill.verification.verify import verify
from tests.helpers import (
    ARCH,
    FIXTURES,
    arch_judge,
    controller_for,
    law_for,
    linear_toml,
    lqr,
    noise_of,
    plant_of,
    random_expression,
    write,
)

PYTHON = vars(np) | {"min": lambda *a: min(a), "max": lambda *a: max(a)}


def continuous(dt, rest="", **states):
    """Each state is (dynamics, low, high) or that with more keys. The one action is u."""
    text = f'dt = {dt}\nstepping = "continuous"\n{rest}\nactions.u.limits = [-1, 1]\n'
    for name, (dynamics, low, high, *more) in states.items():
        keys = [f'dynamics = "{dynamics}"', f"initial = [{low}, {high}]", *more]
        text += f"states.{name} = {{{', '.join(keys)}}}\n"
    return text


def episodes(plant, matrix, steps, seeds=(0,)):
    law = law_for(plant, matrix)
    driver = Driver(lambda now: law.actions.clip(law.outputs(now.frames[:, 0])))
    return run_episodes(PlantEnvironment(plant), driver, np.array(seeds), steps, record=True)


def assert_follows(path, actions, rates, dt):
    """`rates(x, u, step)`, with each action held."""
    exact = [path[0]]
    for step, u in enumerate(actions):
        solved = solve_ivp(
            lambda _, x, u=u, k=step: rates(x, u, k),
            (0, dt),
            exact[-1],
            "DOP853",
            rtol=1e-12,
            atol=1e-14,
        )
        exact.append(solved.y[:, -1])
    assert (np.abs(path - exact).max(0) <= 1e-6 * np.ptp(exact, axis=0) + 1e-12).all()


@pytest.mark.parametrize("seed", range(12))
def test_random_equations_agree_with_solve_ivp(seed):
    rng = np.random.default_rng(seed)
    texts, dt = [random_expression(rng, 2) + f" - {x}" for x in "abc"], rng.choice([0.02, 0.1, 0.5])
    states = {x: (text, -1, 1, "disturbance = 0.2") for x, text in zip("abc", texts, strict=True)}
    plant = plant_of(continuous(dt, "parameters.v = 0.3", **states))
    run = episodes(plant, rng.normal(0, 1, (1, 4)), 10)
    codes = [compile(text.replace("^", "**"), "", "eval") for text in texts]

    def rates(x, u, step):
        names = dict(zip("abcu", [*x, *u], strict=True), v=0.3)
        return [eval(code, PYTHON, names) for code in codes] + noise_of(plant, run.seeds, step)[0]

    assert_follows(run.path(0), run.trace.outputs.numpy(), rates, dt)


@pytest.mark.parametrize("name", ARCH)
@pytest.mark.slow
def test_the_competitions_plants_agree_with_solve_ivp(name, data):
    judge, offset = arch_judge(data, name)
    theirs, path = judge["Plant"](data / f"arch/{name}.toml"), data / f"arch/{name}.toml"
    steps = min(theirs.horizon, 50)  # beyond that, replayed actions let an open loop fall
    distill.evaluate(
        path,
        teacher=path.with_suffix(".onnx"),
        action_offset=offset,
        episodes=1,
        trajectories="t.csv",
    )
    rows = np.genfromtxt("t.csv", delimiter=",", skip_header=1)[: steps + 1]
    n, m = theirs.box.shape[1], theirs.limits.shape[1]
    assert_follows(
        rows[:, 2 : 2 + n],
        rows[:-1, -1 - m : -1],
        lambda x, u, _: theirs.vector(theirs.dynamics, x, u),
        theirs.dt,
    )


@pytest.mark.parametrize(
    ("dynamics", "rates"),
    [
        ("-x * (1 + 300 * y^4)", lambda x, y: -x * (1 + 300 * y**4)),  # stiff only later on
        ("sign(1.234 - y) - x", lambda x, y: np.sign(1.234 - y) - x),
        ("cos(8 * y^2)", lambda x, y: np.cos(8 * y**2)),
    ],
)
def test_an_episode_takes_the_substeps_that_it_needs(dynamics, rates):
    plant = plant_of(continuous(0.1, x=(dynamics, 1, 1), y=("1", 0, 0)))
    assert_follows(
        episodes(plant, [[0, 0, 0]], 20).path(0), [0] * 20, lambda x, *_: [rates(*x), 1], 0.1
    )


def test_linear_plants_are_stepped_exactly_however_stiff():
    rng = np.random.default_rng(0)
    for scale in (1, 1e5):
        A, B = rng.normal(size=(3, 3)) - np.diag([scale, 0, 0]), rng.normal(size=(3, 1))
        top = 'dt = 0.3\nstepping = "continuous"'
        plant = plant_of(linear_toml(A, B, disturbance=0.5, top=top))
        run = episodes(plant, [[0.1, -0.2, 0.3, 0.4]], 10)
        step = expm(0.3 * np.vstack([np.hstack([A, B, np.eye(3)]), np.zeros((4, 7))]))[:3]
        path, held = run.path(0), noise_of(plant, run.seeds, np.arange(10))[:, 0]
        exact = np.hstack([path[:-1], run.trace.outputs, held]) @ step.T
        assert np.abs(exact - path[1:]).max() <= 1e-12 * np.abs(path).max()


def test_stated_substeps_are_the_classical_method():
    plant = plant_of(continuous(1, "substeps = 1", x=("-x + 0 * u + 1e-300 * sin(x)", 1, 1)))
    assert episodes(plant, [[0, 0]], 1).final.item() == pytest.approx(
        1 - 1 + 1 / 2 - 1 / 6 + 1 / 24
    )


def test_an_episode_is_the_same_in_any_batch():
    plant = plant_of(continuous(0.2, x=("u - x * abs(y)^3", -9, 9), y=("x", -2, 2)))
    alone, among = (
        episodes(plant, [[0.1, 0, 0]], 10, seeds).final[-1] for seeds in ([7], range(8))
    )
    np.testing.assert_allclose(alone, among, rtol=1e-13)


def test_equations_that_keep_switching_get_a_warning():
    with pytest.warns(DistillWarning, match="tanh"):
        run = episodes(plant_of(continuous(0.1, x=("-sign(x)", 0.25, 0.25))), [[0, 0]], 5)
    assert abs(run.final.item()) < 0.01


@pytest.mark.parametrize("bend", ["", " + 1e-300 * sin(x)"])
@pytest.mark.parametrize("substeps", ["", "substeps = 3"])
@pytest.mark.parametrize(("past", "rate"), [(1e-7, 0), (-1e-7, 1)])
def test_a_peak_between_substeps_counts(bend, substeps, past, rate):
    """Thrown up at 0.77, it peaks at 0.77² / 4 after 0.385 s, and is below its start at 1 s."""
    safe = f"safe = [-9, {0.77**2 / 4 - past!r}]"
    write("p.toml", continuous(1, substeps, x=("v", 0, 0, safe), v=("-2" + bend, 0.77, 0.77)))
    run = distill.evaluate("p.toml", teacher=lambda x: 0 * x[:, 0], horizon=2, episodes=1).teacher
    assert (run.safe_rate, run.length_mean) == (rate, 1 + rate)


@pytest.mark.parametrize(
    ("holds", "window", "rate"),
    [
        ("not (3.3 <= x <= 3.30001) and y <= 0.01", "", 0),  # a thin wall, beside a nearer bound
        ("abs(x - 3.3) >= 1e-5", "", 0),
        ("not (3.3 <= x <= 3.4 and y >= 1e-5)", "", 1),
        ("x >= 3.3", "during = [0.33, 2]", 1),
        ("x >= 3.3", "during = [0.3299, 2]", 0),
        ("abs(x - 13.7) <= 1e-9", "during = [1.37, 1.37]", 1),
        ("x <= 13.69", "during = [1.36, 1.37]", 0),
        ("abs(x - 15) <= 1", "by = 2", 0),  # it passes by between two samples
    ],
)
def test_a_condition_holds_at_every_instant_of_its_window(holds, window, rate):
    text = continuous(1, "horizon = 2", x=("10", 0, 0), y=("0", 0, 0))
    write("p.toml", f'{text}[[requirements]]\nholds = "{holds}"\n{window}')
    assert (
        distill.evaluate("p.toml", teacher=lambda x: 0 * x[:, 0], episodes=1).teacher.safe_rate
        == rate
    )


def test_a_stiff_plant_is_refused_quickly(refused):
    write("p.toml", continuous(0.1, x=("u - x", 0, 1), current=("-1e7 * (current - sin(x))", 0, 1)))
    refused("evaluate", "p.toml", naming=["too stiff", "1,024 substeps", "10000000", "current"])


@pytest.mark.slow
def test_a_failure_between_samples_is_refuted_and_never_sampled():
    """At every sample this oscillator is back at its start."""
    for bend in ("", " + 1e-300 * sin(x)"):
        text = continuous(
            1, x=("v", 0, 0, "safe = [-1, 0.1591]"), v=(f"-(2 * pi)^2 * x{bend}", 0.9, 1)
        )
        result = distill.certify(controller_for(plant_of(text), [[0, 0, 0]]))
        assert result.verdict == "refuted" and result.failure["bound"] == "x <= 0.1591"
        assert result.failure["step"] == 1 and result.failure["time"] == pytest.approx(
            0.25, abs=0.02
        )


def peak_of(plant, law, steps=60, parts=200):
    """The largest |x| over the corners, under a disturbance that flips now and then."""
    f, rng = plant.dynamics, np.random.default_rng(0)
    part = expm(
        plant.interface.dt
        / parts
        * np.pad(np.hstack([f.slopes, f.D]), ((0, f.B.shape[1] + f.D.shape[1]), (0, 0)))
    )
    x = random_corners(plant.initial, 16, rng).repeat(16, 0)
    push, peak = rng.choice([-1, 1], (len(x), f.D.shape[1])), 1
    for _ in range(steps):
        z = np.hstack([x, law(x), push := push * rng.choice([1, -1], push.shape, p=[0.8, 0.2])])
        for _ in range(parts):
            z = z @ part.T
            peak = max(peak, np.abs(x := z[:, : plant.states]).max())
    return peak


@pytest.mark.parametrize("seed", range(12))
def test_the_proof_of_a_linear_loop_covers_the_time_between_samples(seed):
    rng = np.random.default_rng(seed)
    A, B = rng.normal(0, 2, (2, 2)) + np.array([[-1, 5], [-5, -1]]), rng.normal(0, 2, (2, 1))
    options = {"limit": (100, 0.5)[seed % 3 == 0], "disturbance": 0.1 * (seed % 2)}

    def bounded(safe):
        return plant_of(
            linear_toml(A, B, safe=safe, top='dt = 0.4\nstepping = "continuous"', **options)
        )

    held = bounded(9).transition
    law = law_for(bounded(9), np.append(-lqr(held.A, held.B), 0)[None])
    peak = peak_of(bounded(9), law)

    def proved(safe):
        return isinstance(verify(ClosedLoop(bounded(safe), law), device="cpu"), Proved)

    assert peak < 1.0001 or not proved(peak - 1e-6)
    assert seed % 3 == 0 or proved(peak * (1.1 if seed % 2 else 1.001))


def test_python_control_gets_the_exact_loop_with_its_observations():
    rest = 'observations = {sum = "x + v", speed = "2 * v + 1"}'
    law = controller_for(
        plant_of(continuous(0.5, rest, x=("v", 0, 1), v=("u", 0, 1))), [[-1, -0.25, 0]]
    )
    system = distill.closed_loop_system(law)
    closed = np.array([[1, 0.5], [0, 1]]) + np.outer([0.125, 0.5], [-1, -1.5])
    np.testing.assert_allclose(system.A, closed, atol=1e-14)
    assert system.C.tolist() == [[1, 1], [0, 2]] and system.dt == 0.5
    assert (system.state_labels, system.output_labels) == (["x", "v"], ["sum", "speed"])


def test_a_plant_file_is_a_gymnasium_environment():
    path = FIXTURES / "plant_format2.toml"
    env = gym.make("distill/plant-v0", path=path)
    seen, _ = env.reset(seed=3)
    steps = [env.step(np.ones(1)) for _ in range(40)]
    ours = distill.evaluate(path, teacher=lambda x: np.ones(len(x)), reset_seed=3).teacher
    assert seen.shape == (2,) and [step[3] for step in steps] == [False] * 39 + [True]
    assert sum(step[1] for step in steps) == pytest.approx(ours.return_mean) and ours.safe_rate == 0
