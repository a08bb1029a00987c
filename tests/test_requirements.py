"""Definitions, observations and requirements: in the file, and in every command."""

import csv
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill import DistillError, LinearController
from distill.core.operations import NUMPY
from distill.laws.controller import law_of
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop
from distill.plants.conditions import parse_condition
from distill.plants.expressions import var
from distill.plants.ranges import random_corners
from distill.plants.requirements import Window
from distill.verification.falsifier import falsify, rollouts_for
from tests.helpers import (
    FIXTURES,
    QUICK,
    arch_judge,
    controller_for,
    linear_toml,
    plant_of,
    write,
)

CAR = FIXTURES / "plant_format2.toml"
SMALL = {"episodes": 64, "eval_episodes": 32}
NAMES = {"x": var(0), "y": var(1)}
COUNTER = """
    cost = "1"
    unsafe_cost = 100
    horizon = 6
    states.x = {dynamics = "x + 1", initial = [0, 0], safe = [0, 9]}
    actions.u.limits = [-1, 1]
"""


def idle(x):
    return 0 * x[:, 0]


def trial_of(plant, controller):
    loop = ClosedLoop(plant, law_of(controller))
    return falsify(loop, rollouts_for(loop, torch.device("cpu")), np.random.default_rng(0))


def tailgater(x):
    return 4 * np.tanh((0.3 * (x[:, 0] - 14) - x[:, 1] + 1) / 4)


@pytest.fixture
def car():
    """That teacher's linear part, as a file."""
    torch.save({"weight": torch.tensor([[0.3, -1.0]]), "bias": torch.tensor([-3.2])}, "t.pt")
    return write("car.toml", CAR.read_text()), "--teacher", "t.pt", "--squash", "clip"


def conditions():
    sides = st.sampled_from(["x", "y", "(x + y) / 2", "-(x)", "0.25", "abs(y)^2", "((x)) * 3"])
    signs = st.sampled_from([" < ", " <= ", " > ", " >= "])
    plain, chain = (
        st.tuples(*[sides, signs] * k, st.just("0.1") if k > 1 else sides) for k in (1, 2)
    )
    comparisons = (
        plain.filter(lambda parts: parts[0] != parts[2]) | chain.filter(lambda p: p[0] != p[2])
    ).map("".join)
    forms = ["{} and {}", "{} or {}", "not {1}", "({} or {})", "not ({} and {})"]
    return st.recursive(
        comparisons,
        lambda inner: st.builds(str.format, st.sampled_from(forms), inner, inner),
        max_leaves=6,
    )


@given(conditions(), st.integers(0, 99))
def test_a_condition_means_what_it_does_in_python(text, seed):
    x, y = np.random.default_rng(seed).normal(0, 0.5, 2)
    margin = min(clause.margin.compute([x, y]) for clause in parse_condition(text, NAMES))
    assert (margin > 0) == eval(text.replace("^", "**"), {"x": x, "y": y})


@given(
    st.lists(st.sampled_from([*"xy()<>=-1,&", "<=", " and ", " or ", " not ", "abs("]), max_size=14)
)
def test_any_text_is_a_condition_or_is_refused(parts):
    try:
        clauses = parse_condition("".join(parts), NAMES)
    except DistillError as error:
        assert str(error)
    else:
        assert all(np.isfinite(clause.margin.compute([0.3, 2.0])) for clause in clauses)


