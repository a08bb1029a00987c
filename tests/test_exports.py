import csv
import html
import importlib.util
import json
import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import matplotlib
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scipy.io import loadmat, savemat

import distill
from distill import DistillError, LinearController
from distill.core.spaces import Actions, Interface
from distill.laws.controller import with_law
from distill.laws.law import Law
from distill.readers.matrices import read_matrix
from distill.reporting import pages
from tests.helpers import FIXTURES, QUICK, controller_for, linear_toml, write

RNG = np.random.default_rng(0)
NAMES = ('a,=cmd|"x"!A1', "*/ ??/\n#error\\", "θ 😀'''\"\"\"", "=1+1;@x\t%s{0}")
BOX = LinearController(
    RNG.normal(size=(3, 4)) * [1, 1e-50, 3, 1 / 3],
    RNG.normal(size=3),
    Actions.box([-1, -np.inf, 0.1], [2, 0.5, np.inf]),
    NAMES,
    NAMES[:3],
    dt=0.01,
)
CHOICE = replace(BOX, action=Actions.choices(3, start=-1), dt=None)
STATES = RNG.normal(size=(1000, 4))
both_kinds = pytest.mark.parametrize("law", [BOX, CHOICE], ids=["box", "discrete"])
BLOCKS = RNG.normal(size=(5, 4, 5))
BLOCKS[:, 0, :4] = 3 * np.eye(4)[[0, 1, 2, 1, 3]] + BLOCKS[:, 0, :4] / 3
BLOCKS[[1, 3], 0] = [0, 4, 0, 0, 0]  # a tie that no rounding breaks, wherever region 1 leads
SEVERAL = [with_law(own, Law.of_blocks(BLOCKS, own.action)) for own in (BOX, CHOICE)]
every_kind = pytest.mark.parametrize(
    "law", [BOX, CHOICE, *SEVERAL], ids=["box", "discrete", "scheduled", "scheduled-discrete"]
)


def test_the_law_is_the_formula_for_arrays_tensors_and_populations():
    expected = np.clip(STATES @ BOX.weights.T + BOX.bias, BOX.action.low, BOX.action.high)
    assert (expected == BOX.action.low).any() and (expected == BOX.action.high).any()
    np.testing.assert_array_equal(BOX(STATES), expected)
    np.testing.assert_allclose(BOX(torch.tensor(STATES)), expected)
    many = replace(
        BOX, weights=np.stack([0 * BOX.weights, BOX.weights]), bias=np.stack([BOX.bias] * 2)
    )
    np.testing.assert_allclose(many(STATES)[1], expected)
    with pytest.raises(DistillError, match="takes 4 states"):
        BOX([1, 2])


C_MAIN = """
#include <stdio.h>
#include "2 law.h"
#include "2 law.h"
int main(void) {
    const char *names[] = CONTROLLER_2_LAW_STATE_NAMES;
    controller_2_law_real x[CONTROLLER_2_LAW_STATES], u[CONTROLLER_2_LAW_ACTIONS] = {0};
    double a, b, c, d;
    fprintf(stderr, "%s|%s|%s|%s", names[0], names[1], names[2], names[3]);
    while (scanf("%lf %lf %lf %lf", &a, &b, &c, &d) == 4) {
        x[0] = a; x[1] = b; x[2] = c; x[3] = d;
        CALL;
        printf("%.17g %.17g %.17g\\n", (double)u[0], (double)u[1], (double)u[2]);
    }
    return 0;
}
"""


@every_kind
@pytest.mark.parametrize("precision", ["float", "double"])
@pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["g++", "-x", "c++"]])
def test_the_header_compiles_cleanly_and_gives_the_same_actions(law, precision, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"{compiler[0]} is not installed")
    distill.export(law, "2 law.h", precision=precision)
    call = "u[0] = controller_2_law_act(x)" if law.action.discrete else "controller_2_law_act(x, u)"
    write("main.c", C_MAIN.replace("CALL", call))
    subprocess.run(
        [*compiler, "-Wall", "-Wextra", "-Werror", "-pedantic", "main.c", "-o", "main"], check=True
    )
    typed = "\n".join(" ".join(map(repr, row)) for row in STATES.tolist())
    ran = subprocess.run(["./main"], input=typed, capture_output=True, encoding="utf-8", check=True)
    actions = np.loadtxt(ran.stdout.splitlines())
    tolerance = 1e-5 if precision == "float" else 1e-14
    np.testing.assert_allclose(
        actions[:, 0] if law.action.discrete else actions, law(STATES), atol=tolerance
    )
    assert ran.stderr == "|".join(NAMES) and "#include" not in Path("2 law.h").read_text()


