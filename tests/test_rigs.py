"""Plants with ranges, named disturbances, sensors and delay, in every command."""

import csv
import io
import json
import runpy
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy.linalg import expm

import distill
from distill import DistillError, DistillWarning
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop
from distill.loops.scenarios import Scenario, Scenarios
from distill.plants.courses import Course
from distill.plants.file import load_plant
from distill.plants.ranges import corners_of
from distill.sim.runs import simulate
from tests.helpers import FIXTURES, QUICK, controller_for, law_for, plant_of, shared_fit, write

HEATER = FIXTURES / "plant_format3_rig.toml"
TEXT = HEATER.read_text()
RIGS = [
    *("cart", "double_integrator", "drone", "furuta", "motor", "pendulum_encoder", "two_masses"),
    "vehicle",
]
LAW = [[-0.15, -0.2, 0.0]]


def teacher(observations):
    return -0.15 * observations[..., :1] - 0.02 * observations[..., 2:]


def heater_by_hand(seed, steps, law=LAW):
    """States, readings and the loss of one episode. Only its random shares are the product's."""
    loop, seeds = OpenLoop(load_plant(HEATER)), np.array([seed])
    room, wall, _, _, loss = loop.starts(seeds)[0]
    x, sent, states, readings = np.array([room, wall]), [0.0, 0.0], [], []
    for push, weather, noise in loop.drawn(seeds, np.arange(steps))[:, 0]:
        outside = 0.1 + 0.2 * weather
        y = [round((x[0] + 0.02 * noise) / 0.05) * 0.05, outside]
        states.append(x)
        readings.append(y)
        sent.append(np.clip(np.dot(law[0], [*y, 1]), -1, 1))
        rates = [
            [-loss - 0.2, 0.2, 2 * sent.pop(0) + loss * outside],
            [0.3, -0.3, 0.1 * outside + 0.01 * push],
            [0, 0, 0],
        ]
        x = (expm(0.5 * np.array(rates)) @ [*x, 1])[:2]
    return np.array(states), np.array(readings), loss


