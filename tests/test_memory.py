"""Laws with memory: in files, episodes, kernels, proofs, reports and every export."""

import json
import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import control
import numpy as np
import onnxruntime
import pytest
import torch
from scipy.io import loadmat

import distill
from distill import DistillError
from distill.core.spaces import Actions
from distill.evaluation.formulas import control_law
from distill.laws.controller import controller_of, law_of, with_law
from distill.laws.law import Law
from distill.laws.memory import Memory
from distill.loops.closed_loop import ClosedLoop
from distill.loops.scenarios import Draws
from distill.sim.kernels.cpu import CpuKernel
from distill.sim.kernels.rollouts import Rollouts
from distill.task.sources import env_record, resolve_env
from distill.verification.verdicts import Proved, Refuted
from distill.verification.verify import verify
from tests.helpers import FIXTURES, linear_toml, plant_of, write
from tests.proving import try_proof
from tests.test_kernels import RIG, agree

PID = FIXTURES / "controller_format3.json"
MOTOR = """
dt = 0.02
horizon = 250
parameters = {inertia = [0.009, 0.011], load = [-0.02, 0.02]}
states.speed = {dynamics = "(0.01 * current - 0.1 * speed - load) / inertia", initial = [0, 0.1]}
states.current = {dynamics = "2 * (volts - current)", initial = [0, 0.1], safe = [-24, 24]}
actions.volts.limits = [-24, 24]
sensors.error = {reads = "speed - 1", noise = 0.001}
requirements = [{holds = "abs(speed - 1) <= 0.01", during = [4, inf]}]
"""


def by_hand(file, readings):
    """The actions along readings [T, n], from a controller's JSON."""
    update, start = (np.array(file["memory"][key]) for key in ("update", "start"))
    regions = file.get("regions") or [
        file | {"gate": [0] * len(file["weights"][0]), "gate_bias": 0}
    ]
    memory, actions = start @ [*readings[0], 1], []
    for y in readings:
        x = [*y, *memory]
        law = max(regions, key=lambda region: np.dot(region["gate"], x) + region["gate_bias"])
        u = np.clip(np.dot(law["weights"], x) + law["bias"], *list(file["action"].values())[1:])
        memory = update @ [*x, *u, 1]
        actions.append(u)
    return np.array(actions)


def random_law(regions, n=3, k=2, actions=None, seed=0):
    rng, actions = np.random.default_rng(seed), actions or Actions.box([-1, -0.5], [2, 0.5])
    m = actions.size
    law = Law.of_blocks(rng.normal(size=(regions, 1 + m, n + k + 1)) / 2, actions)
    names = tuple(f"m{index}" for index in range(k))
    update, start = rng.normal(size=(k, n + k + m + 1)) / 5, rng.normal(size=(k, n + 1))
    return law.with_memory(Memory(names, update, start))


@pytest.fixture(params=[1, 3], ids=["one law", "three"])
def saved(request):
    """A controller, some readings, and its actions along them."""
    plant = resolve_env(write("p.toml", linear_toml(np.eye(3) / 2, np.ones((3, 2)))))
    controller_of(random_law(request.param), plant.interface, env=env_record(plant)).save("c.json")
    readings = np.random.default_rng(1).normal(size=(1000, 3))
    actions = by_hand(json.loads(Path("c.json").read_text()), readings)
    assert 0.05 < (np.abs(actions[:, 1]) == 0.5).mean() < 0.95
    return distill.load("c.json"), readings, actions


def stepped(step, readings):
    memory, actions = None, []
    for y in readings:
        u, memory = step(y, memory)
        actions.append(u)
    return np.array(actions)


