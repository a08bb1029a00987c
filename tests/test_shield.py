"""A shield in use: its guard in every form, its file, and the commands that take it."""

import json
import runpy
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import distill
from distill import DistillError
from distill.laws.memory import Memory
from distill.laws.shield import Shield
from tests.helpers import FIXTURES, controller_for, linear_toml, scheduled_for, write

CART = linear_toml(
    [[1, 0.2], [0, 1]], [[0], [0.2]], initial=0.2, safe=1, limit=3, disturbance=0.002
)
LATE = 'horizon = 80\n[states.x]\ndynamics = "x + 0.2 * v"\ninitial = [-0.2, 0.2]\nsafe = [-1, 1]\n'
LATE += '[states.v]\ndynamics = "v + 0.2 * u"\ninitial = [-0.05, 0.05]\n'
LATE += '[actions.u]\nlimits = [-3, 3]\ndelay = 1\n[sensors]\ny = { reads = "x", noise = 0.001 }\n'
LATE += '[[requirements]]\nholds = "abs(x) <= 0.1"\nduring = [60, inf]\n'
RATE = Memory(("last",), np.array([[1.0, 0, 0, 0]]), np.array([[1.0, 0]]))


def make(kind):
    """Its teacher keeps pushing, and so leaves the safe box by itself."""
    plant = write("plant.toml", LATE if kind == "memory" else CART)
    law = controller_for(plant, [[-1, -1.5, 0]] if kind != "memory" else [[0, 0]])
    if kind == "memory":
        law = replace(law, weights=np.array([[-5.5, 5.0]]), memory=RATE)
    if kind == "regions":
        law = scheduled_for(plant, [[[1, 0, -0.5], [-1.1, -1.5, 0.05]], [[0, 0, 0], [-1, -1.5, 0]]])
    write("pushing.csv", "0,0,0.5")
    return distill.shield(law, teacher="pushing.csv", output="shielded.json", episodes=20)


@pytest.fixture(params=["plain", "memory", "regions"])
def shielded(request):
    return make(request.param)


@pytest.fixture
def plain():
    return make("plain")


def hostile(law, count=400):
    """Readings on both sides of the rows, and proposals of which some have no value."""
    rng = np.random.default_rng(0)
    readings = rng.uniform(-1.1, 1.1, (count, len(law.state_names)))
    readings = readings.cumsum(0) / 30 if law.memory else readings
    proposals = rng.normal(size=(count, 1)) * 10.0 ** rng.integers(-2, 2, (count, 1))
    proposals[:40:10, 0] = np.nan, np.inf, -np.inf, 1e30
    return readings, proposals


def along(guard, readings, proposals, with_memory):
    actions, memory = [], None
    for y, proposed in zip(readings, proposals, strict=True):
        u, memory = guard(y, proposed, memory) if with_memory else (guard(y, proposed), None)
        actions.append(u)
    return np.array(actions)


