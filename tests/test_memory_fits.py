"""Fitting laws with memory: which is chosen, for each goal, and what is refused."""

import json
from pathlib import Path

import control
import numpy as np
import pytest
import torch

import distill
from distill import DistillError
from distill.evaluation.formulas import control_law
from distill.fitting.memory.estimators import Rates
from distill.fitting.memory.filters import Filters, Integrated
from distill.laws.controller import law_of
from distill.laws.memory import Integral, filters_in
from distill.task.sources import resolve_env
from tests.helpers import write
from tests.test_memory import MOTOR, PID, by_hand, stepped

pytestmark = pytest.mark.filterwarnings("ignore::distill.DistillWarning")
QUICK = {"episodes": 16, "eval_episodes": 32}
# A mass that is pushed, in steps of 0.1 s.
MASS = """
horizon = 80
parameters = {{load = {load}}}
states.x = {{dynamics = "x + 0.1 * v + 0.005 * (u + load)", initial = [-1, 1], safe = [-3, 3]}}
states.v = {{dynamics = "v + 0.1 * (u + load)", initial = [-0.2, 0.2]}}
actions.u.limits = [-4, 4]
sensors = {{{sensors}}}
requirements = [{{holds = "abs(x) <= 0.1", during = [60, inf]}}]
"""
A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
LQR = -control.dlqr(A, B, np.diag([4, 1]), 1)[0]
LAGS = """
horizon = 60
states.a = {dynamics = "0.8 * a + 0.2 * b", initial = [-1, 1], safe = [-3, 3]}
states.b = {dynamics = "0.8 * b + 0.2 * c", initial = [-1, 1]}
states.c = {dynamics = "0.8 * c + 0.2 * u", initial = [-1, 1]}
actions.u.limits = [-9, 9]
sensors.y = "a"
"""


def lqr(x):
    return x @ LQR.T


def saturating(x):
    return 0.8 * np.tanh(2 * lqr(x))


def mass(sensors='position = "x"', load=0):
    return write("mass.toml", MASS.format(sensors=sensors, load=load))


def names(law):
    return law.memory.names if law.memory else ()


def worst_settled(law, loads=(0,)):
    """Of |x| from step 60 on, from the corners, by a simulation that shares no code."""
    file, worst = json.loads(saved(law)), 0
    for x, v, load in np.stack(np.meshgrid([-1, 1], [-0.2, 0.2], loads), -1).reshape(-1, 3):
        state, seen = np.array([x, v]), []
        for step in range(100):
            seen.append(state[: len(law.state_names)])
            worst = max(worst, abs(state[0]) * (step >= 60))
            state = A @ state + B @ (by_hand(file, seen)[-1] + load)
    return worst


def saved(law):
    law.save("law.json")
    return Path("law.json").read_text()


