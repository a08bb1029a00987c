"""Verdicts on plants that only reachability can prove."""

import itertools
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import distill
from distill.verification.verdicts import Proved, Refuted
from tests.helpers import (
    FIXTURES,
    QUICK,
    controller_for,
    law_for,
    linear_toml,
    plant_of,
    python,
    write,
)
from tests.proving import requiring, verdict_of
from tests.test_enclosures import random_loop, simulated
from tests.test_stepping import continuous

PENDULUM = (FIXTURES / "plant_format1.toml").read_text()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_a_bound_just_inside_the_simulated_worst_case_is_never_proved(seed):
    text, matrix, rates = random_loop(seed)
    plant = plant_of(text)
    law, last = law_for(plant, matrix), 6 * (plant.interface.dt or 1)
    paths = [
        simulated(plant, law, rates, start, gain, [push] * 6)[1:]
        for start in map(np.array, itertools.product(*plant.initial.T))
        for gain, push in ((0.95, 0.02), (1.05, -0.02), (0.95, -0.02), (1.05, 0.02))
    ]
    worst = max((path[..., 0] * path[..., 1] + path[..., 2]).max() for path in paths).item()
    tight, loose = (
        verdict_of(
            requiring(text, f"a * b + c <= {worst + room!r}", f"during = [{last / 6}, {last}]"),
            *matrix,
            margin=0.05,
        )
        for room in (-1e-6, 0.1)
    )
    assert not isinstance(tight, Proved)
    assert isinstance(loose, Proved) or (isinstance(loose, Refuted) and loose.violation.step == 1)


@pytest.mark.parametrize("top", ["", "dt = 1", 'dt = 1\nstepping = "euler"'])
@pytest.mark.parametrize(("gain", "peak"), [("x * (x + 1)", 12), ("cos(x / 2)", 1)])
def test_the_remainder_of_the_linearisation_counts(top, gain, peak):
    """A product's tangent passes below its peak, and so does a cosine's chord."""
    text = f"""{top}
        states.x = {{dynamics = "{0 if top else "x"}", initial = [-1, 3]}}
        states.y = {{dynamics = "{gain}", initial = [0, 0]}}
        actions.u.limits = [-1, 1]"""
    inside, outside = (
        verdict_of(requiring(text, f"y <= {peak + room}", "during = [1, 1]"))
        for room in (-1e-6, 1e-4)
    )
    assert isinstance(inside, Refuted) and isinstance(outside, Proved)


@pytest.mark.parametrize("bend", ["", " + 1e-30 * sin(x)"])
def test_the_time_between_substeps_counts(bend):
    text = continuous(1, x=("v", 0, 0), v=("-2" + bend, 0.77, 0.77))
    inside, outside = (
        verdict_of(requiring(text, f"x <= {0.77**2 / 4 + room}", "during = [0, 1]"))
        for room in (-1e-6, 1e-4)
    )
    assert isinstance(inside, Refuted) and isinstance(outside, Proved)


def test_splitting_finds_a_needle_that_sampling_would_not(cli):
    text = continuous(0.1, x=("0", 0, 1), y=("exp(-((x - 0.3712) * 1e6)^2)", 0, 0))
    controller_for(plant_of(requiring(text, "y <= 0.1", "during = [0, 0.2]")), [[0, 0, 0]]).save(
        "c.json"
    )
    out = cli("certify", "c.json", status=1).out
    assert out.startswith("Refuted: one start breaks y <= 0.1 during [0, 0.2] s")
    assert cli(*shlex.split(out.splitlines()[-1])[1:], "--json").json["student"]["safe_rate"] == 0


@pytest.mark.parametrize(
    ("holds", "window", "proved"),
    [
        (
            "not (1 <= x <= 2 and y <= 0)",
            "during = [0, 3]",
            True,
        ),  # it passes just above the corner
        ("not (0.9 <= x <= 0.9001 and y <= 0)", "during = [0, 3]", False),
        ("abs(x - 2) + abs(y - 1.06) <= 0.12", "during = [2, 2]", True),
        ("x >= 1.249999", "during = [1.25, 3]", True),
        ("x >= 1.2501", "during = [1.25, 3]", False),
        ("1.02 <= x <= 1.6", "by = 3", True),  # some starts meet it at 1 s, and the rest at 1.5 s
        ("1.2 <= x <= 1.4", "by = 3", False),
        ("sqrt(2.5 - x) >= 0 or y >= -9", "during = [0, 3]", False),
        ("u <= 0.75 and u + x >= 0.7", "during = [0, 3]", True),
    ],
)
def test_each_kind_of_requirement(holds, window, proved):
    text = continuous(0.5, x=("1", 0, 0.05), y=("1 + 1e-9 * sin(x)", -0.94, -0.93))
    verdict = verdict_of(requiring(text, holds, window), [0, 0, 0.7])
    assert isinstance(verdict, Proved if proved else Refuted)