class TestTheFile:
    @pytest.mark.parametrize(
        ("old", "new", "naming"),
        [
            ("[0.4, 0.6]", "[0.6, 0.4]", ("parameters.loss", "above high")),
            ("[0.4, 0.6]", "[0.4, 0.5, 0.6]", ("parameters.loss", "two numbers")),
            ("[0.4, 0.6]", "[0.4, inf]", ("parameters.loss", "finite")),
            ("[0.4, 0.6]", '"0.5"', ("parameters.loss", "a number, or a range")),
            ("[-0.1, 0.3]", "[0.3, -0.1]", ("disturbances.outside", "above high")),
            ("[-0.1, 0.3]", "0.3", ("disturbances.outside", "write [-0.3, 0.3]")),
            ("noise = 0.02", "noise = -0.02", ("sensors.thermometer.noise", "greater")),
            ("noise = 0.02", "noise = [-1, 1]", ("sensors.thermometer.noise", "one number")),
            ("noise = 0.02", "nosie = 0.02", ("sensors.thermometer", "'noise'")),
            ("resolution = 0.05", "resolution = -1", ("sensors.thermometer.resolution",)),
            ('reads = "room", ', "", ("sensors.thermometer.reads", "missing")),
            ("delay = 2", "delay = 0.5", ("actions.heat.delay", "whole number of samples")),
            ("delay = 2", "delay = -1", ("actions.heat.delay",)),
            ("delay = 2", "delay = true", ("actions.heat.delay",)),
            ("delay = 2", "delay = 33", ("actions.heat.delay", "0 to 32")),
            ("outside = [", "loss = [", ("disturbances.loss", "parameters.loss")),
            ("outside = [", "room = [", ("disturbances.room", "states.room")),
            ("power = 2.0", "power = 2.0\npower = 3.0", ("not valid TOML", "power = 3.0")),
            ('weather = "outside"', 'heat = "outside"', ("sensors.heat", "an action")),
            ('weather = "outside"', 'weather = "heat"', ("sensors.weather", "uses the action")),
            ("abs(room) <=", "abs(thermometer) <=", ("requirements.0", "is a sensor")),
            ("0.3 * (room - wall)", "room / (loss - 0.45)", ("states.wall", "loss = [0.4, 0.6]")),
            ("0.3 * (room - wall)", "room / (loss - 0.4)", ("states.wall", "divide by zero")),
            ("0.3 * (room - wall)", "1 / ((loss - 0.43)^2 * (1 + room^2))", ("divide by zero",)),
            ("0.3 * (room - wall)", "room * outside^-2", ("states.wall", "outside = [")),
            ("0.3 * (room - wall)", "room * sqrt(loss - 0.45)", ("states.wall", "loss = 0.4")),
            ('"outside"', '"1 / outside"', ("sensors.weather", "divide by zero")),
            ("abs(room) <=", "room / outside <=", ("requirements.0", "divide by zero")),
            (
                "power = 2.0",
                "power = 2.0\n" + "".join(f"p{i} = [0, 1]\n" for i in range(12)),
                ("parameters", "13 have a range", "limit is 12"),
            ),
        ],
    )
    def test_bad_input_is_named_by_its_key(self, old, new, naming, refused):
        assert old in TEXT
        refused("fit", write("rig.toml", TEXT.replace(old, new)), naming=naming)

    def test_a_divisor_that_stays_clear_of_zero_is_taken(self):
        divisor = "(loss^2 - loss + 0.251) * cos(loss) * 1e-12"
        assert plant_of(TEXT.replace("0.3 * (room - wall)", f"1e-16 * room / ({divisor})")).linear

    def test_a_range_with_no_width_is_a_number(self):
        plant = plant_of(
            TEXT.replace("[0.4, 0.6]", "[0.5, 0.5]").replace("delay = 2", "delay = 2.0")
        )
        assert not plant.parameters and plant.delays == (2,) and not plant.dynamics.nonlinear

    def test_a_range_that_nothing_reads_is_pointed_out(self):
        with pytest.warns(DistillWarning, match="mass has a range, and nothing depends on it"):
            plant_of(TEXT.replace("power = 2.0", "power = 2.0\nmass = [1, 2]"))

    def test_it_is_linear_at_fixed_parameters_only(self):
        assert plant_of(TEXT).linear
        assert not plant_of(TEXT.replace("0.1 * outside", "room * outside")).linear


@pytest.mark.parametrize("count", [3, 6, 12])
def test_a_part_of_the_corners_has_every_combination_of_three_sides(count):
    corners = corners_of(np.outer([0, 1], np.ones(count)), 32)
    for sides in np.random.default_rng(0).permuted(np.tile(range(count), (40, 1)), axis=1):
        assert len(np.unique(corners[:, sides[:3]], axis=0)) == 8


