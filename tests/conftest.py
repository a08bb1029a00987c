"""The product is imported late, as the process that only hands out the tests has no use for it."""

import gc
import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=150, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# Tests run side by side, and idle threads spin. The libraries read these as they load.
os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector need not walk through the imported libraries again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def _shared_work(pytestconfig, tmp_path_factory, worker_id):
    """All test processes share their fits for one run, and their kernels from run to run."""
    own = tmp_path_factory.getbasetemp()
    os.environ["SHARED_FITS"] = str(own if worker_id == "master" else own.parent)
    os.environ["DISTILL_CACHE"] = str(pytestconfig.cache.mkdir("kernels"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data():
    from tests.helpers import DATA

    if not DATA.is_dir():
        pytest.skip("the third-party files in ../shared/data are not here")
    return DATA


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} in JSON"))


@pytest.fixture
def cli(capfd):
    from distill.commands.main import main

    def run(*args, status=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        ran = Ran(stop.value.code or 0, *capfd.readouterr())
        assert status is None or ran.status == status, ran
        return ran

    return run


@pytest.fixture
def refused(cli):
    """Bad input: exit status 2, nothing on stdout, and one line that holds each of `naming`."""

    def run(*args, naming=()):
        ran = cli(*args, "--quiet", status=2)
        lines = [line for line in ran.err.splitlines() if not line.startswith("Warning: ")]
        assert not ran.out and len(lines) == 1 and lines[0].startswith("Error: "), ran
        for words in [naming] if isinstance(naming, str) else naming:
            assert words in lines[0]
        return lines[0]

    return run


@pytest.fixture
def pendulum():
    """A fitted controller, saved in the working folder. Commands keep to its short horizon."""
    from tests.helpers import shared_fit

    fitted = shared_fit("pendulum", episodes=128, eval_episodes=50, horizon=40, device="cpu")
    fitted.save("pendulum.json")
    return Path("pendulum.json")
