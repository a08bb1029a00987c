"""The margins, the damping, the settled error and the envelope, against python-control."""

import itertools

import control
import numpy as np
import pytest

import distill
from distill.loops.closed_loop import ClosedLoop
from distill.verification.envelope import envelope_of
from distill.verification.review import review
from tests.helpers import controller_for, law_for, plant_of, write

DT = 0.02
PENDULUM = """
dt = 0.02
parameters = {{mass = {mass}, friction = {friction}}}
disturbances.push = [-0.01, 0.03]
states.angle = {{dynamics = "rate", initial = [-0.1, 0.1], safe = [-1, 1]}}
states.rate = {{dynamics = "{pull} * sin(angle) + (u - friction * rate) / mass", initial = [0, 0]}}
actions.u = {{limits = [-50, 50], delay = {delay}}}
sensors.angle = {{reads = "angle + push - 0.01", resolution = 0.002}}
sensors.rate = {{reads = "rate", noise = 0.01}}
"""


def reviewed(text, matrix):
    plant = plant_of(text)
    loop = ClosedLoop(plant, law_for(plant, matrix))
    return review(loop, envelope_of(loop, 200))


def by_python_control(pull, delay, gains, mass, friction):
    """Its figures, under the names of `worst_at`, and the settled error of the angle."""
    plant = control.c2d(
        control.ss([[0, 1], [pull, -friction / mass]], [[0], [1 / mass]], np.eye(2), 0), DT
    )
    late = plant * control.ss(control.tf([1], [1] + [0] * delay, DT))
    opened = np.array([gains]) * late
    factors, phases, _, _, crossovers, _ = control.stability_margins(
        control.frd(opened, np.geomspace(0.01, np.pi / DT, 4000)), returnall=True
    )
    factors = np.append(factors, [-1 / opened.dcgain()] * (pull > 0))
    closed = control.feedback(late, np.array([gains]))
    response = control.impulse_response(closed, DT * np.arange(3000)).outputs[0] * DT
    with np.errstate(all="ignore"):
        damping = np.nanmin(control.damp(closed, doprint=False)[1])
    return {
        "spectral_radius": np.abs(closed.poles()).max(),
        "damping": damping,
        "lower_gain_margin": max(factors[factors < 1], default=0),
        "upper_gain_margin": min(factors[factors > 1]),
        "phase_margin": np.abs(phases).min(),
        "delay_margin": (np.radians(phases % 360) / crossovers / DT).min(),
        "settled": np.abs(response).sum() * np.dot(gains, [0.021, 0.01]),
    }


def figures(found):
    return {
        "spectral_radius": found.worst_spectral_radius,
        "damping": found.damping,
        "lower_gain_margin": found.gain_margin[0],
        "upper_gain_margin": found.gain_margin[1],
        "phase_margin": found.phase_margin,
        "delay_margin": found.delay_margin,
        "settled": found.settled_error["angle"],
    }


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize(("pull", "delay"), [(10, 1), (5, 3), (-20, 2)])
def test_the_worst_figures_and_their_parameters_are_python_controls(pull, delay):
    gains, masses, frictions = [30, 6], [0.8, 1.3], [0.1, 0.5]
    text = PENDULUM.format(mass=masses, friction=frictions, pull=pull, delay=delay)
    found = reviewed(text, [[-30, -6, 0]])
    grid = [
        by_python_control(pull, delay, gains, *point)
        for point in itertools.product(np.linspace(*masses, 3), frictions)
    ]
    for name, ours in figures(found).items():
        pick = max if name in ("spectral_radius", "lower_gain_margin", "settled") else min
        assert ours == pytest.approx(pick(each[name] for each in grid), rel=5e-3), name
        if name in found.worst_at:
            there = by_python_control(pull, delay, gains, **found.worst_at[name])
            assert ours == pytest.approx(there[name], rel=2e-3), name
    assert found.named_equilibrium == pytest.approx({"angle": 0, "rate": 0}, abs=1e-9)


def test_the_worst_is_found_inside_a_range():
    """x' = x + g u with u = −x / 2 and g = 2 at its highest, where its pole is at zero."""
    text = """
        parameters = {p = [0, 1], q = [0, 1]}
        states.x = {dynamics = "x + (2 - (p - 0.37)^2 - (q - 0.81)^2) * u", initial = [0, 1]}
        actions.u.limits = [-9, 9]
    """
    found = reviewed(text, [[-0.5, 0]])
    assert found.gain_margin == pytest.approx([0, 2], 1e-3)
    assert (found.phase_margin, found.delay_margin) == pytest.approx((60, 1), 1e-3)
    assert found.worst_at["phase_margin"] == pytest.approx({"p": 0.37, "q": 0.81}, abs=0.01)


def test_a_loop_that_is_unstable_in_a_corner_has_no_margins(cli):
    rig = write("r.toml", PENDULUM.format(mass=[0.1, 1], friction=0.1, pull=10, delay=1))
    controller_for(rig, [[-30, -6, 0]]).save("c.json")
    found = cli("certify", "c.json", "--json", status=1).json
    assert found["spectral_radius"] < 1 < found["worst_spectral_radius"]
    assert (found["stability"], found["gain_margin"], found["settled"]) == ("unstable", None, None)
    assert found["damping"] < 0 and found["worst_at"]["spectral_radius"] == {"mass": 0.1}
    assert "(unstable)   at mass=0.1" in cli("certify", "c.json", status=1).out


def test_the_settled_error_has_the_equilibriums_offset_and_the_envelope_has_the_overshoot():
    """x' = −x / 2 + load + d. It rests at load / 1.5, and d adds twice its bound."""
    text = """
        parameters.load = [3, 6]
        disturbances.d = [-0.1, 0.1]
        states.x = {dynamics = "u + load + d", initial = [-1, 0], safe = [-9, 9]}
        actions.u.limits = [-9, 9]
    """
    found = reviewed(text, [[-0.5, 0]])
    assert found.named_equilibrium["x"] == pytest.approx(3)
    assert found.settled["x"] == pytest.approx([1.8, 4.2])
    assert found.settled_error["x"] == pytest.approx(1.2)
    assert found.envelope["x"] == pytest.approx([-1, 6.6])


def test_the_state_space_system_has_the_delay_and_the_middle_of_the_ranges():
    text = PENDULUM.format(mass=[0.8, 1.2], friction=0.3, pull=10, delay=2)
    law = controller_for(write("r.toml", text.replace("sin(angle)", "angle")), [[-30, -6, 0]])
    system = distill.closed_loop_system(law)
    radius = by_python_control(10, 2, [30, 6], 1, 0.3)["spectral_radius"]
    assert system.nstates == 4 and np.abs(system.poles()).max() == pytest.approx(radius)
