"""No claim of safety that a simulation of its own, or a later command, would contradict."""

import itertools
import json
import shlex
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import distill
from distill import DistillWarning
from distill.verification import timescales
from distill.verification.falsifier import falsify, rollouts_for
from distill.verification.verdicts import Proved, Refuted, safety_of
from distill.verification.verify import verify
from tests.helpers import QUICK, controller_for, linear_toml, write
from tests.proving import loop_of

SMALL = {"episodes": 32, "eval_episodes": 8}


def toml(top="", limit=20, **states):
    """Each state is (dynamics, initial, safe or None, disturbance). A dt is one Euler step."""
    lines = [top, *['stepping = "euler"'] * bool(top)]
    for name, (dynamics, initial, safe, *noise) in states.items():
        lines += [f"[states.{name}]", f'dynamics = "{dynamics}"', f"initial = {initial}"]
        lines += [f"safe = {safe}"] * bool(safe) + [f"disturbance = {w}" for w in noise]
    return "\n".join([*lines, f"[actions.u]\nlimits = [{-limit}, {limit}]\n"])


def law_on(text, *matrix):
    return controller_for(write("p.toml", text), [matrix])


def replays(law, failure):
    options = {key: failure[key] for key in ("state", "reset_seed", "gain", "disturbance")}
    run = distill.evaluate(law, horizon=failure["step"], **options).student
    return run.safe_rate == 0 and run.length_mean == failure["step"]


NEAR, BOX = [-0.1, 0.1], [-1, 1]
WIND = toml("dt = 0.01", 1.06, x=("u", NEAR, BOX, 1.0))
DRIFT = toml("dt = 0.0001", 5, x=("0.5 * sin(x) + u", NEAR, BOX))
PENDULUM = toml("dt = 0.01", 15, a=("r", NEAR, BOX), r=("10 * sin(a) + u", NEAR, BOX))


@pytest.mark.parametrize("start", [[1, 2], [1e11, 2e11]])
@pytest.mark.parametrize("far", [1e12, 1e300, np.inf])
@pytest.mark.parametrize(("rest", "verdict"), [(-20, "refuted"), (-1e-6, "refuted"), (0, "proved")])
def test_a_bounds_tolerance_does_not_depend_on_the_other_bound(rest, verdict, far, start):
    law = law_on(toml(x=("0.5 * x + u", start, [0, far])), 0, rest / 2)
    assert distill.certify(law).verdict == verdict
    assert distill.evaluate(law, episodes=2).student.safe_rate == (verdict == "proved")


def test_a_safe_law_is_found_under_a_far_bound():
    write("p.toml", toml(x=("0.5 * x + u", [1, 2], [0, 1e12])))
    fitted = distill.fit("p.toml", lambda x: 0 * x - 10, goal="safe", **SMALL)
    assert fitted.safety == "proved" and fitted([0.0]) >= -1e-9


def test_rounding_at_a_far_equilibrium_hides_no_failure():
    states = {
        "x": ("0.999 * x + y + u", [0, 0], [0, np.inf]),
        "y": ("0.999 * y + z", [-0.01, -0.01], None),
        "z": ("0.999 * z + 1e6", [0, 0], None),
    }
    assert distill.certify(law_on(toml(**states), 0, 0, 0, 0)).failure["step"] == 1


def test_a_state_that_float32_cannot_resolve_loses_the_claim():
    box = [1e6 - 0.02, 1e6 + 0.02]
    law = law_on(toml("dt = 0.01", x=("u", [1e6, 1e6], box, 0.05)), -4, 4e6)
    with pytest.raises(distill.DistillError, match="not in float32"):
        distill.export(replace(law, safety="proved"), "c.h", precision="float")