class TestGuard:
    def test_its_three_rules(self):
        """The law is u = −x, and an action passes where x + u ≤ 1 and x ≤ 2."""
        law = controller_for(write("p.toml", linear_toml([[1]], [[1]], limit=4)), [[-1, 0]])
        law = replace(law, shield=Shield(np.array([[-1.0, -1, 1], [-1, 0, 2]])))
        readings = [[0.5], [0.5], [0.5], [3], [0.5], [0.5], [0.5]]
        proposals = [[0.25], [3], [-9], [-3.5], [np.nan], [np.inf], [-np.inf]]
        assert law.guard(readings, proposals).ravel().tolist() == [
            0.25,
            0.5,
            -4,
            -3,
            -0.5,
            -0.5,
            -0.5,
        ]
        assert law.passes(readings, proposals).tolist() == [True, False, True, *[False] * 4]
        assert law.guard([0.5], 3).tolist() == [0.5]

    def test_the_memory_takes_the_action_that_is_applied(self):
        law = controller_for(write("p.toml", linear_toml([[1]], [[1]], limit=4)), [[-1, 0]])
        memory = Memory(("sent",), np.array([[0.0, 0, 1, 0]]), np.zeros((1, 2)))
        shield = Shield(np.array([[0.0, 0, -1, 1]]))
        law = replace(law, weights=np.array([[-1.0, 0]]), memory=memory, shield=shield)
        assert [each.tolist() for each in law.guard([0.5], [3])] == [[1], [1]]

    def test_a_proposal_that_overflows_a_row_gets_the_laws_action(self):
        text = linear_toml([[0.5]], [[-2, 1, 1]], limit=np.inf)
        rows = np.array([[0, 2, -1, -1, 0.4], [0, 0, -1e-3, 0, 1]])
        law = replace(controller_for(write("p.toml", text), np.zeros((3, 2))), shield=Shield(rows))
        distill.export(law, "law.py")
        distill.export(law, "law.h")
        proposed = [1e308, 1.5e308, 1.5e308]
        assert not law.guard([0], proposed).any()
        assert not runpy.run_path("law.py")["guard"]([0], proposed).any()
        source = '#include "law.h"\nint main(void) { double x[1] = {0}, u[3] = {1e308, 1.5e308, '
        source += "1.5e308}; return !law_guard(x, u, u) || u[0] || u[1] || u[2]; }"
        subprocess.run(["gcc", write("main.c", source), "-o", "main"], check=True)
        assert subprocess.run("./main").returncode == 0

    def test_a_networks_tensor_gives_a_tensor(self, plain):
        import torch

        applied = plain.guard([0.5, 0.5], torch.tensor([3.0], requires_grad=True))
        assert applied.numpy() == plain.guard([0.5, 0.5], [3]) < 3

    def test_misuse_is_named(self, plain):
        with pytest.raises(DistillError, match="proposal of shape"):
            plain.guard([0, 0], [1, 2])
        with pytest.raises(DistillError, match="no shield"):
            replace(plain, shield=None).guard([0, 0], [1])

    def test_the_python_module_gives_the_same(self, shielded):
        distill.export(shielded, "law.py")
        module, cases = runpy.run_path("law.py"), (*hostile(shielded), bool(shielded.memory))
        np.testing.assert_allclose(along(module["guard"], *cases), along(shielded.guard, *cases))
        assert module["SAFETY"] == "proved" and "shield must keep" in module["CLAIM"]

    @pytest.mark.parametrize(
        ("compiler", "precision"), [("gcc -std=c99", "double"), ("g++ -x c++", "float")]
    )
    def test_compiled_c_gives_the_same(self, shielded, compiler, precision):
        distill.export(shielded, "law.h", precision=precision)
        call, first = "law_guard(x, u, u)", ""
        if shielded.memory:
            call, first = (
                "law_guard(&m, x, u, u)",
                "static law_memory m; if (!step) law_reset(&m, x);",
            )
        source = f"""#include <stdio.h>
            #include "law.h"
            int main(void) {{
              law_real x[LAW_STATES] = {{0}}, u[1]; double value; int step, j, stepped_in;
              for (step = 0; scanf("%lf", &value) == 1; ++step) {{
                u[0] = (law_real)value;
                for (j = 0; j < LAW_STATES && scanf("%lf", &value) == 1; ++j)
                  x[j] = (law_real)value;
                {{ {first} stepped_in = {call}; }}
                printf("%.17g %d\\n", (double)u[0], stepped_in);
              }}
              return 0;
            }}"""
        flags = f"-Wall -Wextra -pedantic -Werror -O2 {write('main.c', source)} -o main"
        subprocess.run(f"{compiler} {flags}".split(), check=True)
        readings, proposals = hostile(shielded)
        text = " ".join(map(repr, np.hstack([proposals, readings]).ravel().tolist()))
        printed = subprocess.run("./main", input=text, text=True, capture_output=True).stdout
        actions, stepped_in = np.loadtxt(printed.splitlines()).T
        expected = along(shielded.guard, readings, proposals, bool(shielded.memory))[:, 0]
        np.testing.assert_allclose(actions, expected, atol=1e-4 if precision == "float" else 1e-12)
        changed = ~np.isfinite(proposals[:, 0]) | (expected != proposals[:, 0].clip(-3, 3))
        assert (stepped_in == changed).all() and 0.05 < changed.mean() < 0.95
        assert "safety: proved" in Path("law.h").read_text()