class TestTheController:
    def test_it_steps_as_its_file_says(self, saved):
        law, readings, actions = saved
        np.testing.assert_allclose(stepped(law.step, readings), actions, atol=1e-12)
        assert json.loads(Path("c.json").read_text())["format"] == 3
        with pytest.raises(DistillError, match=r"law\.step"):
            law(readings)
        with pytest.raises(DistillError, match="2 numbers for each"):
            law.step(readings[0], [0.0])

    def test_predict_carries_the_memory_and_starts_again_with_an_episode(self, saved):
        (law, readings, actions), state = saved, None
        for time in range(20):
            late = max(time - 7, 0)
            both, state = law.predict(readings[[time, late]], state, np.array([0, late == 0]))
            np.testing.assert_allclose(both, actions[[time, late]], atol=1e-12)

    @pytest.mark.parametrize(
        ("change", "naming"),
        [
            ({"update": [[1, 2, 3, 4]] * 2}, "memory.update"),
            ({"start": [[1, 0]]}, "memory.start"),
            ({"names": ["a", "b", "c"]}, "weights on the readings"),
            ({"names": []}, "memory.names"),
        ],
    )
    def test_a_bad_memory_is_named(self, change, naming, refused):
        file = json.loads(PID.read_text())
        file["memory"] |= change
        refused("export", write("c.json", json.dumps(file)), naming=naming)

    def test_arrays_of_another_shape_are_not_taken_for_its_memory(self):
        law = distill.load(PID)
        with pytest.raises(DistillError, match="update and start need the shapes"):
            replace(law, memory=replace(law.memory, update=law.memory.update.T))
        with pytest.raises(DistillError, match="weights needs 1 columns, for error"):
            replace(law, memory=None)

    def test_it_is_printed_as_an_engineer_writes_it(self):
        assert control_law(distill.load(PID)) == [
            "volts = clip(-20*error - 1.2*rate(error) - 40*integral(error) + 1.25, -24, 24)",
            "rate(error) is filtered over 0.1 s.",
            "integral(error) is held back while an action is at its limit.",
        ]
        edited = replace(distill.load(PID), weights=np.array([[-32.0, 12, -30]]))
        assert control_law(edited)[0].endswith("- 30*error_integral + 1.25, -24, 24)")
        assert control_law(edited)[2].startswith("next error_integral = -0.14*error + 0.06*error_f")

    def test_after_ten_seconds_at_its_limit_it_recovers_as_after_one(self):
        law = distill.load(PID)
        after = [stepped(law.step, [[-2.0]] * held + [[0.1]] * 50)[held:] for held in (50, 500)]
        np.testing.assert_allclose(*after, atol=0.01)