class TestDisturbances:
    @pytest.mark.slow
    def test_a_long_one_is_replayed_through_a_pipe(self, cli):
        law_on(toml(x=("u - 0.999 * x", [0, 0], BOX, 0.00125)), 0, 0).save("c.json")
        command = cli("certify", "c.json", status=1).out.splitlines()[-1]
        command = command.replace("distill", f"{sys.executable} -m distill") + " --json"
        printed = subprocess.run(command, shell=True, capture_output=True).stdout
        assert len(command) < 1000 and json.loads(printed)["student"]["safe_rate"] == 0

    def test_a_steady_one_is_found_and_the_printed_command_replays_it(self, cli):
        law_on(WIND, -0.3, 0).save("c.json")
        result = distill.certify("c.json")
        # x = 1/0.3 − (1/0.3 − 0.1) · 0.997ᵗ passes 1 at t = 108.6.
        assert (result.verdict, result.failure["step"]) == ("refuted", 109)
        assert abs(float(result.failure["disturbance"])) == 1
        command = shlex.split(cli("certify", "c.json", status=1).out.splitlines()[-1])
        assert cli(*command[1:], "--json").json["student"]["length_mean"] == 109

    @pytest.mark.slow
    def test_fit_holds_against_it(self):
        teacher = write("t.csv", "-0.3,0")
        fitted = distill.fit(write("p.toml", WIND), teacher, goal="safe", **SMALL)
        assert fitted.safety == "proved"
        assert 0.95 * fitted([1.0]) <= -1 + 1e-9 and 0.95 * fitted([-1.0]) >= 1 - 1e-9

    @pytest.mark.parametrize("spring", ["x", pytest.param("sin(x)", marks=pytest.mark.slow)])
    def test_one_that_only_resonance_makes_dangerous(self, spring):
        law = law_on(
            toml("dt = 0.01", x=("v", NEAR, BOX), v=(f"u - 4 * {spring}", NEAR, None, 0.5)),
            0,
            -0.2,
            0,
        )
        steady = distill.evaluate(law, disturbance=0.5, horizon=3000, episodes=8).student
        failure = distill.certify(law).failure
        assert steady.safe_rate == 1 and ";" in failure["disturbance"] and replays(law, failure)

    def test_evaluate_takes_a_schedule_in_the_files_units(self, refused):
        law_on(WIND, 0, 0).save("c.json")
        distill.evaluate(
            "c.json", state=[0], disturbance="2; 2:-1", horizon=3, trajectories="t.csv"
        )
        states = np.genfromtxt("t.csv", delimiter=",", skip_header=1)[:, 2]
        np.testing.assert_allclose(states, [0, 0.02, 0.04, 0.03])
        for text in ("1,2", "3:1", "1;5:1;4:1", "nan", "much"):
            refused(
                "evaluate",
                "c.json",
                "--disturbance",
                text,
                naming="one value for each signal (disturbance of x)",
            )
        refused("evaluate", "pendulum", "--disturbance", 1, naming="pendulum has no disturbance")


class TestTimeScales:
    @pytest.mark.slow
    def test_a_slow_drift_is_followed_until_it_leaves(self):
        assert distill.certify(law_on(DRIFT, -0.1, 0)).failure["step"] == 60_374

    @pytest.mark.slow
    def test_and_fit_stops_it(self):
        fitted = distill.fit(write("p.toml", DRIFT), lambda x: -0.1 * x, goal="safe", **SMALL)
        inward = [-x * (0.5 * np.sin(x) + 0.95 * fitted([x]).item()) for x in (-1, 1)]
        assert fitted.safety != "unsafe" and min(inward) >= 0

    @pytest.mark.slow
    @pytest.mark.parametrize("dynamics", ["1e-9 * sin(x) + u", "1e-9 + 1e-30 * sin(x) + u"])
    def test_a_loop_too_slow_to_follow_gets_no_claim(self, dynamics, monkeypatch):
        monkeypatch.setattr(timescales, "MOST_STEPS", 160_000)
        verdict = verify(loop_of(toml("dt = 0.1", x=(dynamics, NEAR, BOX))), device="cpu")
        assert not verdict.sampled and "too slow" in verdict.reason

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("text", "matrix"),
        [
            (toml("dt = 0.01", 1, x=("u", NEAR, BOX, 1.003)), [-5, 0]),
            (
                toml("dt = 0.01", 1, x=("u + load", NEAR, BOX), load=("0.004", [0, 0], None)),
                [-1, -1, 0],
            ),
            (
                toml("dt = 0.01", x=("u + 1e-5 * t^2 * x", NEAR, BOX, 0.01), t=("1", [0, 0], None)),
                [-1, 0, 0],
            ),
            (
                toml(
                    "dt = 0.01",
                    x=("u + 0.003 * z + sin(x) / 99", NEAR, BOX),
                    z=("1", [0, 0], [-1e12, 1e12]),
                ),
                [-1, 0, 0],
            ),
            (
                toml("dt = 0.0001", x=("v", NEAR, BOX), v=("u - sin(x)", NEAR, None, 0.25)),
                [0, -0.1, 0],
            ),
        ],
        ids=["saturated", "ramp", "wear", "far bound", "slow resonance"],
    )
    def test_failures_that_start_late(self, text, matrix):
        assert distill.certify(law_on(text, *matrix)).failure["step"] > 20_000

    def test_a_check_ends_with_the_first_failure(self):
        loop = loop_of(toml("dt = 0.1", x=("0.6 * sin(x) + u", NEAR, BOX)))
        rollouts = rollouts_for(loop, torch.device("cpu"))
        trial = falsify(loop, rollouts, np.random.default_rng(0))
        assert 40 < trial.fails_at.min() < 50
        assert trial.steps == loop.plant.interface.horizon