class TestFiles:
    def test_format_3_with_a_shield_opens_whole(self):
        law = distill.load(FIXTURES / "controller_format3_shield.json")
        assert law.shield.rows.tolist() == [[1, 0, 0.5], [-1, 0, 0.5], [0, 1, 0.2], [0, -1, 0.2]]
        assert law.guard([0.1], [5]).tolist() == pytest.approx([0.2])
        assert distill.certify(law).verdict == "proved"

    @pytest.mark.parametrize("suffix", [".csv", ".npy", ".mat", ".json"])
    def test_data_exports_hold_its_rows_and_open_again(self, shielded, suffix):
        distill.export(shielded, f"law{suffix}")
        distill.export(f"law{suffix}", "again.json", env="plant.toml")
        again = distill.load("again.json")
        assert np.array_equal(again.shield.rows, shielded.shield.rows)
        assert np.array_equal(again.matrix, shielded.matrix)

    def test_a_csv_that_has_lost_its_rows_is_refused(self, plain, refused):
        distill.export(plain, "law.csv")
        kept = (
            line for line in Path("law.csv").read_text().splitlines() if "shield row" not in line
        )
        refused(
            "export", write("cut.csv", "\n".join(kept)), "--env", "plant.toml", naming="shield row"
        )

    def test_onnx_holds_its_rows(self, plain):
        import onnx

        distill.export(plain, "law.onnx")
        metadata = {each.key: each.value for each in onnx.load("law.onnx").metadata_props}
        np.testing.assert_allclose(json.loads(metadata["shield rows"]), plain.shield.rows, 1e-6)

    @pytest.mark.parametrize("rows", [[], [[1, 2, 3]], [[1, 2, 3, None]], [[1, 2, 3, 4], [1]]])
    def test_faulty_rows_are_named(self, plain, rows, refused):
        file = json.loads(Path("shielded.json").read_text()) | {"shield": {"rows": rows}}
        refused("certify", write("bad.json", json.dumps(file)), naming="shield.rows")


