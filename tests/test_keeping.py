"""No command loses a file, or grows without a limit."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import distill
from distill.training.evolve import train_nes
from distill.training.train import TRAINERS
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


@pytest.mark.parametrize(
    "command",
    ["export log.json -o", "compare log.json log.json -o", "evaluate log.json --trajectories"],
)
@pytest.mark.parametrize("since", ["nothing", "grown", "moved", "refined"])
def test_the_log_that_a_controller_came_from_is_kept(command, since, cli, refused):
    Path("runs").mkdir()
    log = Path(write("runs/log.csv", "".join(f"{i % 3},{i % 4},{i % 5}\n" for i in range(20))))
    cli("fit", "pendulum", "--data", log, "-o", "log.json")
    if since == "grown":
        log.write_text(log.read_text() + "1,2,3\n")
    elif since == "moved":
        log = log.rename("log.csv")
    elif since == "refined":
        cli("refine", "log.json", "--state", "0.1,0", "-o", "log.json", *QUICK)
    before = log.read_bytes()
    refused(*command.split(), log, naming="is an input here")
    assert log.read_bytes() == before


def test_the_default_output_replaces_only_a_fit_of_the_same_thing(cli, refused):
    small = "--episodes", 2, "--eval-episodes", 2, "--horizon", 5
    for _ in range(2):
        cli("fit", "pendulum", *small)
    for name in ("a.csv", "b.csv"):
        write(name, "".join(f"{i % 3},{i % 4}\n" for i in range(20)))
    refused("fit", "cartpole", *small, naming="-o")
    refused("fit", "--data", "a.csv", naming="-o")
    assert distill.load("controller.json").env["name"] == "pendulum"
    cli("fit", "--data", "a.csv", "-o", "controller.json")
    cli("fit", "--data", "a.csv")
    refused("fit", "--data", "b.csv", naming="-o")
    write("controller.json", '{"my": "notes"}')
    refused("fit", "pendulum", *small, naming="-o")


def test_training_keeps_the_old_teacher_until_the_new_one_is_finished(cli, monkeypatch):
    def interrupted(*arguments):
        yield next(train_nes(*arguments))
        raise KeyboardInterrupt

    old = Path(write("t.safetensors", "the old teacher"))
    command = "train", "pendulum", "--algo", "nes", "--iterations", 1, "--population", 2, "-o", old
    with monkeypatch.context() as patch:
        patch.setitem(TRAINERS, "nes", interrupted)
        assert "t.unfinished.safetensors" in cli(*command, status=130).err
    assert old.read_text() == "the old teacher"
    cli(*command)
    assert sorted(map(str, Path().iterdir())) == ["t.safetensors", "t.unfinished.safetensors"]
    assert all(distill.load_teacher(path) for path in Path().iterdir())


def test_a_write_protected_output_is_kept(pendulum, refused):
    output = Path(write("law.csv", "mine"))
    output.chmod(0o444)
    refused("export", pendulum, "-o", output, naming="write-protected")
    assert output.read_text() == "mine"


@pytest.mark.parametrize("module", ["gymnasium", "click", "torch"])
def test_ctrl_c_while_a_library_loads_leaves_no_traceback(module):
    """A stand-in for that library interrupts the process as it is imported."""
    write(f"{module}.py", "import signal\nsignal.raise_signal(signal.SIGINT)")
    ran = subprocess.run(
        [sys.executable, "-m", "distill", "fit", "pendulum"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (ran.returncode, ran.stderr) == (130, "Interrupted.\n")


@pytest.mark.parametrize(
    "command",
    [
        "train pendulum -o other.json",
        "train cartpole",
        "evaluate pendulum --trajectories other.json",
        "export refined.json -o pendulum.json",
    ],
)
def test_no_output_replaces_another_kind_of_file_or_a_refined_law(command, pendulum, refused):
    shutil.copy(pendulum, "other.json")
    shutil.copy(FIXTURES / "teacher_format1.safetensors", "teacher.safetensors")
    distill.refine(pendulum, "0.1,0", output="refined.json", episodes=2, eval_episodes=2)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    refused(*command.split(), naming="here")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