class TestTheChoice:
    BOTH = 'position = "x", speed = "v"'

    @pytest.mark.parametrize(
        ("sensors", "load", "options", "expected"),
        [
            (BOTH, 0, {}, ()),
            (BOTH, [-0.01, 0.01], {"goal": "return", "iterations": 2}, ()),
            (BOTH, [-1, 1], {}, ()),  # the teacher has the offset too
            (BOTH, [-1, 1], {"goal": "return", "iterations": 2}, ("position_integral",)),
            (BOTH, [-1, 1], {"goal": "return", "iterations": 2, "integrate": ["none"]}, ()),
            (BOTH, 0, {"integrate": ["position"]}, ("position_integral",)),
            (BOTH, 0, {"features": ["position"]}, ("position_filtered",)),
            ('position = "x"', 0, {}, ("position_filtered",)),
            ('position = "x"', 0, {"memory": "none"}, ()),
            ('position = "x"', 0, {"memory": "observer"}, ("x_estimate", "v_estimate")),
        ],
    )
    def test_it_is_the_simplest_that_will_do(self, sensors, load, options, expected):
        law = distill.fit(mass(sensors, load), lqr, **QUICK, **options)
        assert names(law) == expected
        assert json.loads(saved(law))["format"] == (3 if expected else 1)
        if "features" in options:
            assert law_of(law).reads.tolist() == [True, False]

    def test_it_says_what_it_chose_and_why(self, cli):
        layer = torch.nn.Linear(3, 1, bias=False)
        torch.nn.init.constant_(layer.weight, -0.3)
        torch.save(torch.nn.Sequential(layer).state_dict(), "t.pt")
        flags = "--teacher", "t.pt", "--squash", "clip", "--episodes", 16, "--eval-episodes", 8
        said = " ".join(cli("fit", write("lags.toml", LAGS), *flags, "-o", "c.json").out.split())
        assert "It has an observer, since the sensors and their rates do not give c," in said
        assert names(distill.load("c.json")) == ("a_estimate", "b_estimate", "c_estimate")

    def test_one_integral_serves_for_offsets_that_move_together(self):
        plant = write("two.toml", """
            horizon = 60
            parameters.load = [-1, 1]
            states.a = {dynamics = "0.8 * a + 0.2 * (u + load)", initial = [-1, 1]}
            states.b = {dynamics = "0.8 * b + 0.2 * (w + a)", initial = [-1, 1]}
            actions = {u.limits = [-9, 9], w.limits = [-9, 9]}
            requirements = [{holds = "abs(a) <= 0.01 and abs(b) <= 0.05", during = [50, inf]}]
        """)  # fmt: skip
        law = distill.fit(plant, lambda x: -x, goal="safe", margin=0, **QUICK)
        assert (names(law), law.safety) == (("a_integral",), "proved")

    def test_the_actuators_gain_counts_as_a_range(self):
        plant = write("speed.toml", """
            horizon = 60
            states.w = {dynamics = "0.8 * w + 0.2 * u", initial = [9, 11]}
            actions.u.limits = [0, 20]
            sensors.tacho = "w"
            requirements = [{holds = "abs(w - 10) <= 0.01", during = [50, inf]}]
        """)  # fmt: skip
        law = distill.fit(plant, lambda w: 20 - w, goal="safe", **QUICK)
        assert (names(law), law.safety) == (("tacho_integral",), "proved")

    def test_more_memory_is_tried_where_the_simplest_is_not_safe(self):
        """Two samples late, no gain alone holds a plant that grows this fast."""
        plant = write("late.toml", """
            horizon = 40
            states.x = {dynamics = "1.6 * x + u", initial = [-0.1, 0.1], safe = [-2, 2]}
            actions.u = {limits = [-9, 9], delay = 2}
        """)  # fmt: skip
        law = distill.fit(plant, lambda x: -x, goal="safe", margin=0, **QUICK)
        assert law.safety == "proved" and names(law)[0] == "x_estimate"
        assert "no simpler law" in law.metrics["memory_reasons"][0]