class TestCommands:
    def test_each_shows_all_three_side_by_side(self, shielded, cli):
        found = cli("evaluate", "shielded.json", "--episodes", 20, "--json").json
        assert found["teacher"]["length_mean"] < 20 < found["shielded"]["length_mean"]
        assert found["shielded"]["length_mean"] == found["student"]["length_mean"]
        assert (
            found["shielded"]["interventions"]
            == shielded.metrics["shielded"]["interventions"]
            > 0.5
        )
        table = cli("compare", "shielded.json", "--episodes", 20, "-o", "table.csv").out
        assert "teacher behind shielded.json" in table and "interventions" in table
        last = Path("table.csv").read_text().splitlines()[-1].split(",")
        assert float(last[-1]) == found["shielded"]["interventions"]

    def test_the_report_draws_where_it_steps_in(self, plain, cli):
        cli("report", "shielded.json", "--episodes", 8)
        page = Path("report.html").read_text()
        assert "Where the shield steps in" in page and "shield must keep" in page

    def test_the_claim_says_what_it_cannot_keep_and_falsify_finds_just_that(self, cli):
        make("memory")
        claim = cli("certify", "shielded.json", "--json").json["claim"]["shield"]
        assert claim["keeps"] == ["-1 <= x <= 1"] and "abs(x) <= 0.1" in claim["cannot_keep"][0]
        found = cli("falsify", "shielded.json", "--violations", 2, "--json", status=1).json
        assert all("abs(x) <= 0.1" in each["bound"] for each in found["violations"])

    def test_falsify_finds_nothing_behind_it_and_plenty_without(self, plain, cli, refused):
        assert "behind the shield" in cli("falsify", "shielded.json", "--rollouts", 30).out
        cli("falsify", "plant.toml", "--teacher", "pushing.csv", "--rollouts", 30, status=1)
        replace(plain, shield=None).save("bare.json")
        refused("falsify", "bare.json", naming="no shield")

    @pytest.mark.parametrize("kind", ["plain", "memory"])
    def test_edited_rows_are_refuted_with_a_replay_and_lose_the_claim(self, kind, cli):
        law = make(kind)
        rows = law.shield.rows * np.append(np.ones(law.shield.rows.shape[1] - 1), 6)
        replace(law, shield=Shield(rows)).save("edited.json")
        printed = cli("certify", "edited.json", status=1).out
        assert "what its shield lets pass breaks" in printed
        replay = shlex.split(printed.splitlines()[-1])[1:]
        assert cli(*replay, "--json").json["shielded"]["safe_rate"] == 0
        exported = cli("export", "edited.json")
        assert "safety: unchecked" in exported.out and "no longer holds" in exported.err

    def test_rows_on_a_law_that_is_only_sampled_have_no_claim(self, cli):
        """A rotation never comes to rest."""
        text = linear_toml([[0.6, -0.8], [0.8, 0.6]], [[0], [1]], initial=0.1, safe=1)
        law = replace(controller_for(write("p.toml", text), [[0, 0, 0]]), safety="sampled")
        law.save("law.json")
        assert "safety: sampled" in cli("export", "law.json").out
        replace(law, shield=Shield(np.eye(4)[-1:])).save("law.json")
        assert "safety: unchecked" in cli("export", "law.json").out

    def test_rows_that_pass_everything_are_refuted(self, shielded):
        rows = np.eye(shielded.shield.rows.shape[1])[-1:]
        assert distill.certify(replace(shielded, shield=Shield(rows))).failure["proposals"]

    def test_its_default_name_does_not_replace_another_plants_file(self, plain, refused, pendulum):
        pendulum.rename("shielded.shielded.json")
        refused("shield", "shielded.json", naming="another plant")

    def test_refine_makes_it_anew(self, plain, cli):
        write("gentle.csv", "-0.6,-1.1,0")
        flags = (
            "--state",
            "0.2,0.2",
            "--teacher",
            "gentle.csv",
            "--episodes",
            16,
            "--eval-episodes",
            8,
        )
        cli("refine", "shielded.json", *flags, "-o", "refined.json")
        refined = distill.load("refined.json")
        assert not np.allclose(refined.matrix, plain.matrix)
        assert refined.shield.rows.tolist() != plain.shield.rows.tolist()
        assert distill.certify(refined, margin=0.05).claim.shield
        assert distill.certify(refined, margin=0.05).verdict == "proved"

    def test_it_may_replace_its_controller_and_no_other_input(self, plain, cli, refused):
        assert "interventions" in cli("shield", "shielded.json", "-o", "shielded.json").out
        shutil.copy("plant.toml", "plant.json")
        refused(
            "shield", "shielded.json", "--env", "plant.json", "-o", "plant.json", naming="input"
        )

    @pytest.mark.parametrize(
        ("text", "matrix", "naming"),
        [
            (CART, [[1, 1, 0]], "needs a proved law"),
            (linear_toml([[0.5]], [[1]]), [[0, 0]], "nothing that a shield could keep"),
            (
                linear_toml([[0]], [[1]], initial=0, safe=1e-9, limit=1e9) + "delay = 1",
                [[0, 0]],
                "least",
            ),
        ],
    )
    def test_where_there_is_none_it_says_why_and_writes_nothing(
        self, text, matrix, naming, refused
    ):
        controller_for(write("p.toml", text), matrix).save("law.json")
        refused("shield", "law.json", naming=naming)
        assert not Path("law.shielded.json").exists()