class TestEpisodes:
    def test_they_follow_the_equations_and_the_trajectories_read_back(self):
        law = controller_for(str(HEATER), LAW)
        first = distill.evaluate(law, reset_seed=7, trajectories="t.csv")
        rows = list(csv.DictReader(io.StringIO(Path("t.csv").read_text())))[:-1]
        states, readings, loss = heater_by_hand(7, 40)
        for names, expected in ((("room", "wall"), states), (law.state_names, readings)):
            written = [[float(row[name]) for name in names] for row in rows]
            np.testing.assert_allclose(written, expected, atol=1e-7)
        assert law.state_names == ("thermometer", "weather") and float(rows[9]["loss"]) == loss
        again = distill.evaluate(law, state="t.csv", reset_seed=7)
        assert again.student.returns[0] == pytest.approx(first.student.return_mean)

    def test_parameters_are_uniform_and_do_not_go_with_the_start(self):
        starts = OpenLoop(load_plant(HEATER)).starts(np.arange(4000))
        np.testing.assert_allclose(np.quantile(starts[:, -1], [0, 0.25, 1]), [0.4, 0.45, 0.6], 0.01)
        assert abs(np.corrcoef(starts[:, [0, 1, -1]].T)[2, :2]).max() < 0.05

    @pytest.mark.parametrize("sensors", [False, True])
    def test_the_gymnasium_environment_has_the_same_ones(self, sensors):
        states, readings, loss = heater_by_hand(3, 12)
        with gym.make("distill/plant-v0", path=HEATER, sensors=sensors) as env:
            seen, info = env.reset(seed=3)
            for x, y in zip(states, readings, strict=True):
                np.testing.assert_allclose(seen, y if sensors else [*x, loss], atol=1e-7)
                np.testing.assert_allclose(info["sensors"], y, atol=1e-7)
                assert info["parameters"] == {"loss": loss} and seen in env.observation_space
                seen, *_, info = env.step(np.dot(LAW, [*y, 1]))

    def test_each_action_has_its_own_delay_and_is_zero_until_it_arrives(self):
        states = "".join(f'states.{x} = {{dynamics = "{x}u", initial = [9, 9]}}\n' for x in "abc")
        actions = "".join(
            f"actions.{x}u = {{limits = [1, 99], delay = {delay}}}\n"
            for x, delay in zip("abc", (2, 0, 1), strict=True)
        )
        with gym.make("distill/plant-v0", path=write("late.toml", states + actions)) as env:
            env.reset(seed=0)
            seen = [env.step(np.array([1, 2, 3]) + 10 * step)[0].tolist() for step in range(4)]
        assert seen == [[0, 2, 0], [0, 12, 3], [1, 22, 13], [11, 32, 23]]

    def test_the_teacher_sees_exact_observations_and_acts_late(self):
        seen = []
        with gym.make("distill/plant-v0", path=HEATER) as env:
            observation, total = env.reset(seed=5)[0], 0
            for _ in range(40):
                seen.append(observation)
                observation, reward, *_ = env.step(teacher(observation))
                total += reward
        ran = distill.evaluate(HEATER, teacher=teacher, reset_seed=5)
        assert ran.teacher.return_mean == pytest.approx(total) and np.shape(seen) == (40, 3)

    def test_flags_fix_the_parameters_and_the_signals(self, cli, refused):
        controller_for(str(HEATER), LAW).save("c.json")
        flags = "--parameters", "loss=0.55", "--disturbance", "0,0.2", "--sensor-error", "0.02"
        cli("evaluate", "c.json", *flags, "--episodes", 3, "--trajectories", "t.csv")
        rows = list(csv.DictReader(io.StringIO(Path("t.csv").read_text())))
        assert len({row["room"] for row in rows if row["step"] == "0"}) == 3
        for row in rows:
            assert (float(row["loss"]), float(row["weather"])) == pytest.approx((0.55, 0.2))
            assert float(row["thermometer"]) == round((float(row["room"]) + 0.02) / 0.05) * 0.05
        refused("evaluate", "c.json", "--parameters", "power=1", naming=("'power'", "loss"))
        refused("evaluate", "c.json", "--parameters", "loss=1,loss=2", naming="once")
        both = "--parameters", "loss=0.5", "--state", "room=0,wall=0,loss=0.6"
        refused("evaluate", "c.json", *both, naming="give loss in one of them")
        refused("evaluate", "c.json", "--parameters", "0.5", naming="name=value")
        refused("evaluate", "c.json", "--sensor-error", "1,2", naming="noise of thermometer")
        refused("evaluate", "c.json", "--noise", "1,2", naming="one standard deviation")
        refused("evaluate", "c.json", "--state", "1,2,3,4", naming="loss may follow")
        refused("evaluate", "pendulum", "--parameters", "g=1", naming="has a range")

    def test_a_law_for_the_observations_is_not_run_on_other_sensors(self):
        plain = TEXT.split("[observations]")[0]
        law = controller_for(write("plain.toml", plain), LAW)
        sensed = write("sensed.toml", plain + '[sensors]\nerror = "room - 1"\nwall = "wall"\n')
        with pytest.raises(DistillError, match="sensors of sensed are error, wall"):
            distill.certify(law, env=sensed)

    @pytest.mark.parametrize("name", RIGS)
    def test_they_are_the_judges(self, name, data, monkeypatch):
        monkeypatch.syspath_prepend(data.parent)
        judge = runpy.run_path(str(data.parent / "judge_rigs.py"))
        path, rng, steps = data / f"rigs/{name}.toml", np.random.default_rng(0), 12
        rig, plant = judge["Rig"](path, substeps=32), load_plant(path)
        actions = plant.interface.actions
        weights = rng.normal(size=(actions.size, plant.interface.states)) * 0.1
        matrix = np.column_stack([weights * actions.half_range[:, None], actions.middle])
        loop, cases = ClosedLoop(plant, law_for(plant, matrix)), rig.draw(8, rng)
        # The judge draws a share for every state, disturbance and sensor.
        shares = rng.uniform(-1, 1, (steps, 8, plant.states + len(rig.signals) + len(rig.sensors)))
        theirs = rig.run(lambda _, y, __: loop.law(y), cases, Scripted(shares), steps)
        named = plant.states + np.arange(len(plant.disturbances))
        sensed = plant.states + len(named) + plant.sensors.inexact
        signals = shares[..., [*plant.disturbed, *named, *sensed]]
        starts = np.nan_to_num(loop.placed(*np.split(cases, [plant.states], 1)))
        scenarios = Scenarios.of(
            list(map(Scenario, starts, map(Course.of, signals.swapaxes(0, 1))))
        )
        states = [starts, *(run.state for run, _ in simulate(loop, scenarios, steps - 1))]
        for see, expected in ((loop.read, theirs.readings), (loop.observe, theirs.observations)):
            ours = list(map(see, states, signals))
            np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-7)