class TestExports:
    @pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["g++", "-x", "c++"]])
    @pytest.mark.parametrize("precision", ["float", "double"])
    def test_c(self, saved, precision, compiler):
        if not shutil.which(compiler[0]):
            pytest.skip(f"{compiler[0]} is not installed")
        law, readings, actions = saved
        distill.export(law, "pole.h", precision=precision)
        write("main.c", C_MAIN)
        flags = "-Wall", "-Wextra", "-Werror", "-pedantic"
        subprocess.run([*compiler, *flags, "main.c", "-o", "main"], check=True)
        typed = "\n".join(" ".join(map(repr, row)) for row in readings.tolist() * 2)
        ran = subprocess.run(["./main"], input=typed, capture_output=True, text=True, check=True)
        twice, tolerance = np.vstack([actions] * 2), 1e-5 if precision == "float" else 1e-12
        np.testing.assert_allclose(np.loadtxt(ran.stdout.splitlines()), twice, atol=tolerance)

    def test_python(self, saved):
        law, readings, actions = saved
        distill.export(law, "law.py")
        module = runpy.run_path("law.py")
        for _ in range(2):
            np.testing.assert_allclose(stepped(module["step"], readings), actions, atol=1e-12)
        assert "act" not in module and module["MEMORY_NAMES"] == ("m0", "m1")

    def test_onnx(self, saved):
        law, readings, actions = saved
        distill.export(law, "c.onnx")
        session = onnxruntime.InferenceSession("c.onnx")
        start = np.array(json.loads(session.get_modelmeta().custom_metadata_map["memory start"]))

        def step(y, memory):
            memory = np.float32([start @ [*y, 1]]) if memory is None else memory
            u, memory = session.run(None, {"state": np.float32([y]), "memory": memory})
            return u[0], memory

        for _ in range(2):
            np.testing.assert_allclose(stepped(step, readings), actions, atol=1e-5)

    @pytest.mark.parametrize("suffix", ["csv", "npy", "mat", "json"])
    def test_arrays_open_again(self, saved, suffix):
        law = saved[0]
        if suffix == "npy":
            with pytest.raises(DistillError, match="memory depends on its action limits"):
                distill.export(law, "out.npy")
            assert not Path("out.npy").exists()
            law = replace(law, action=resolve_env("p.toml").interface.actions)
        distill.export(law, f"out.{suffix}")
        distill.export(f"out.{suffix}", "again.json", env="p.toml")
        again = law_of(distill.load("again.json"))
        np.testing.assert_array_equal(again.parameters, law_of(law).parameters)
        assert (again.regions, len(again.memory_names)) == (law_of(law).regions, 2)

    def test_the_state_space_law_closes_the_loop_as_python_control_does(self):
        motor = write("motor.toml", MOTOR)
        distill.export(PID, "c.mat")
        found = loadmat("c.mat")
        plant = control.c2d(control.ss([[-10, 1], [0, -2]], [[0], [2]], [[1, 0]], 0), 0.02)
        ours = distill.closed_loop_system(PID, env=motor).poles()
        for law in (control.ss(*map(found.get, "ABCD"), 0.02), distill.load(PID).state_space()):
            theirs = control.feedback(plant, law, sign=1).poles()
            np.testing.assert_allclose(np.sort_complex(ours), np.sort_complex(theirs), atol=1e-7)


C_MAIN = """
#include <stdio.h>
#include "pole.h"
int main(void) {
    pole_memory m = {{0}};
    pole_real x[POLE_STATES], u[POLE_ACTIONS];
    double a, b, c;
    int time = 0;
    while (scanf("%lf %lf %lf", &a, &b, &c) == 3) {
        x[0] = a; x[1] = b; x[2] = c;
        if (time++ % 1000 == 0) pole_reset(&m, x);
        pole_step(&m, x, u);
        printf("%.17g %.17g\\n", (double)u[0], (double)u[1]);
    }
    return 0;
}
"""