class TestWhatAVerdictLeavesOut:
    def test_a_proof_about_euler_steps_that_the_continuous_plant_breaks(self):
        text = toml("dt = 0.1", 100, x=("v", NEAR, BOX), v=("u", NEAR, [-5, 5]))
        with pytest.warns(DistillWarning, match=r"continuous plant.*step 7\b"):
            result = distill.certify(law_on(text, -150, -22, 0))
        assert result.verdict == "proved" and "Euler steps of 0.1 s" in result.reason
        with warnings.catch_warnings(action="error"):
            assert distill.certify(law_on(text, -4, -4, 0)).verdict == "proved"

    @pytest.mark.slow
    def test_the_same_on_a_nonlinear_plant(self):
        text = toml("dt = 0.1", 100, x=("v", NEAR, BOX), v=("u + 0.01 * sin(x)", NEAR, [-5, 5]))
        with pytest.warns(DistillWarning, match="continuous plant"):
            assert distill.certify(law_on(text, -150, -22, 0)).verdict == "proved"

    @pytest.mark.slow
    def test_a_state_with_no_bound_that_overflows(self):
        law = law_on(toml(x=("1.1 * x + u", NEAR, BOX), y=("1.1 * y + x", NEAR, None)), -0.5, 0, 0)
        with pytest.warns(DistillWarning, match="^y has no bound"):
            assert distill.certify(law).failure["bound"] == "y is finite"

    def test_no_bound_at_all(self, cli):
        law_on(linear_toml([[0.5]], [[1]]), 0, 0).save("c.json")
        ran = cli("certify", "c.json", "--json", status=1)
        assert ran.json["verdict"] == "unknown" and "Warning: No state" in ran.err
        ran = cli("fit", "p.toml", "--teacher", write("t.csv", "0,0"), "--goal", "safe", *QUICK)
        assert "nothing to prove" in ran.err and "proved" not in ran.out

    @pytest.mark.slow
    @pytest.mark.parametrize("angle", [0.3, 0.7])
    def test_a_modulus_of_one_is_marginal_everywhere(self, angle, cli):
        c, s = np.cos(angle), np.sin(angle)
        write("p.toml", linear_toml([[c, -s], [s, c]], [[0], [1]], safe=5))
        fitted = cli("fit", "p.toml", "--teacher", write("t.csv", "0,0,0"), *QUICK)
        checked, result = (
            cli("certify", "controller.json", status=None),
            distill.certify("controller.json"),
        )
        assert "is marginal" in fitted.out and "(marginal)" in checked.out
        assert "unstable" not in fitted.out + checked.out + result.reason
        assert result.gain_margin is result.delay_margin is None


def beside_the_pendulum(rate):
    """One more state. If it stands still, no set shrinks into itself, and there is no proof."""
    return f'{PENDULUM}[states.k]\ndynamics = "{rate}"\ninitial = {NEAR}\nsafe = {BOX}\n'


