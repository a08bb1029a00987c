"""No command loses a file, or grows without a limit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import distill
from tests.helpers import FIXTURES, QUICK, write


@pytest.mark.parametrize(
    "command",
    [
        "evaluate c.json --trajectories c.json",
        "evaluate c.json --trajectories link",
        "evaluate c.json --trajectories t.onnx",
        "evaluate c.json --trajectories p.toml",
        "evaluate c.json --state s.csv --trajectories s.csv",
        "export c.json -o c.json",
        "export c.json -o t.onnx",
        "export m.csv --env pendulum -o ./m.csv",
        "falsify p.toml --teacher t.onnx -o t.onnx",
        "export m.csv --env mine:make -o mine.py",
        "train p.toml -o p.toml",
        "fit pendulum --config k.json -o k.json",
        "refine c.json --state 0,0 --config k.json -o k.json",
    ],
)
def test_no_output_replaces_an_input(command, refused):
    shutil.copy(FIXTURES / "plant_format1.toml", "p.toml")
    shutil.copy(FIXTURES / "teacher_format1.safetensors", "t.onnx")
    with pytest.warns(distill.DistillWarning, match="trained on"):
        distill.fit("p.toml", "t.onnx", output="c.json", episodes=2, eval_episodes=2, horizon=5)
    for name, text in {"s.csv": "0,0", "m.csv": "1,2,3", "k.json": "{}", "mine.py": ""}.items():
        write(name, text)
    Path("link").symlink_to("c.json")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    refused(*command.split(), naming="is an input here")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_refine_may_replace_its_controller_and_a_private_file_stays_private(cli, pendulum):
    pendulum.chmod(0o640)
    cli("refine", pendulum, "--state", "0.1,0", "-o", pendulum, *QUICK)
    assert "before" in json.loads(pendulum.read_text())["metrics"]
    assert pendulum.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "command",
    [
        "fit pendulum --episodes",
        "fit pendulum --episodes 2 --eval-episodes",
        "evaluate pendulum.json --horizon 200 --episodes",
    ],
)
def test_more_episodes_than_can_be_kept_are_refused(command, refused, pendulum):
    refused(*command.split(), 1_000_000, naming=["limit of 2 GiB", "fewer episodes"])


@pytest.mark.slow
def test_a_report_does_without_figures_that_are_missing(cli):
    write("log.csv", "".join(f"{i},{i % 3},{i % 5}\n" for i in range(20)))
    cli("fit", "--data", "log.csv")
    stored = json.loads(Path("controller.json").read_text())
    del stored["metrics"]["rows"]
    write("controller.json", json.dumps(stored | {"history": [{"distance": "far"}, 3]}))
    cli("report", "controller.json")
    assert "Coefficients" in Path("report.html").read_text("utf-8")


def test_a_newer_format_is_refused_by_its_number(refused):
    refused("certify", write("c.json", '{"format": 99, "regions": []}'), naming="format 99")


def test_a_reader_that_has_gone_gives_the_shells_usual_status():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "distill", "envs"], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