class Scripted:
    """In place of the judge's generator: no square waves, and those shares step by step."""

    def __init__(self, shares):
        self._shares = iter(shares)

    def random(self, shape):
        return np.ones(shape)

    def choice(self, _, shape):
        return np.ones(shape)

    def uniform(self, *_):
        return next(self._shares)


class TestCommands:
    def test_match_fits_the_readings_to_the_teachers_actions(self):
        text = TEXT.split("[observations]")[0] + '[sensors]\na = "10 * room - 1"\nb = "room + wall"'
        fitted = distill.fit(write("r.toml", text), lambda x: x @ [[-0.2], [0.05]], episodes=32)
        np.testing.assert_allclose(fitted.matrix, [[-0.025, 0.05, -0.025]], atol=1e-5)
        assert fitted.state_names == ("a", "b") and fitted.metrics["own_distance"] < 1e-9

    def test_return_searches_over_the_ranges(self):
        options = {"episodes": 32, "eval_episodes": 200, "budget": 3_000_000, "memory": "none"}
        fitted = distill.fit(HEATER, lambda x: 0 * x[..., :1] + 0.01, goal="return", **options)
        ours, theirs = (fitted.metrics[who]["return_mean"] for who in ("student", "teacher"))
        assert ours > theirs / 2 and fitted.weights[0, 0] < 0

    def test_the_built_in_rig_is_proved_refined_reported_and_exported(self, cli):
        shared_fit("pendulum_rig", goal="safe", episodes=64, eval_episodes=32).save("c.json")
        assert distill.load("c.json").safety == "proved"
        cli("export", "c.json", "-o", "c.h")
        header = Path("c.h").read_text()
        for words in ("verdict: proved", '"mass" from 0.16 to 0.24', '"torque" by 1 sample'):
            assert words in header
        state = "angle=0.3,rate=0.4,mass=0.24"
        refined = cli("refine", "c.json", "--state", state, "--radius", 0.2, *QUICK, "--json").json
        assert refined["after"]["local_distance"] < refined["before"]["local_distance"]
        assert refined["safety"] == "proved"
        cli("report", "c.json", "--episodes", 16)
        page = Path("report.html").read_text()
        for words in ("Design review", "phase margin", "at mass=0.16", "settled error"):
            assert words in page

    @pytest.mark.slow
    def test_several_laws_are_fitted_and_proved(self):
        more = "parameters.b = [0.9, 1.1]\nactions.u = {limits = [-9, 9], delay = 1}\n"
        rig = scalar_rig(
            "0.9 * x + b * u", more + 'sensors.y = {reads = "x", noise = 0.01}', 2, 2.2
        )

        def bent(x):
            return -0.2 * x - 0.3 * (x - 0.5).clip(min=0)

        one, two = (
            distill.fit(rig, bent, goal="safe", regions=count, episodes=64) for count in (1, 2)
        )
        assert one.safety == two.safety == "proved" and len(two.laws) == 2
        assert two.metrics["own_distance"] < 0.1 * one.metrics["own_distance"]

    def test_a_slow_loop_is_proved_over_its_ranges_by_leaps(self):
        more = "parameters.b = [0.8, 1.2]\nactions.u = {limits = [-9, 9], delay = 1}"
        law = controller_for(scalar_rig("x + b * u", more, 1, 1.05), [[-1e-4, 0]])
        assert distill.certify(law).verdict == "proved"

    def test_a_trained_teacher_is_one_of_the_observations(self):
        distill.train(HEATER, output="t.safetensors", algo="nes", iterations=1, population=4)
        assert distill.load_teacher("t.safetensors", HEATER)(np.zeros((5, 3))).shape == (5, 1)

    def test_a_log_of_the_sensors_cannot_be_shown_to_the_teacher(self):
        distill.evaluate(controller_for(str(HEATER), LAW), episodes=5, trajectories="t.csv")
        np.testing.assert_allclose(distill.fit(HEATER, data="t.csv").matrix, LAW, atol=1e-4)
        with pytest.raises(DistillError, match="holds its sensors"):
            distill.fit(HEATER, teacher, data="t.csv")

    @pytest.mark.parametrize("horizon", [40, 400])
    def test_one_printed_command_replays_a_counterexample(self, horizon, cli, monkeypatch):
        """It fails only under the worst signals. Their long courses go through a pipe."""
        text = TEXT.replace("<= 0.4", "<= 0.25").replace("[10, inf]", f"[{horizon / 2}, inf]")
        rig = write("rig.toml", text.replace("horizon = 40", f"horizon = {horizon}"))
        controller_for(rig, [[-0.5, 0, 0]]).save("c.json")
        found = cli("certify", "c.json", "--json", status=1)
        failure = found.json["failure"]
        assert failure["parameters"].keys() == {"loss"} and "loss = 0." in found.json["reason"]
        *first, command = cli("certify", "c.json", status=1).out.splitlines()[-1].split(" | ")
        assert bool(first) == (horizon == 400)
        monkeypatch.setattr(sys, "stdin", io.StringIO(found.out))
        replayed = cli(*shlex.split(command)[1:], "--json").json["student"]
        assert replayed["safe_rate"] == 0
        keys = "state", "parameters", "disturbance", "sensor_error", "horizon"
        again = distill.evaluate("c.json", **{key: failure[key] for key in keys})
        assert again.student.return_mean == replayed["return_mean"]