@pytest.mark.parametrize(
    ("old", "new", "naming"),
    [
        ('"x_lead - x_ego"', '"gap + 1"', ["definitions.gap", "itself"]),
        ('"x_lead - x_ego"', '"spare"', ["definitions.gap", "'spare'", "below"]),
        ("spare =", "drag =", ["'drag'", "more than one"]),
        ('"x_lead - x_ego"', '"x_lead * demand"', ["observations.distance", "action 'demand'"]),
        ('distance = "gap"', 'distance = "gaps"', ["observations.distance", "'gap'"]),
        ("[0, 10]", "[10, 2]", ["requirements.0.during", "ends (2) before it starts (10)"]),
        ("[0, 10]", "[-1, 2]", ["requirements.0.during", "from 0 on"]),
        ("[0, 10]", "[0, 1e300]", ["requirements.0.during", "limit is 1,000,000"]),
        ("by = 8", "by = 8\nduring = [0, 1]", ["requirements.1", "not both"]),
        ("spare >= 0", "spare", ["requirements.0.holds", "comparison"]),
        ("spare >= 0", "spare >= 0 and gap", ["requirements.0.holds", "comparison"]),
        ("spare >= 0", "distance >= 0", ["requirements.0.holds", "is an observation"]),
        ("spare >= 0", "|spare| <= 1", ["requirements.0.holds", "abs(x)"]),
        ("spare >= 0", "clip(gap, 1, 0) <= 1", ["requirements.0.holds", "low above"]),
        ("spare >= 0", "spare == 0", ["requirements.0.holds", "tolerance"]),
        ("spare >= 0", "spare >= 0 && gap > 0", ["requirements.0.holds", "'and'"]),
        ("spare >= 0", "__import__('os') > 0", ["requirements.0.holds", "unknown function"]),
        ("spare >= 0", "not " * 101 + "gap > 0", ["requirements.0.holds", "limit is 100"]),
        (
            "spare >= 0",
            "(" * 3000 + "gap > 0" + ")" * 3000,
            ["requirements.0.holds", "limit is 100"],
        ),
        (
            "spare >= 0",
            "gap > 0 or " * 999 + "gap > 0",
            ["requirements.0.holds", "limit is 10,000"],
        ),
        ("dt = 0.25", "dt = 0.25\nhorizon = 39", ["horizon: 39", "the 40"]),
        ("dt = 0.25", "", ["stepping", "needs dt"]),
        ('"continuous"', '"rk4"', ["stepping", "'continuous'"]),
        ('"continuous"', '"euler"\nsubsteps = 4', ["substeps", "continuous"]),
        ('"continuous"', '"continuous"\nsubsteps = 2000', ["substeps", "1024"]),
    ],
    ids=range(25),
)
def test_a_faulty_file_names_the_key(old, new, naming, refused):
    assert old in CAR.read_text()
    refused(
        "evaluate",
        write("p.toml", CAR.read_text().replace(old, new, 1)),
        naming=["p.toml", *naming],
    )


def test_what_only_a_run_can_tell_is_refused_too(car, refused):
    refused("evaluate", *car, "--horizon", 39, naming=["--horizon: 39", "the 40"])
    write("car.toml", CAR.read_text().replace('"gap"', '"log(gap - 28)"'))
    refused("evaluate", *car, naming="observations.distance has no value")
    write("p.toml", COUNTER + 'requirements = [{holds = "x > 0", during = [1.2, 1.8]}]')
    refused("evaluate", "p.toml", naming=["requirements.0.during", "no sample"])


def test_definitions_are_computed_once_and_keep_a_plant_linear():
    def chained(first, link):
        links = "".join(f'd{i} = "{link.replace("d", f"d{i - 1}")}"\n' for i in range(1, 1000))
        return plant_of(
            COUNTER.replace("x + 1", "d999") + f'[definitions]\nd0 = "{first}"\n{links}'
        )

    assert chained("2 * x + u", "(d + d) / 2").dynamics.slopes.tolist() == [[2, 1]]
    plant, sines = chained("sin(x)", "(d + d) / 2"), []
    counting = NUMPY | {"sin": lambda x: sines.append(x) or np.sin(x)}
    assert plant.stepping(np.ones(1), np.zeros(1), None, counting)[0] == np.sin(1)
    assert len(sines) == 1 and not plant.linear


