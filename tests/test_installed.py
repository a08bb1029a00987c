"""The product as users get it: installed, and driven by the manual's own commands."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.helpers import QUICK, ROOT, write

CLEAN = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
PIP = sys.executable, "-m", "pip"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index", "--quiet"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"env": CLEAN, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from(source):
    run(*PIP, "wheel", *OFFLINE, source)
    (wheel,) = Path().glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    top = {name.partition("/")[0] for name in names}
    assert {name for name in top if not name.endswith(".dist-info")} == {"distill"}
    return wheel, names


@pytest.mark.slow
def test_a_wheel_from_git_holds_the_code_and_the_data():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    code = run("git", "ls-tree", "-r", "--name-only", "HEAD", "distill", cwd=ROOT).split()
    data = [path.relative_to(ROOT) for path in (*ROOT.glob("envs/*.*"), ROOT / "configs.json")]
    wanted = {*code, *(f"distill/data/{path.as_posix()}" for path in data)}
    assert code and wanted <= set(wheel_from(f"git+{ROOT.as_uri()}")[1])


@pytest.mark.slow
def test_it_runs_beside_someone_elses_envs_and_cli(tmp_path):
    venv.create("venv", symlinks=True)
    python, (packages,) = tmp_path / "venv/bin/python", tmp_path.glob("venv/lib/*/site-packages")
    write(packages / "dependencies.pth", sysconfig.get_path("purelib"))
    flags = *OFFLINE, "--ignore-installed", "--no-compile"
    run(python, "-m", "pip", "install", *flags, wheel_from(ROOT)[0])
    Path("work/envs").mkdir(parents=True)
    for name in ("envs/__init__.py", "cli.py", "envs/cartpole.toml", "configs.json"):
        write(f"work/{name}", "raise SystemExit('not ours')")
    fitted = run(tmp_path / "venv/bin/distill", "fit", "cartpole", *map(str, QUICK), cwd="work")
    assert "force = clip(" in fitted
    where = run(python, "-c", "from distill.core import bundled; print(bundled.ENVS)", cwd="work")
    assert where.strip() == str(packages / "distill/data/envs")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/walkthrough.md",
        "docs/rigs.md",
        "docs/python.md",
        "docs/synthify.md",
        "docs/shield.md",
        "docs/deploying.md",
    ],
)
@pytest.mark.slow
def test_the_manuals_commands_work(page, cli):
    """Every `sh` and `python` block, in order, and in this process to save loading torch for each.

    `.ci/run` itself runs the lines that set up.
    """
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), {"__name__": "__main__"})
            continue
        for part in re.split(r"(?m)^(distill .*)", re.sub(r"(?m)^(make|source|pip) .*", "", code)):
            if part.startswith("distill "):
                cli(*shlex.split(part, comments=True)[1:])
            else:
                run("bash", "-ec", part)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name} links to {link}"
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