@pytest.mark.parametrize(
    ("safety", "plant"),
    [("proved", beside_the_pendulum("-k")), ("sampled", beside_the_pendulum("0"))],
    ids=["proved", "sampled"],
)
class TestStoredClaims:
    @pytest.fixture
    def claimed(self, safety, plant):
        return replace(law_on(plant, -30, -15, 0, 0), safety=safety)

    def test_one_that_holds_is_repeated(self, claimed, safety, cli):
        claimed.save("c.json")
        ran = cli("export", "c.json")
        assert f"safety: {safety}" in ran.out and "Warning" not in ran.err

    @pytest.mark.parametrize(
        ("change", "naming"),
        [
            ({"weights": np.array([[-5.0, -15, 0]])}, "no longer holds"),
            ({"dt": 0.5}, "its dt"),
            ({"env": {}}, "without its plant"),
            ({"settings": {"margin": 0.9}}, "no longer holds"),
        ],
    )
    def test_an_edit_drops_it(self, claimed, change, naming):
        with pytest.warns(DistillWarning) as said:
            distill.export(replace(claimed, **change), "c.h")
        assert naming in str(said[-1].message) and "safety: unchecked" in Path("c.h").read_text()

    @pytest.mark.slow
    def test_a_report_on_another_plant_drops_it(self, claimed, plant, safety):
        distill.report(claimed, "r.html", episodes=2)
        assert f"Safety: {safety}" in Path("r.html").read_text("utf-8")
        with pytest.warns(DistillWarning, match="no longer holds"):
            heavier = write("q.toml", plant.replace("10 *", "90 *"))
            distill.report(claimed, "r.html", env=heavier, episodes=2)
        assert "Safety:" not in Path("r.html").read_text("utf-8")


def random_case(rng, bend):
    """Two states, whose bounds may be near, far or absent, on time scales up to 10,000 steps."""
    dt, wind = rng.choice([0.1, 0.01, 1e-4]), rng.choice([0, 1, 2]) * rng.random()
    sides = [rng.choice([rng.uniform(0.3, 2), 1e12, np.inf], p=[0.6, 0.2, 0.2]) for _ in range(4)]
    low, high, limit = -np.array(sides[:2]), np.array(sides[2:]), rng.choice([0.8, 50])
    low[0] = max(low[0], -2)
    safe = [[float(a), float(b)] for a, b in zip(low, high, strict=True)]
    text = toml(
        f"dt = {dt}", limit, x=("v", NEAR, safe[0]), v=(f"{bend} * sin(x) + u", NEAR, safe[1], wind)
    )
    matrix = [-rng.uniform(0.2, 3), -rng.uniform(0.3, 3), rng.choice([0, 0.3]) * rng.normal()]
    return text, matrix, (dt, wind, low, high, limit, bend)


def fail_in_their_own_simulation(cases):
    """From each corner, for 60 s or more, under steady winds and ones that follow a sign."""
    (k_x, k_v, bias), (dt, wind, limit, bend), (low, high) = (
        np.array([pick(*case) for case in cases]).transpose(*order)[..., None]
        for pick, order in (
            (lambda matrix, _: matrix, (1, 0)),
            (lambda _, model: [model[i] for i in (0, 1, 4, 5)], (1, 0)),
            (lambda _, model: model[2:4], (1, 2, 0)),
        )
    )
    x, v, kind = np.transpose(list(itertools.product(NEAR, NEAR, range(6))))
    # A slow plant is stepped more coarsely, so it gets some room.
    h, room, failed = np.maximum(dt, 0.002), np.where(dt < 0.002, 0.02, 1e-9), False
    side, by_v, by_x = 1 - 2 * (kind % 2), kind // 2 == 1, kind // 2 == 2
    with np.errstate(all="ignore"):
        for _ in range(round(60 / h.min())):
            push = side * np.where(by_v, np.sign(v), np.where(by_x, np.sign(x), 1))
            u = np.clip(k_x * x + k_v * v + bias, -limit, limit)
            x, v = x + h * v, v + h * (bend * np.sin(x) + u + wind * push)
            for index, state in enumerate((x, v)):
                failed |= (state < low[index] - room) | (state > high[index] + room)
    return failed.any(1)


@pytest.mark.slow
@pytest.mark.parametrize(("bend", "count"), [(0, 30), (0.5, 20)])
def test_no_claim_is_contradicted_by_a_worst_case_simulation(bend, count):
    rng, verdicts, claimed = np.random.default_rng(count), [], []
    for _ in range(count):
        text, matrix, model = random_case(rng, bend)
        verdict = verify(loop_of(text, matrix), 30_000, device="cpu")
        verdicts.append(type(verdict))
        claimed += [(matrix, model)] * (safety_of(verdict) != "unsafe")
    assert not fail_in_their_own_simulation(claimed).any()
    assert verdicts.count(Proved) >= 4 and verdicts.count(Refuted) >= 4