@pytest.mark.parametrize(("push", "proved"), [(-0.2, True), (0.01, False)])
def test_a_start_on_the_edge_is_proved_by_its_derivatives(push, proved):
    """It starts at rest, so only the second derivative says that it moves inward."""
    text = continuous(0.1, x=("v * cos(x)", 0.5, 1), v=("u * (2 + sin(x))", 0, 0))
    verdict = verdict_of(requiring(text, "x <= 1", "during = [0, 1]"), [0, 0, push], margin=0.05)
    assert isinstance(verdict, Proved if proved else Refuted)


def test_a_state_goes_with_the_action_that_is_chosen_for_it():
    text = 'states.x = {dynamics = "x + u", initial = [1, 1]}\nactions.u.limits = [-99, 99]'
    assert verdict_of(requiring(text, "u <= 5", "during = [0, 3]"), [1, 0]).violation.step == 3
    assert isinstance(verdict_of(requiring(text, "u >= x", "during = [0, 5]"), [1, 0]), Proved)


def test_the_last_observation_must_have_a_value_too():
    text = """
        states.x = {dynamics = "x - 1", initial = [2.4, 2.6]}
        actions.u.limits = [-1, 1]
        observations.root = "sqrt(x)"
    """
    assert isinstance(verdict_of(requiring(text, "x <= 5", "during = [0, 2]")), Proved)
    assert (
        verdict_of(requiring(text, "x <= 5", "during = [0, 3]")).violation.bound == "root is finite"
    )


def test_a_nonlinear_plant_is_proved_for_ever_without_torch():
    controller_for(plant_of(PENDULUM), [[-30, -15, 0]]).save("c.json")
    code = "import distill, sys; r = distill.certify('c.json', margin=0.05)\n"
    code += "print(r.verdict, r.until, r.gains, 'torch' in sys.modules)"
    assert python(code) == "proved None [0.95, 1.05] False\n"


@pytest.mark.parametrize(("noise", "proved"), [(0.2, True), (0.4, False)])
def test_for_ever_holds_under_every_disturbance(noise, proved):
    """x − x³ is at most 0.385, so a stronger steady push takes it over the hill."""
    text = continuous(0.2, x=("x^3 - x", -0.1, 0.1, "safe = [-0.5, 0.5]", f"disturbance = {noise}"))
    assert isinstance(verdict_of(text), Proved) == proved


def test_a_second_equilibrium_is_not_taken_for_the_first():
    """Starts above 1 drift off to 3, slowly at first."""
    text = """
        horizon = 5
        states.x.dynamics = "x - 0.05 * x * (x - 1) * (x - 3)"
        states.x.initial = [-0.3, {}]
        states.x.safe = [-2, 2]
        actions.u.limits = [-1, 1]
    """
    assert isinstance(verdict_of(text.format(0.9)), Proved)
    assert isinstance(verdict_of(text.format(1.001), budget=300_000), Refuted)


def test_a_state_that_runs_free_does_not_block_a_proof():
    text = continuous(0.2, x=("cos(a)", 0, 1), a=("u + sin(a)", -0.3, 0.3, "safe = [-1, 1]"))
    assert isinstance(verdict_of(text, [0, -3, 0]), Proved)
    assert "overflows" in verdict_of(text.replace("cos(a)", "cos(a) + x"), [0, -3, 0]).reason


@pytest.mark.slow
def test_a_finite_time_is_not_for_ever():
    """It circles for ever, so no set shrinks into itself."""
    text = continuous(0.1, "horizon = 30", x=("v", 0.1, 0.2, "safe = [-1, 1]"), v=("-sin(x)", 0, 0))
    result = distill.certify(controller_for(plant_of(text), [[0, 0, 0]]))
    assert (result.verdict, result.until) == (
        "unknown",
        3,
    ) and "the first 3 s only" in result.reason