class TestInTheLoop:
    @pytest.mark.parametrize("regions", [1, 2])
    def test_episodes_and_kernels_run_it_as_by_hand(self, regions):
        """Its limits are wider than the plant's, and its memory is told its own actions."""
        law = random_law(regions, n=2, actions=Actions.box([-3], [3]))
        controller_of(law, RIG.interface, env=env_record(RIG)).save("c.json")
        rig = write("rig.toml", RIG.text.replace("safe = [-2, 2]", ""))
        distill.evaluate("c.json", env=rig, reset_seed=4, trajectories="t.csv")
        log = np.genfromtxt("t.csv", delimiter=",", names=True)
        readings = np.column_stack([log["thermometer"], log["weather"]])[:-1]
        actions = by_hand(json.loads(Path("c.json").read_text()), readings)[:, 0]
        np.testing.assert_allclose(log["heat"][:-1], actions.clip(-1, 1), atol=1e-12)
        loop, seeds = ClosedLoop(resolve_env(rig), law), np.array([4])
        rollouts = Rollouts(loop, torch.device("cpu"), torch.float64, "cost")
        cost = rollouts.once(law[None], Draws(loop.starts(seeds), seeds), 19).cost.item()
        assert cost == pytest.approx(-log["reward"][:19].sum())
        assert isinstance(rollouts.kernel, CpuKernel)

    def test_the_fused_kernel_agrees_with_torch(self):
        agree(RIG, CpuKernel, memory=2)

    def test_an_integrator_is_proved_where_no_gain_alone_is(self, cli):
        motor = write("motor.toml", MOTOR)
        found = distill.certify(PID, env=motor)
        assert (found.verdict, found.until) == ("proved", None)
        assert found.named_equilibrium["speed"] == pytest.approx(1)
        assert found.settled_error["speed"] < 0.005
        plain = with_law(
            distill.load(PID), Law.of(np.array([[-20.0, 10]]), Actions.box([-24], [24]))
        )
        assert distill.certify(plain, env=motor).verdict == "refuted"

    def test_its_distance_is_along_its_own_episodes_and_the_report_has_its_bode_plot(self):
        options = {"env": write("motor.toml", MOTOR), "teacher": lambda x: 12 - 2 * x[..., :1]}
        ran = distill.evaluate(PID, episodes=3, trajectories="t.csv", **options)
        log = np.genfromtxt("t.csv", delimiter=",", names=True)
        expected = np.nanmean((log["volts"] - 12 + 2 * log["speed"]) ** 2)
        compared = distill.compare(PID, episodes=3, **options).controllers[0]
        assert (ran.policy_distance, compared.policy_distance) == pytest.approx([expected] * 2)
        distill.report(PID, "r.html", episodes=3, **options)
        assert "Bode plot" in (page := Path("r.html").read_text()) and "integral(error)" in page

    def test_a_report_draws_several_laws_on_their_memory_too(self, saved):
        distill.report(saved[0], "r.html", episodes=3, teacher=lambda x: x[..., :2])
        assert "Bode plot" in Path("r.html").read_text()

    @pytest.mark.parametrize("seed", range(8))
    def test_a_bound_is_proved_just_where_it_holds(self, seed):
        """x' = a x + b u, with noise on y. The memory starts far from zero, from the first y."""
        rng = np.random.default_rng(seed)
        a, noise, share, first = rng.uniform([0.5, 0.01, 0.1, -4], [1, 0.1, 0.5, 4])
        gains = -rng.uniform(0.1, 0.4, 2)
        memory = Memory(("f",), np.array([[share, 1 - share, 0.1, 0]]), np.array([[first, 0]]))

        def peak(b):
            closed = np.array([[a, 0], [share, 1 - share]]) + np.outer([b, 0.1], gains)
            pushed = noise * (np.array([0, share]) + gains[0] * np.array([b, 0.1]))
            start = closed @ [1, first], pushed + noise * first * closed[:, 1]
            row, added, most = np.eye(2)[0], 0, 1.0
            for _ in range(300):
                most = max(most, np.abs(np.dot(start, row)).sum() + added)
                added, row = added + abs(row @ pushed), row @ closed
            return most

        def loop(bound):
            plant = plant_of(f"""
                parameters.b = [0.9, 1.1]
                states.x = {{dynamics = "{a} * x + b * u", initial = [-1, 1]}}
                actions.u.limits = [-99, 99]
                sensors.y = {{reads = "x", noise = {noise}}}
                requirements = [{{holds = "abs(x) <= {float(bound)!r}"}}]
            """)
            law = Law.of(np.append(gains, 0)[None], plant.interface.actions)
            return ClosedLoop(plant, law.with_memory(memory))

        worst = max(map(peak, np.linspace(0.9, 1.1, 21)))
        assert not isinstance(try_proof(loop(0.999 * worst), 30_000), Proved)
        assert isinstance(try_proof(loop(1.1 * worst)), Proved)
        assert isinstance(verify(loop(0.95 * worst)), Refuted)

    def test_a_start_inside_an_invariant_set_is_not_taken_before_its_memory_is_set(self):
        plant = plant_of(linear_toml([[0.5]], [[1]], initial=1e-3, safe=1))
        law = Law.of(np.array([[0, 1.0, 0]]), plant.interface.actions)
        for kick, safe in ((0.9, True), (1.01, False)):
            memory = Memory(("kick",), np.zeros((1, 4)), np.array([[0, kick]]))
            assert isinstance(try_proof(ClosedLoop(plant, law.with_memory(memory))), Proved) == safe