class TestGoals:
    @pytest.mark.parametrize("memory", ["rates", "observer"])
    def test_from_a_position_alone_its_poles_are_python_controls(self, memory):
        law = distill.fit(plant := mass(), lqr, memory=memory, **QUICK)
        closed = control.feedback(control.ss(A, B, [[1, 0]], 0, True), law.state_space(), sign=1)
        ours = distill.closed_loop_system(law, env=plant).poles()
        np.testing.assert_allclose(
            np.sort_complex(ours), np.sort_complex(closed.poles()), atol=1e-6
        )
        for pole in np.linalg.eigvals(A + B @ LQR):  # and it has much the teacher's own
            assert np.abs(ours - pole).min() < 0.05
        assert law.metrics["r_squared"] > 0.97

    def test_a_safe_law_is_proved_and_its_integral_does_not_wind_up(self):
        law = distill.fit(mass(load=[-1, 1]), lqr, goal="safe", margin=0, **QUICK)
        assert (names(law), law.safety) == (("position_filtered", "position_integral"), "proved")
        assert worst_settled(law, [-1, 1]) <= 0.1
        after = [stepped(law.step, [[9.0]] * held + [[0.1]] * 50)[held:] for held in (100, 1000)]
        np.testing.assert_allclose(*after, atol=0.01)

    def test_return_meets_a_requirement_that_its_teacher_misses(self):
        law = distill.fit(mass(load=[-1, 1]), lqr, goal="return", iterations=30, **QUICK)
        assert (
            law.metrics["student"]["safe_rate"] == 1 and law.metrics["teacher"]["safe_rate"] < 0.5
        )

    @pytest.mark.parametrize("goal", ["match", "safe", "return"])
    def test_several_laws_share_the_memory_and_do_no_worse_than_one(self, goal):
        options = {"goal": goal, "margin": 0, "episodes": 32, "eval_episodes": 256}
        options |= {"iterations": 10} if goal == "return" else {}
        one, three = (distill.fit(mass(), saturating, regions=k, **options) for k in (1, 3))
        assert names(one) == names(three) == ("position_filtered",)
        if goal == "return":
            ours, theirs = (each.metrics["student"]["return_mean"] for each in (three, one))
            assert ours > theirs - 0.05 * abs(theirs)
        else:
            assert law_of(three).switches and three.safety != "unsafe"
            assert three.metrics["policy_distance"] < 0.7 * one.metrics["policy_distance"]
        assert goal != "safe" or worst_settled(three) <= 0.1

    @pytest.mark.parametrize("goal", ["match", "safe", "return"])
    def test_refine_changes_the_gains_and_keeps_the_filters(self, goal):
        options = {
            "env": write("motor.toml", MOTOR),
            "horizon": 210,
            "teacher": lambda x: 22 - 12 * x[..., :1],
        }
        options |= {"iterations": 10} if goal == "return" else {}
        law = distill.refine(PID, [0.1, 0], goal=goal, margin=0, weight=0.9, **options, **QUICK)
        before, after = law.metrics["before"], law.metrics["after"]
        if goal == "return":
            assert after["local_return"] > before["local_return"]
        else:
            assert after["local_distance"] < 0.8 * before["local_distance"]
        assert goal != "safe" or law.safety == "proved"
        np.testing.assert_allclose(law.memory.update[0], [0.2, 0.8, 0, 0, 0], atol=1e-7)
        _, integral = filters_in(law.memory, law.matrix)
        assert isinstance(integral, Integral) and integral.held_back

    def test_a_budget_is_kept(self):
        for budget in (2_000, 100_000):
            law = distill.fit(mass(), lqr, budget=budget, eval_episodes=8, episodes=8)
            assert law.metrics["env_steps"] <= budget and law.metrics["r_squared"] > 0.9

    def test_it_is_refined_where_falsify_finds_that_its_teacher_fails(self):
        plant = mass(load=[-1, 1])
        (found,) = distill.falsify(plant, lqr, violations=1).violations
        start = dict(zip(("x", "v"), found["state"], strict=True)) | found["parameters"]
        law = distill.fit(plant, lqr, goal="return", iterations=30, **QUICK)
        law = distill.refine(
            law, ",".join(f"{k}={v}" for k, v in start.items()), teacher=lqr, iterations=5, **QUICK
        )
        there = {"state": found["state"], "parameters": found["parameters"], "teacher": lqr}
        ran = distill.evaluate(law, **there)
        assert (ran.student.safe_rate, ran.teacher.safe_rate) == (1, 0)


class TestAwayFromZero:
    HEATER = """
        horizon = 80
        parameters.load = {load}
        states.T = {{dynamics = "0.9*T + 29.815 + 0.01*(u + load)", initial = [298.1, 298.2]{safe}}}
        states.lag = {{dynamics = "0.5 * lag + 0.5 * T", initial = [298.15, 298.15]}}
        actions.u.limits = [-1, 1]
        sensors.kelvin = "lag"
        {more}
    """

    def fit(self, load=0, safe="", more="", **options):
        plant = write("heater.toml", self.HEATER.format(load=load, safe=safe, more=more))
        return distill.fit(plant, lambda x: -12 * (x[..., :1] - 298.15), **QUICK, **options)

    @pytest.mark.parametrize("memory", ["rates", "observer"])
    def test_a_large_offset_costs_no_accuracy(self, memory):
        assert self.fit(memory=memory).metrics["r_squared"] > 0.5

    def test_the_printed_law_has_digits_enough_for_it(self):
        law = self.fit(memory="none")
        printed = eval(control_law(law)[0].split("=")[1], {"clip": np.clip, "kelvin": 298.17})
        assert printed == pytest.approx(law([298.17])[0], abs=2e-3)

    def test_it_gets_its_integral_and_its_proof(self):
        more = 'requirements = [{holds = "abs(T - 298.16) <= 0.002", during = [60, inf]}]'
        law = self.fit([-0.2, 0.2], more=more, goal="safe", margin=0)
        assert law.safety == "proved" and "integral(kelvin - 298.16)" in " ".join(control_law(law))

    @pytest.mark.parametrize("goal", ["match", "return"])
    @pytest.mark.parametrize("safe", ["", ", safe = [290, 299]"])
    def test_an_integral_that_is_asked_for_holds_the_teachers_setpoint(self, safe, goal):
        options = {"goal": goal, "integrate": ["kelvin"], "iterations": 5}
        metrics = self.fit([-0.2, 0.2], safe, **options).metrics
        assert metrics["equilibrium"][0] == pytest.approx(298.15, abs=0.002)
        assert goal == "return" or metrics["spectral_radius"] < 1