@pytest.mark.slow
def test_it_gives_up_at_a_limit_that_a_flag_raises(cli, caplog):
    text = continuous(0.1, x=("0", 0, 9), y=("sin(x) + cos(x)", 0, 0))
    controller_for(plant_of(requiring(text, "y <= 1.4143", "during = [0, 1]")), [[0, 0, 0]]).save(
        "c.json"
    )
    short = cli("certify", "c.json", "--budget", 2000, "--json", status=1).json
    assert short["verdict"] == "unknown" and short["until"] < 1
    assert all(
        words in short["reason"] for words in ("y <= 1.4143", "at step", "2,000", "--budget")
    )
    caplog.clear()
    ran = cli("certify", "c.json", "--json")
    assert "pieces closed" in caplog.text
    assert ran.json["until"] == 1 and ran.json["pieces"] > 1


def test_the_gains_between_count_on_a_linear_plant():
    """After two steps y is g − 0.8 g², which peaks at 0.3125 between the gains 0.4 and 1."""
    text = """
        states.a = {dynamics = "0", initial = [1, 1]}
        states.b = {dynamics = "u", initial = [0, 0]}
        states.y = {dynamics = "b + v", initial = [0, 0], safe = [-9, 0.3]}
        actions = {u.limits = [-9, 9], v.limits = [-9, 9]}
    """
    law = controller_for(plant_of(text), [[1, 0, 0, 0], [0, -0.8, 0, 0]])
    found = distill.certify(law, margin=0.6)
    assert found.verdict == "refuted" and 0.5 < found.failure["gain"] < 0.75
    found = distill.certify(law, env=write("p.toml", text.replace("0.3", "0.32")), margin=0.6)
    assert found.verdict == "proved" and found.gains == [0.4, 1.6]


def test_a_loop_that_takes_a_million_steps_to_settle_is_proved_over_the_interval():
    slow = controller_for(plant_of(linear_toml([[1]], [[1]], safe=2)), [[-1e-5, 0]])
    result = distill.certify(slow, margin=0.05)
    assert (result.verdict, result.until, result.gains) == ("proved", None, [0.95, 1.05])


def test_a_float32_export_proves_it_again():
    """Rounded, the bias is 1e-8 larger, and the requirement has less room than that."""
    text = requiring(
        continuous(1, x=("u + 1e-30 * sin(x)", 0, 0)), "x <= 0.3 + 1e-9", "during = [1, 1]"
    )
    law = replace(
        controller_for(plant_of(text), [[0, 0.3]]), safety="proved", settings={"margin": 0}
    )
    distill.export(law, "double.h")
    assert "for the first 1 s" in Path("double.h").read_text()
    with pytest.raises(distill.DistillError, match="not in float32"):
        distill.export(law, "float.h", precision="float")
    assert "safety: proved" in Path("double.h").read_text() and not Path("float.h").exists()


@pytest.mark.slow
def test_the_built_in_cart_pole_is_proved_for_ever_and_drawn(cli):
    ran = cli("fit", "cartpole_nonlinear", "--goal", "safe", "--report", "r.svg", *QUICK)
    assert "proved for all time" in ran.out and "proved enclosure" in Path("r.svg").read_text()
    result = cli("certify", "controller.json", "--margin", 0.05, "--json").json
    assert (result["until"], result["gains"]) == (None, [0.95, 1.05])


@pytest.mark.slow
def test_fit_takes_more_room_where_the_closest_law_cannot_be_proved():
    """The enclosure of sign(x) − sign(x) is never tight, so a proof needs room for it."""
    text = continuous(1, x=("0", -1, 1), y=("u + 0.01 * (sign(x) - sign(x))", 0, 0))
    write("p.toml", requiring(text, "y <= 0.5", "during = [1, 1]").replace("[-1, 1]", "[-9, 9]", 1))
    fitted = distill.fit("p.toml", lambda x: 2 + 0 * x[:, 0], goal="safe", margin=0, episodes=64)
    assert fitted.safety == "proved" and 0.45 < fitted([0, 0]).item() <= 0.48
