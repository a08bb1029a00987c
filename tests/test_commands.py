import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import distill
from distill.commands.main import commands
from tests.helpers import FIXTURES, QUICK, ROOT, controller_for, python, shared_fit, write
from tests.tf_checkpoint import write_ddpg_checkpoint

BRIEF = (*QUICK, "--horizon", 20)


def test_help_export_and_a_proof_do_not_import_torch(pendulum):
    controller_for("pendulum", [[-30, -15, 0]]).save("safe.json")
    code = """
import sys
from distill.commands.main import main
for args in ("--help", "fit --help", "envs", "export pendulum.json",
             "certify safe.json --margin 0.05",
             *(f"export pendulum.json -o c.{e}" for e in "csv npy json mat py onnx".split()),
             "export pendulum.json -o c.h --precision float"):
    try:
        main(args.split())
    except SystemExit as stop:
        assert not stop.code, args
print("torch" in sys.modules)
"""
    assert python(code).endswith("False\n")


@pytest.mark.parametrize("name", commands.commands)
def test_every_flag_is_in_the_help_and_the_manual(name, cli):
    shown, manual = cli(name, "--help").out, (ROOT / "docs" / "commands.md").read_text()
    flags = [
        flag for p in commands.commands[name].params for flag in p.opts if flag.startswith("--")
    ]
    assert flags and [flag for flag in flags if flag not in shown or f"`{flag}" not in manual] == []


def test_the_summary_and_its_streams(cli):
    ran = cli("fit", "cartpole", *BRIEF)
    for words in (
        "force = clip(",
        "*angle",
        "least squares",
        "R²",
        "teacher",
        "controller",
        "100.0%",
    ):
        assert words in ran.out
    assert "collecting" in ran.err and "collecting" not in ran.out
    assert not cli("fit", "pendulum", "--quiet", "-o", "other.json", *BRIEF).err


def test_a_terminal_gets_a_bar_with_the_time_left_and_a_log_gets_lines(cli, monkeypatch):
    command = (
        "fit",
        "pendulum",
        "--optimizer",
        "nes",
        "--iterations",
        1000,
        "--population",
        4,
        *BRIEF,
    )
    logged = cli(*command).err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert re.search(r"\rmatch +\d+%.*/1,000 \[[\d:]+, [\d:]+ left\], distance", cli(*command).err)
    assert "match 1/1,000, distance" in logged and "\r" not in logged


def test_every_summary_names_its_teacher(cli):
    write("configs.json", '{"pendulum": {"model_path": "mine.pt"}}')
    fitted = cli("fit", "pendulum", *BRIEF)
    assert "only with --config" in fitted.err
    for ran in (
        fitted,
        cli("refine", "controller.json", "--state", "0,0", *QUICK),
        cli("evaluate", "controller.json", "--episodes", 2),
        cli("falsify", "pendulum", "--rollouts", 2),
    ):
        assert "Teacher: the bundled pendulum.safetensors" in ran.out


@pytest.mark.parametrize(("edge", "warned"), [(0.35, False), (0.2, True)])
def test_initial_conditions_get_a_warning_where_they_differ(edge, warned, cli):
    write("k.json", json.dumps({"pendulum": {"initial_conditions": [[-edge, edge]] * 2}}))
    said = cli("evaluate", "pendulum", "--config", "k.json", "--episodes", 2, "--horizon", 2).err
    assert (
        ("Warning: k.json: initial_conditions" in said) == ("initial_conditions" in said) == warned
    )


def test_a_forgotten_flag_is_suggested(cli):
    assert "leave out -o" in cli("export", "c.json", "c.h", status=2).err


@pytest.mark.parametrize("goal", ["match", "safe"])
@pytest.mark.slow
def test_the_bundled_cartpole_controller_keeps_the_pole_up_when_distilled(goal):
    fitted = shared_fit("cartpole", goal=goal)
    assert distill.evaluate(fitted, horizon=2000, episodes=200).student.safe_rate == 1