@every_kind
def test_onnx_gives_the_same_actions(law):
    distill.export(law, "c.onnx")
    onnx.checker.check_model("c.onnx", full_check=True)
    session = onnxruntime.InferenceSession("c.onnx")
    np.testing.assert_allclose(
        session.run(None, {"state": STATES.astype("f4")})[0], law(STATES), atol=1e-5
    )
    names = session.get_modelmeta().custom_metadata_map["states"]
    assert tuple(json.loads("[" + names.replace('" "', '","') + "]")) == NAMES


@every_kind
def test_the_python_module_gives_the_same_actions(law):
    distill.export(law, "law.py")
    spec = importlib.util.spec_from_file_location("law", "law.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    rounding = 1e-14 * (law in SEVERAL)  # they sum in another order
    np.testing.assert_allclose(module.act(STATES), law(STATES), rtol=0, atol=rounding)
    np.testing.assert_allclose(module.act(STATES[0].tolist()), law(STATES)[0])
    assert (NAMES, law.dt) == (module.STATE_NAMES, module.DT)


@both_kinds
def test_data_exports_lose_no_digit(law):
    for name in ("c.csv", "c.npy", "c.mat", "c.json"):
        distill.export(law, name)
    interface = Interface("test", NAMES, NAMES[:3], law.action)
    mat, again = loadmat("c.mat"), LinearController.load("c.json")
    theirs = [np.loadtxt("c.csv", delimiter=","), np.load("c.npy"), np.hstack([mat["W"], mat["b"]])]
    for matrix in (
        *theirs,
        again.matrix,
        *(read_matrix(Path(f"c.{e}"), interface).values for e in ("csv", "npy", "mat")),
    ):
        np.testing.assert_array_equal(matrix, law.matrix)
    np.testing.assert_array_equal(again(STATES), law(STATES))
    np.testing.assert_array_equal(mat["u_max"][:, 0], law.action.high)
    assert again.state_names == NAMES and mat["state_names"][0, 0].item() == NAMES[0]
    assert all(
        "W x + b" in text
        for text in (
            Path("c.csv").read_text(),
            Path("c.json").read_text(),
            mat["convention"].item(),
        )
    )


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_name_becomes_a_spreadsheet_formula(delimiter):
    distill.export(BOX, "c.csv")
    law = replace(controller_for("cartpole", np.zeros((1, 5))), state_names=NAMES)
    distill.evaluate(law, episodes=1, horizon=2, trajectories="t.csv")
    for name in ("c.csv", "t.csv"):
        with Path(name).open(encoding="utf-8", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not any(cell.startswith(("=", "@", "+")) for cell in cells)


def test_an_edited_controller_is_not_exported_as_proved(cli):
    replace(controller_for("pendulum", [[30, 15, 0]]), safety="proved").save("c.json")
    ran = cli("export", "c.json")
    assert "no longer holds" in ran.err and "safety: unchecked" in ran.out


def test_a_plant_whose_states_were_reordered_is_refused(cli, refused):
    text = linear_toml([[1, 0.1], [0, 1]], [[0], [1]], safe=9)
    controller_for(write("p.toml", text), [[-1, -1, 0]]).save("c.json")
    assert "has changed" not in cli("certify", "c.json").err
    write("p.toml", text.replace("x0", "x2").replace("x1", "x0").replace("x2", "x1"))
    refused("certify", "c.json", naming="same order")
    refused("certify", "c.json", "--env", "p.toml", naming="same order")


def test_a_plant_file_is_used_as_it_stands_and_its_copy_only_once_it_is_gone(cli):
    text = linear_toml([[1.5]], [[1]], safe=2)
    replace(controller_for(write("p.toml", text), [[-1, 0]]), safety="proved").save("c.json")
    write("p.toml", text.replace("1.5", "2.5"))
    ran = cli("certify", "c.json", status=1)
    assert ran.out.startswith("Refuted") and "p.toml has changed" in ran.err
    assert "safety: unchecked" in cli("export", "c.json").out
    assert distill.evaluate("c.json", episodes=4).student.safe_rate == 0
    Path("p.toml").unlink()
    assert cli("certify", "c.json").out.startswith("Proved")
    assert "safety: proved" in cli("export", "c.json").out
    assert distill.evaluate("c.json", episodes=4).student.safe_rate == 1


@pytest.mark.parametrize("name", ["c.csv", "c.mat"])
def test_an_export_that_is_read_back_keeps_its_own_limits(name):
    """Within ±2 the law holds x, and within ±0.1 it does not."""
    plant = write("p.toml", linear_toml([[1.5]], [[1]], safe=2))
    law = controller_for(plant, [[-1, 0]])
    distill.export(law, name)
    assert distill.certify(name, env=plant).verdict == "proved"
    distill.export(replace(law, action=Actions.box([-0.1], [0.1])), name)
    assert distill.certify(name, env=plant).verdict == "refuted"


class TestClaim:
    """This proof has an end, so a bare `proved` would promise too much."""

    FACTS = (
        ("verdict", "proved"),
        ("proved until", "3 s"),
        ("requires", "(abs(level) < 0.2) from 1 to 3 s"),
        ("time", "for the first 3 s"),
        ("time model", "continuous: every instant with samples 0.5 s apart"),
        ("start", "level from -1 to 1"),
        ("ranges", "actuator gain from 0.9 to 1.1"),
        ("signals", "disturbance of level from -0.01 to 0.01"),
        ("arithmetic", "real numbers: the rounding of deployed code is not covered"),
    )

    @pytest.fixture
    def tank(self):
        text = (FIXTURES / "plant_format3.toml").read_text().replace("safe = [-2, 2]", "")
        law = controller_for(write("p.toml", text), [[-0.5, 0]])
        replace(law, safety="proved", settings={"margin": 0.1}).save("tank.json")
        return "tank.json"

    @staticmethod
    def text_of(name):
        if name == "c.mat":
            return loadmat(name)["claim"].item()
        if name == "c.py":
            facts = runpy.run_path(name)["CLAIM"]
        elif name == "c.onnx":
            facts = {entry.key: entry.value for entry in onnx.load(name).metadata_props}
        else:
            return Path(name).read_text()
        return "\n".join(f"{key}: {value}" for key, value in facts.items())

    @pytest.mark.parametrize(
        ("name", "precision"),
        [
            *((f"c.{e}", "double") for e in ("csv", "h", "py", "mat", "onnx")),
            ("c.h", "float"),
            ("c.h", "fixed"),
        ],
    )
    def test_every_export_that_holds_text_has_all_of_it(self, name, precision, tank):
        distill.export(tank, name, precision=precision)
        facts, text = dict(self.FACTS), self.text_of(name).replace('"', "")
        if name[2:] in ("h", "py", "onnx"):
            number_type = {"double": "float64", "float": "float32", "fixed": "int32"}[precision]
            number_type = "float32" if name == "c.onnx" else number_type
            facts["arithmetic"] = f"{number_type}: with the rounding of the coefficients"
        assert [key for key, value in facts.items() if f"{key}: {value}" not in text] == []

    def test_certify_the_json_export_and_the_reports_give_the_same(self, tank, cli):
        certified = cli("certify", tank, "--margin", 0.1, "--json").json
        cli("export", tank, "-o", "c.json")
        stored = distill.load("c.json").metrics
        for key in ("verdict", "reason", "claim", "until", "gains"):
            assert stored[key] == certified[key]
        with mock.patch.object(pages, "_render", return_value=b""):
            distill.report(tank, "r.html", episodes=2)
        page = html.unescape(Path("r.html").read_text("utf-8"))
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            distill.report(tank, "r.svg", episodes=2)
        image = " ".join(ElementTree.parse("r.svg").getroot().itertext())
        for text in (cli("certify", tank, "--margin", 0.1).out, page, image):
            shown = " ".join(text.split())
            assert [key for key, value in self.FACTS[2:] if f"{key} {value}" not in shown] == []

    def test_a_stored_claim_is_replaced_where_it_no_longer_holds(self, tank, cli):
        cli("export", tank, "-o", "c.json")
        write("p.toml", Path("p.toml").read_text().replace("0.2", "0.001"))
        assert "no longer holds" in cli("export", "c.json", "-o", "again.json").err
        again = distill.load("again.json")
        assert (again.safety, again.metrics["verdict"]) == ("unchecked", "refuted")


@pytest.mark.parametrize("name", ["m.csv", "m.npy", "m.mat"])
@pytest.mark.slow
def test_a_bare_matrix_comes_back_in(name, cli, refused, pendulum):
    cli("export", pendulum, "-o", name)
    for command in (["certify"], ["evaluate", "--episodes", 5, "--horizon", 20]):
        theirs, ours = (
            cli(*command, c, "--env", "pendulum", "--json", status=None).json
            for c in (pendulum, name)
        )
        assert theirs == ours
    cli("refine", name, "--env", "pendulum", "--state", "0.1 0", *QUICK, "--horizon", 20)
    assert LinearController.load("m.refined.json").env["name"] == "pendulum"
    refused("certify", name, naming="--env")
    refused("certify", name, "--env", "cartpole", naming=["1 × 3", "1 × 5"])


def test_a_gain_is_not_taken_for_weights_in_silence(cli, refused):
    savemat("k.mat", {"K": [[30.0, 15.0]]})
    refused("certify", "k.mat", "--env", "pendulum", naming="W = -K")
    assert "W = -K" in cli("certify", write("k.csv", "-30,-15"), "--env", "pendulum").err


class TestControllerFile:
    def test_format_1_opens_whole(self):
        law = LinearController.load(FIXTURES / "controller_format1.json")
        assert law([0.1, 0.2]).item() == pytest.approx(-19.8 * 0.1 - 6.1 * 0.2 + 0.02)
        assert distill.evaluate(law, episodes=2).policy_distance > 0
        law.save("again.json")
        stored, again = (
            json.loads(p.read_text())
            for p in (FIXTURES / "controller_format1.json", Path("again.json"))
        )
        assert (Path.cwd() / again["teacher"].pop("path")).resolve() == FIXTURES / stored[
            "teacher"
        ].pop("path")
        assert again == stored

    def test_a_folder_can_move_and_the_plant_file_can_go(self, cli, refused):
        Path("a/out").mkdir(parents=True)
        shutil.copy(FIXTURES / "teacher_format1.safetensors", "a/t.safetensors")
        shutil.copy(FIXTURES / "plant_format1.toml", "p.toml")
        flags = "-o", "a/out/c.json", "--horizon", 10, *QUICK
        cli("fit", "p.toml", "--teacher", "a/t.safetensors", *flags)
        Path("p.toml").unlink()
        Path("a").rename("b")
        cli("evaluate", "b/out/c.json", "--episodes", 2)
        Path("b/t.safetensors").rename("t.safetensors")
        refused("evaluate", "b/out/c.json", naming=["moved", "--teacher"])
        torch.save({"weight": torch.ones(1, 2)}, "b/t.safetensors")
        refused("evaluate", "b/out/c.json", naming=["changed", "--teacher"])
        cli("evaluate", "b/out/c.json", "--teacher", "t.safetensors", "--episodes", 2)

    @pytest.mark.parametrize(
        ("change", "naming"),
        [
            ({"format": 4, "novel": 1}, "format 4"),
            ({"weights": [[1, 2], [3]]}, "weights"),
            ({"weights": [[1, float("nan")]]}, "finite"),
            ({"bias": [1, 2]}, "bias: expected 1"),
            ({"action": {"kind": "box", "low": [1], "high": [0]}}, "low is above high"),
            ({"safty": "proved"}, "'safety'"),
            ({"env": {"kind": "plant", "toml": 3}}, "--env"),
        ],
    )
    def test_faults_are_named(self, change, naming, refused, pendulum):
        write("c.json", json.dumps(json.loads(pendulum.read_text()) | change))
        refused("certify", "c.json", naming=naming)

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_saved_on_windows(self, encoding, cli, pendulum):
        Path("c.json").write_bytes(pendulum.read_text().replace("\n", "\r\n").encode(encoding))
        assert cli("export", "c.json").out == cli("export", pendulum).out

    def test_a_failed_write_leaves_the_old_file(self, monkeypatch, pendulum):
        before = pendulum.read_bytes()

        def full_disk(path, content):
            path.touch()
            raise OSError("No space left on device")

        monkeypatch.setattr(Path, "write_bytes", full_disk)
        with pytest.raises(DistillError, match="No space left"):
            BOX.save(pendulum)
        assert pendulum.read_bytes() == before and list(Path().iterdir()) == [pendulum]