def scalar_rig(dynamics, more, start=0.0, bound=1.0):
    state = f'dynamics = "{dynamics}", initial = [{-start}, {start}], safe = [{-bound}, {bound}]'
    return write("r.toml", f"horizon = 30\nstates.x = {{{state}}}\n{more}")


class TestFalsify:
    def test_it_finds_the_parameters_at_which_the_network_fails(self, cli):
        more = "parameters = {a = [0, 1], b = [0, 1]}\nactions.u.limits = [-1, 1]"
        rig = scalar_rig("0.5 * x + u + a * b", more, bound=1.05)
        found = distill.falsify(rig, lambda x: -0.4 * x, violations=2).violations
        assert len(found) == 2
        for each in found:
            assert each["parameters"]["a"] * each["parameters"]["b"] > 0.945
            keys = {key: each[key] for key in ("state", "parameters", "reset_seed")}
            assert distill.evaluate(rig, teacher=lambda x: -0.4 * x, **keys).teacher.safe_rate == 0

    def test_and_a_disturbance_that_no_random_one_comes_near(self):
        """x' = −0.9 x + d reaches 10 only if d alternates."""
        rig = scalar_rig("u + d", "disturbances.d = [-1, 1]\nactions.u.limits = [-99, 99]", 0, 9)
        (found,) = distill.falsify(rig, lambda x: -0.9 * x, violations=1, rollouts=60).violations
        keys = {key: found[key] for key in ("state", "disturbance")}
        assert distill.evaluate(rig, teacher=lambda x: -0.9 * x, **keys).teacher.safe_rate == 0

    def test_its_file_takes_the_reset_seeds_to_other_commands(self, cli):
        """Only a rare run of disturbances fails."""
        rig = scalar_rig("u + d", "disturbances.d = [-1, 1]\nactions.u.limits = [-9, 9]", 0.1, 1.8)
        write("half.csv", "0.5,0\n")
        cli("falsify", rig, "--teacher", "half.csv", "-o", "bad.csv", "--violations", 3, status=1)
        ran = distill.evaluate(rig, teacher="half.csv", state="bad.csv")
        assert (
            ran.teacher.safe_rate == 0 < distill.evaluate(rig, teacher="half.csv").teacher.safe_rate
        )

    def test_its_file_takes_the_parameters_to_other_commands(self, cli):
        text = load_plant(Path(distill.core.bundled.ENVS / "pendulum_rig.toml")).text
        rig = write("r.toml", text.replace("[0.16, 0.24]", "[0.16, 0.9]"))
        flags = "--teacher", distill.core.bundled.ENVS / "pendulum_rig.safetensors"
        out = cli("falsify", rig, *flags, "-o", "bad.csv", "--violations", 3, status=1).out
        assert out.count(" at mass = 0.") == 3
        printed = shlex.split(out[out.rindex("--state") :])
        assert cli("evaluate", rig, *flags, *printed, "--json").json["teacher"]["safe_rate"] == 0
        assert (
            cli("evaluate", rig, *flags, "--state", "bad.csv", "--json").json["teacher"][
                "safe_rate"
            ]
            == 0
        )


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("parameters = {a = [0.5, 3.5], b = [0.99, 1.01]}", "the range of a, from 0.5 to 3.5"),
        (
            "parameters = {a = [1, 1.1], b = 1}\ndisturbances.w = [-2, 2]",
            "the range of w, from -2 to 2",
        ),
        ("parameters = {a = 2.1, b = 1}\nactions.u.delay = 1", "the delay"),
        (
            'parameters = {a = [1, 1.1], b = 1}\nrequirements = [{holds = "x >= 2", by = 9}]',
            "the requirement x >= 2 by 9 steps, even with nothing uncertain",
        ),
    ],
)
def test_where_no_law_is_found_it_says_what_is_in_the_way(more, expected, cli):
    """Under u = k x, no k holds a range of a that is wider than 2, or a late a above 2."""
    rig = scalar_rig(
        "a * x + b * u" + " + w" * (".w" in more), f"actions.u.limits = [-9, 9]\n{more}", 0.1
    )
    options = {"goal": "safe", "margin": 0, "episodes": 16, "eval_episodes": 16, "memory": "none"}
    fitted = distill.fit(rig, lambda x: -1.05 * x, **options)
    assert fitted.safety == "unsafe" and expected in fitted.metrics["obstacles"]
    assert not any("range of b" in each for each in fitted.metrics["obstacles"])


@pytest.mark.slow
def test_the_double_integrator_passes_its_judge_and_is_proved(data, monkeypatch):
    monkeypatch.syspath_prepend(data.parent)
    judge, path = (
        runpy.run_path(str(data.parent / "judge_rigs.py")),
        data / "rigs/double_integrator.toml",
    )
    fitted = distill.fit(path, path.with_suffix(".onnx"), goal="safe", margin=0, output="c.json")
    assert judge["judge"](path, judge["Law"](json.loads(Path("c.json").read_text())), 0)["met"]
    assert fitted.safety == "proved" and fitted.metrics["until"] is None