def test_json_has_the_promised_keys(cli):
    performance = {"return_mean", "return_std", "return_min", "length_mean", "safe_rate"}
    fitted = cli("fit", "pendulum", "--json", *BRIEF).json
    assert {"policy_distance", "device", "least_squares_distance", "env_steps", "seconds"} <= set(
        fitted
    )
    assert performance <= set(fitted["teacher"]) & set(fitted["student"])
    verdict = cli("certify", "controller.json", "--json", status=None).json
    assert {"verdict", "spectral_radius", "equilibrium", "counterexample"} <= set(verdict)
    assert len(cli("envs", "--json").json) == 18


@pytest.mark.parametrize(
    ("args", "naming"),
    [
        ("fit pendulum -o no/c.json", "does not exist"),
        ("fit pendulum -o c.csv", "distill export"),
        ("fit pendulum --report r.docx", ".html"),
        ("fit pendulum --population 7", "even"),
        ("fit pendulum --sigma nan", "sigma"),
        ("fit pendulum --seed -1", "seed"),
        ("fit pendulum --optimizer lstsq --goal safe", "lstsq"),
        ("fit pendulum --optimizer cem --adam", "option of the es"),
        ("fit pendulum --features angel", "'angle'"),
        ("fit pendulum --names a", "2 different names"),
        ("fit pendulum --budget 5", "less than one episode"),
        ("fit pendulum --teacher nothing.pt", "does not exist"),
        ("fit", "--data"),
        ("refine pendulum.json", "--state"),
        ("refine pendulum.json --state 1,2,3", "angle, angular_velocity"),
        ("refine pendulum.json --state 0,0 --weight 2", "weight"),
        ("evaluate pendulum.json --env cartpole", "2 states"),
        ("evaluate pendulum.json --noise 1,2,3", "--noise"),
        ("evaluate pendulum --teacher pendulum.json", "linear controller"),
        ("evaluate missing.json", "does not exist"),
        ("export pendulum.json -o c.xlsx", ".csv"),
        ("train pendulum -o no/t.safetensors", "does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(args, naming, refused, pendulum):
    refused(*args.split(), naming=naming)
    assert list(Path().iterdir()) == [pendulum]


@pytest.mark.skipif(
    sys.platform != "linux", reason="needs a folder that not even root can write to"
)
def test_a_read_only_folder_is_refused_before_the_work(cli):
    assert "collecting" not in cli("fit", "pendulum", "-o", "/proc/c.json", status=2).err


class TestOneShot:
    @pytest.mark.slow
    def test_the_launcher_prints_cartpoles_matrix(self, monkeypatch, capfd):
        monkeypatch.setattr(sys, "argv", ["cli.py"])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(ROOT / "cli.py"), run_name="__main__")
        assert not stop.value.code
        np.testing.assert_allclose(
            np.loadtxt(capfd.readouterr().out.splitlines(), delimiter=","),
            shared_fit("cartpole", goal="match").matrix[0],
            rtol=1e-4,
        )
        assert not list(Path().iterdir())

    @pytest.mark.slow
    def test_a_config_of_the_published_form_with_retraining(self, cli):
        shutil.copy(FIXTURES / "configs_format1.json", "configs.json")
        shutil.copy(FIXTURES / "teacher_format1.safetensors", ".")
        write("pendulum.safetensors", "precious")
        ran = cli("--env", "pendulum", "--do_eval", "--test_episodes", 7)
        successes, failures = map(int, re.search(r"Success: (\d+)  Fail: (\d+)", ran.out).groups())
        assert successes + failures == 7 and ran.err.count("own boxes") == 1
        assert (
            cli("--do_retrain", "--env=pendulum").out.splitlines()[-1] != ran.out.splitlines()[-1]
        )
        assert Path("pendulum.safetensors").read_text() == "precious"
        assert distill.load_teacher("pendulum-2.safetensors").has_critic

    def test_model_path_may_be_a_tensorflow_prefix(self, cli):
        Path("chkp").mkdir()
        write_ddpg_checkpoint("chkp/model.chkp", 2, (8,), 1, (6, 5))
        write("configs.json", '{"pendulum": {"model_path": "chkp/model.chkp", "max_episodes": 0}}')
        matrix = np.loadtxt(cli("--env", "pendulum").out.splitlines(), delimiter=",")
        np.testing.assert_array_equal(matrix, distill.fit("pendulum", "chkp/model.chkp").matrix[0])