class TestRefusals:
    def test_a_hidden_state_that_settles_however_slowly_is_no_error(self):
        slow = 'states.warmth = {dynamics = "0.999999 * warmth", initial = [0, 1], safe = [-2, 2]}'
        plant = write("slow.toml", LAGS + slow)
        law = distill.fit(plant, lambda x: -0.3 * x[..., :1], **QUICK)
        assert law.metrics["r_squared"] > 0.9
        assert law.weights[0, 1 + names(law).index("warmth_estimate")] == 0

    def test_a_state_that_no_sensor_shows_is_named(self):
        with pytest.raises(DistillError, match="never show x, which does not come to rest"):
            distill.fit(mass('speed = "v"'), lqr, goal="safe", **QUICK)
        assert not distill.fit(mass('speed = "v"'), lqr, memory="none", **QUICK).memory

    def test_where_no_memory_is_allowed_the_state_that_is_lacking_is_named(self):
        law = distill.fit(mass(), lqr, goal="safe", memory="none", iterations=3, **QUICK)
        assert law.safety == "unsafe" and "cannot see v," in law.metrics["memory_reasons"][0]

    @pytest.mark.parametrize(
        ("options", "naming"),
        [
            ({"integrate": ["postion"]}, "no sensor 'postion'.*position"),
            ({"integrate": ["position", "speed"]}, "at most one sensor .* for each action"),
            ({"memory": "rate"}, "memory"),
            ({"memory": "rates", "labels": "critic"}, "imitates the actor"),
        ],
    )
    def test_bad_options_are_named(self, options, naming):
        with pytest.raises(DistillError, match=naming):
            distill.fit(mass(TestTheChoice.BOTH), lqr, **options, **QUICK)

    @pytest.mark.parametrize("option", [{"memory": "rates"}, {"integrate": ["x0"]}])
    def test_it_needs_a_plant(self, option):
        with pytest.raises(DistillError, match="need a plant's file"):
            distill.fit(data=(np.eye(9, 2), np.eye(9, 1)), **option)
        with pytest.raises(DistillError, match=r"with memory .* needs a plant"):
            distill.fit("Pendulum-v1", lambda x: x[..., :1], **option)

    def test_refine_keeps_the_kind(self):
        with pytest.raises(DistillError, match="refine keeps a controller's memory"):
            distill.refine(PID, [0, 0], env=write("motor.toml", MOTOR), memory="observer")


@pytest.mark.parametrize("regions", [1, 3])
def test_a_law_and_its_gains_give_each_other(regions):
    interface = resolve_env(mass(TestTheChoice.BOTH)).interface
    filters = Filters.of(
        interface, Rates.of(interface, [1]), (Integrated(0, 0.5, np.ones(1), np.ones(1)),)
    )
    rows = 1 if regions == 1 else 2 * regions
    vectors = -torch.rand(4, rows * filters.width + 1, dtype=torch.float64)
    laws = filters.laws(vectors)
    torch.testing.assert_close(filters.vectors(laws), vectors)
    kept = Filters.of_law(interface, laws[0].numpy())
    torch.testing.assert_close(kept.laws(kept.vectors(laws[:1])).parameters, laws[:1].parameters)