def explore(env, steps):
    """The share of its episodes in which a random learner breaks a bound."""
    env.action_space.seed(0)
    env.reset(seed=0)
    ends = []
    for _ in range(steps):
        *_, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            ends.append(terminated)
            env.reset()
    return np.mean(ends)


class TestWrapper:
    @pytest.mark.slow
    def test_a_random_learner_breaks_no_bound_in_100_000_steps(self, plain):
        env = gym.make("distill/plant-v0", path="plant.toml")
        assert explore(env, 2000) > 0.8
        assert explore(distill.ShieldWrapper(env, "shielded.json"), 100_000) == 0

    def test_it_reads_the_sensors_and_carries_the_memory(self):
        law = make("memory")
        env = distill.ShieldWrapper(gym.make("distill/plant-v0", path="plant.toml"), law)
        for seed in (0, 1):
            (observation, info), memory = env.reset(seed=seed), None
            for _ in range(80):
                u, memory = law.guard(info["sensors"], [3], memory)
                observation, _, terminated, _, info = env.step([3])
                assert info["intervened"] and info["applied_action"] == u and not terminated
            assert observation.shape == (2,)
        env.unwrapped.state = [-0.2, 0]
        first = law.guard(env.unwrapped.readings, [3])[0]
        assert env.step([3])[-1]["applied_action"] == first

    @pytest.mark.parametrize(
        "wrap",
        [gym.wrappers.NormalizeObservation, lambda env: gym.wrappers.RescaleAction(env, -1, 1)],
    )
    def test_other_units_beneath_it_are_refused_and_work_around_it(self, plain, wrap):
        env = gym.make("distill/plant-v0", path="plant.toml")
        with pytest.raises(DistillError, match="Put ShieldWrapper on first"):
            distill.ShieldWrapper(wrap(env), plain)
        assert explore(wrap(distill.ShieldWrapper(env, plain)), 300) == 0

    def test_a_proof_that_does_not_hold_for_this_plant_or_these_rows_is_refused(self, plain):
        write("late.toml", CART + "delay = 2")
        opened = replace(plain, shield=Shield(np.array([[0.0, 0, 0, 1]])))
        for path, law in (("late.toml", plain), ("plant.toml", opened)):
            with pytest.raises(DistillError, match="not proved on"):
                distill.ShieldWrapper(gym.make("distill/plant-v0", path=path), law)
        with pytest.warns(distill.DistillWarning, match="not proved"):
            env = gym.make("distill/plant-v0", path="plant.toml")
            distill.ShieldWrapper(env, replace(opened, safety="unchecked"))

    def test_another_environment_is_refused(self, plain):
        with pytest.raises(DistillError, match="environment takes"):
            distill.ShieldWrapper(gym.make("MountainCarContinuous-v0"), plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["self_driving", "double_integrator"])
def test_third_party_networks_pass_the_judge_behind_it(name, data, monkeypatch):
    monkeypatch.syspath_prepend(data.parent)
    plant, teacher, margin = name, data / f"ddpg/{name}.safetensors", 0.05
    if not teacher.exists():
        plant, teacher, margin = str(data / f"rigs/{name}.toml"), data / f"rigs/{name}.onnx", 0
    law = distill.fit(plant, teacher, goal="safe", margin=margin, episodes=256, eval_episodes=8)
    distill.shield(law, output="shielded.json", episodes=8)
    judge = runpy.run_path(str(data.parent / "judge_shield.py"))["judge"]
    assert judge(plant, json.loads(Path("shielded.json").read_text()), 0)["met"]