@pytest.mark.parametrize(
    ("entry", "margin"),
    [
        ('holds = "x <= 4"', -2),
        ('holds = "x <= 4", during = [0, 4]', 0),
        ('holds = "x >= 1", during = [0, 3]', -1),  # the start counts
        ('holds = "x >= 2", during = [1.5, inf]', 0),
        ('holds = "3 <= x <= 3.5", by = 3', 0),
        ('holds = "3 <= x <= 3.5", by = 2.9', -1),
        ('holds = "x <= 0.5", by = 4', 0.5),
        ('holds = "x >= 3 and x <= 2", by = 6', -1),  # both at the same sample
        ('holds = "u + x <= 7"', 2),  # no action is chosen at the last sample
        ('holds = "0 <= 5.99 - x <= 1e12"', -0.01),  # a far bound gives the near one no slack
        ('holds = "x <= 0 or x >= 1e12"', -6),
        ('holds = "sqrt(3 - x) >= 0"', -np.inf),
    ],
)
def test_a_broken_requirement_costs_once_and_the_episode_goes_on(entry, margin):
    write("p.toml", f"{COUNTER}requirements = [{{{entry}}}]")
    run = distill.evaluate("p.toml", teacher=idle, episodes=2).teacher
    (found,) = run.requirements
    assert found["least_margin"] == pytest.approx(margin, abs=1e-12)
    assert found["met"] == run.safe_rate == (margin >= 0)
    assert (run.length_mean, run.return_mean) == (6, -6 - 100 * (margin < 0))


@pytest.mark.parametrize(
    ("holds", "met"),
    [
        ("x <= 4", True),
        ("x < 4", False),
        ("x >= 0", True),
        ("x > 0", False),
        ("not x > 4", True),
        ("not x >= 4", False),
        ("x < 4 or x >= 4", True),
        ("x < 4 or x > 4", False),
        ("x <= 4 - 1e-12", False),
        ("x < 4 + 1e-12", True),
    ],
)
def test_only_a_strict_bound_is_broken_by_reaching_it(holds, met):
    """x counts from 0 to 4, with no rounding."""
    text = f'{COUNTER}requirements = [{{holds = "{holds}", during = [0, 4]}}]'
    run = distill.evaluate(write("p.toml", text), teacher=idle, episodes=1).teacher
    assert run.safe_rate == run.requirements[0]["met"] == met


@pytest.mark.parametrize("top", ["", 'dt = 1\nstepping = "continuous"'])
@pytest.mark.parametrize(("last", "safe"), [(0, True), (1, False)])
@pytest.mark.slow
def test_a_condition_sees_each_new_action(top, last, safe):
    """With u = x, it fails only as the action is chosen at x = 1."""
    text = (
        COUNTER.replace("x + 1", "1" if top else "x + 1")
        .replace("[-1, 1]", "[-9, 9]")
        .replace(", safe = [0, 9]", "")
    )
    entry = f'{{holds = "u * (2 - x) <= 0.99", during = [0, {last}]}}'
    law = controller_for(plant := plant_of(f"{top}{text}requirements = [{entry}]"), [[1, 0]])
    assert distill.evaluate(law, episodes=1).student.safe_rate == safe
    assert distill.certify(law).verdict == ("proved" if safe else "refuted")
    assert trial_of(plant, law).passed == safe


def test_leaving_the_box_breaks_what_is_still_open():
    entries = (
        '{holds = "x < 9", during = [0, 2]}, {holds = "x >= 1", by = 6}, {holds = "x >= 5", by = 6}'
    )
    write("p.toml", COUNTER.replace("[0, 9]", "[0, 2.5]") + f"requirements = [{entries}]")
    run = distill.evaluate("p.toml", teacher=idle, episodes=1).teacher
    assert [entry["met"] for entry in run.requirements] == [1, 1, 0]
    assert (run.length_mean, run.return_mean) == (3, -203)


def test_format_2_opens_whole_and_episodes_cover_its_last_time():
    plant = plant_of(CAR.read_text())
    assert plant.interface.horizon == 40 and plant.interface.state_names == ("distance", "v_ego")
    assert OpenLoop(plant).observe(np.array([30.0, 4, 12]), None).tolist() == [26, 2]
    assert plant.dynamics(np.array([30.0, 4, 10]), np.array([3.0])).tolist() == [10, 10, 2]
    assert [each.window for each in plant.requirements] == [Window(0, 40), Window(0, 32, some=True)]


def test_a_window_with_no_end_is_watched_past_its_start():
    text = (
        COUNTER.replace("horizon = 6", "")
        + 'requirements = [{holds = "x <= 4", during = [4, inf]}]'
    )
    run = distill.evaluate(write("p.toml", text), teacher=idle, episodes=1).teacher
    assert (run.length_mean, run.safe_rate) == (8, 0)


def test_weights_are_on_observations_and_a_state_is_the_plants(car, cli):
    fitted = cli("fit", *car, "--json", *QUICK).json
    np.testing.assert_allclose(fitted["weights"], [[0.3, -1]], rtol=1e-3)
    assert LinearController.load("controller.json").state_names == ("distance", "v_ego")
    start = "x_lead=40,x_ego=20,v_ego=10"
    out = cli("evaluate", "controller.json", "--state", start, "--trajectories", "t.csv").out
    assert "spare >= 0 during [0, 10] s" in out and out.count("least margin") == 4
    first = next(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [float(first[key]) for key in ("x_ego", "state.v_ego", "distance", "v_ego")] == [
        20,
        10,
        20,
        0,
    ]

    logged = cli("fit", "car.toml", "--data", "t.csv", "-o", "log.json", "--json").json
    np.testing.assert_allclose(logged["weights"], [[0.3, -1]], rtol=1e-3)
    Path("first.csv").write_text("\n".join(Path("t.csv").read_text().splitlines()[:2]))
    typed, filed = (
        cli("refine", "controller.json", "--state", given, "--radius", 0.01, "--json", *QUICK).json
        for given in (start, "first.csv")
    )
    assert typed["after"] == filed["after"] and len(typed["after"]["requirements"]) == 2


@pytest.mark.slow
def test_a_failing_teacher_is_falsified_made_safe_refined_and_drawn(car, cli):
    found = cli("falsify", *car, "--violations", 1, "--json", status=1).json["violations"][0]
    assert (
        found["bound"] == "spare >= 0 during [0, 10] s"
        and 0 <= found["step"] - found["time"] * 4 < 1
    )
    assert (
        cli("evaluate", *car, f"--state={found['state']}", "--json").json["teacher"]["safe_rate"]
        == 0
    )

    cli("fit", *car, *QUICK)
    ran = cli("certify", "controller.json", status=1)
    assert "breaks spare >= 0 during [0, 10] s at step" in ran.out
    replayed = cli(*shlex.split(ran.out.splitlines()[-1])[1:], "--json").json
    assert replayed["student"]["requirements"][0]["met"] == 0

    fitted = cli("fit", *car, "--goal", "safe", "--json", "--report", "r.svg", *QUICK).json
    assert fitted["teacher"]["safe_rate"] == 0 and fitted["student"]["safe_rate"] == 1
    assert "Requirements" in Path("r.svg").read_text()
    refined = cli("refine", "controller.json", "--state", "30,0,9", "--json", *QUICK).json
    assert refined["safety"] == fitted["safety"] != "unsafe"
    corners = random_corners(plant_of(CAR.read_text()).initial, 4, None)
    for gain in (0.95, 1.05):
        run = distill.evaluate("controller.refined.json", state=corners, gain=gain).student
        assert run.safe_rate == 1


@pytest.mark.slow
def test_a_large_law_is_projected_onto_its_margins():
    """Each of six states must halve in one step, at a gain as low as 0.95."""
    top = " and ".join(f"abs(x{i}) <= 0.5" for i in range(6))
    top = f'requirements = [{{holds = "{top}", during = [1, 1]}}]'
    fitted = distill.fit(
        write("p.toml", linear_toml(np.eye(6), np.eye(6), top=top)),
        lambda x: -0.1 * x,
        goal="safe",
        episodes=2000,
    )
    np.testing.assert_allclose(fitted.weights, -0.5 / 0.95 * np.eye(6), atol=0.02)
    assert fitted.safety == "proved" and len(fitted.history) < 100


@pytest.mark.slow
def test_the_falsifier_descends_to_a_failure_that_few_starts_show():
    """One start in 650,000 lies within 0.02 of that point."""
    squares = " + ".join(f"(x{i} - 0.3)^2" for i in range(3))
    top = f'requirements = [{{holds = "{squares} >= 0.0004", during = [0, 1]}}]'
    plant = plant_of(linear_toml(np.eye(3), np.zeros((3, 1)), initial=1.4, top=top))
    assert trial_of(plant, controller_for(plant, [[0, 0, 0, 0]])).failed.any()


@pytest.mark.slow
def test_goal_return_meets_what_its_teacher_breaks():
    fitted = distill.fit(CAR, tailgater, goal="return", **SMALL).metrics
    assert fitted["teacher"]["safe_rate"] == 0 and fitted["student"]["safe_rate"] == 1


@pytest.mark.parametrize("algo", [{"max_episodes": 64}, {"algo": "nes", "iterations": 2}])
@pytest.mark.slow
def test_a_trained_teacher_reads_the_observations(algo):
    result = distill.train(CAR, "t.safetensors", **algo)
    assert len(result.teacher.requirements) == 2
    assert distill.load_teacher("t.safetensors")(np.ones((5, 2))).shape == (5, 1)


@pytest.mark.slow
def test_a_goal_that_is_missed_is_refuted_at_its_deadline():
    law = controller_for(str(CAR), [[0, -1, 0]])
    failure = distill.certify(law).failure
    assert failure["bound"].endswith("by 8 s") and (failure["step"], failure["time"]) == (32, 8)


@pytest.mark.parametrize("name", ["acc", "docking", "double_pendulum_more", "tora"])
@pytest.mark.slow
def test_the_competitions_problems_meet_the_judge_and_are_proved(name, data):
    """`make bench ONLY=requirements` judges all ten."""
    (judge, offset), path = arch_judge(data, name), data / f"arch/{name}.toml"
    options = {"action_offset": offset, "episodes": 512, "eval_episodes": 8, "output": "c.json"}
    fitted = distill.fit(path, path.with_suffix(".onnx"), goal="safe", **options)
    assert fitted.safety == "proved" and fitted.metrics["gains"] == [0.95, 1.05]
    verdict = judge["judge"](data / f"arch/{name}.toml", judge["read_law"](Path("c.json")), 0)
    assert verdict["met"], verdict


@pytest.mark.slow
def test_the_airplanes_law_meets_the_judge_and_certify_does_not_refute_it(data):
    (judge, offset), path = arch_judge(data, "airplane"), data / "arch/airplane.toml"
    options = {"action_offset": offset, "episodes": 512, "eval_episodes": 8, "output": "c.json"}
    fitted = distill.fit(path, path.with_suffix(".onnx"), goal="safe", **options)
    assert fitted.safety in ("proved", "sampled")
    assert distill.certify("c.json", margin=0.05).verdict == fitted.metrics["verdict"]
    verdict = judge["judge"](path, judge["read_law"](Path("c.json")), 0)
    assert verdict["met"], verdict


@pytest.mark.parametrize("name", ["double_pendulum_more", "tora"])
@pytest.mark.slow
def test_the_judge_confirms_what_falsify_finds(name, data):
    (judge, offset), path = arch_judge(data, name), data / f"arch/{name}.onnx"
    found = distill.falsify(path.with_suffix(".toml"), path, action_offset=offset).violations
    assert bool(found) == (name != "tora")
    for violation in found:
        run = judge["Plant"](path.with_suffix(".toml")).run
        assert run(judge["load_teacher"](path, offset), np.array([violation["state"]]))[0] < 0
