"""Long searches: workers, Ray, and being interrupted."""

import itertools
import json
import logging
import os
import secrets
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import distill
from distill import DistillError, DistillWarning, LinearController
from distill.core.spaces import Actions
from distill.laws.law import Law
from distill.sim.gym.source import GymSource
from distill.sim.gym.workers.cluster import RayPool
from distill.sim.gym.workers.jobs import Job
from distill.sim.gym.workers.pools import Processes
from tests import toy_envs
from tests.helpers import ROOT, mlp, shared_fit, workers_of, write
from tests.toy_envs import Point, point

ENV = "tests.toy_envs:point"
BUDGET, BRIEF = 30_000, 20_000  # both leave room for a race between searches
FLAGS = [
    "fit",
    ENV,
    "--teacher",
    "t.pt",
    "--goal",
    "return",
    "--budget",
    str(BRIEF),
    "--eval-episodes",
    "4",
]
SETTLED = {"activation": "relu", "squash": "tanh"}  # so that no other reading is tried
FLAGS += ["--activation", "relu", "--squash", "tanh"]
CHILD = os.environ | {"PYTHONPATH": str(ROOT)}


@pytest.fixture(autouse=True)
def _teacher(_in_an_empty_folder):
    torch.save(mlp(3, 8, 2).state_dict(), "t.pt")


def fitted(env=ENV, **options):
    return distill.fit(
        env, "t.pt", **{"goal": "return", "budget": BUDGET, "workers": 1, **SETTLED, **options}
    )


def unbroken(budget=BRIEF):
    """On one worker, with nothing in its way."""
    return shared_fit(ENV, "t.pt", goal="return", budget=budget, workers=1, **SETTLED)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": "nes"},
        {"optimizer": "cem"},
        {"adam": True, "ranks": True},
        {"action_noise": 0.5},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_search_beats_a_poor_teacher_within_its_budget(options):
    steps = []

    def counted():
        env = point()
        step = env.step
        env.step = lambda action: steps.append(1) or step(action)
        return env

    metrics = fitted(counted, **options).metrics
    assert metrics["student"]["return_mean"] > 0.3 * metrics["teacher"]["return_mean"]
    assert metrics["env_steps"] == len(steps) - 2 * 20 * 20  # the final evaluation aside
    assert 0.9 * BUDGET < metrics["env_steps"] <= BUDGET


@pytest.mark.parametrize("budget", [20, 300, 2000])
def test_a_tiny_budget_is_kept_too(budget, recwarn):
    fit = fitted(budget=budget)
    assert fit.metrics["env_steps"] <= budget
    assert any("too small to search" in str(w.message) for w in recwarn) == (budget < 2000)


def test_refining_says_so_where_its_budget_allows_no_search():
    given = fitted(budget=2000)
    with pytest.warns(DistillWarning) as said:
        distill.refine(given, reset_seed=0, trust=True, budget=500, workers=1)
    assert "could take 320" in str(said[0].message) and "unchanged" in str(said[1].message)


@pytest.mark.slow
def test_a_module_that_the_script_changed_is_not_searched_on_workers(monkeypatch):
    monkeypatch.setattr(Point, "pull", -0.1)
    with pytest.warns(DistillWarning, match="behaves differently on a worker"):
        shared = fitted(workers=2, budget=3000)
    assert np.array_equal(shared.matrix, fitted(budget=3000).matrix)


def stopping_at(step):
    steps = itertools.count()

    def env():
        made = point()
        advance = made.step

        def step_or_stop(action):
            if next(steps) == step:
                raise KeyboardInterrupt
            return advance(action)

        made.step = step_or_stop
        return made

    return env


def test_an_interrupted_run_keeps_the_file_that_was_there():
    Path("c.json").write_text("the finished one")
    with pytest.raises(KeyboardInterrupt, match=r"now c\.earlier\.json"):
        fitted(stopping_at(500), output="c.json")
    with pytest.raises(KeyboardInterrupt, match=r"to go on\.$"):
        fitted(stopping_at(900), output="c.json", resume=True)
    assert Path("c.earlier.json").read_text() == "the finished one"
    assert LinearController.load("c.json").metrics == {"interrupted": True}


def test_an_interrupted_evaluation_keeps_the_search():
    whole = unbroken(3000)
    with pytest.raises(KeyboardInterrupt, match="search is over"):
        fitted(stopping_at(whole.metrics["env_steps"]), budget=3000, output="c.json")
    assert np.array_equal(LinearController.load("c.json").matrix, whole.matrix)
    assert Path("c.json.resume").exists()


@pytest.mark.slow
def test_the_result_does_not_depend_on_the_workers_even_when_one_dies(caplog):
    parent, life = os.getpid(), Path(write("life", "")).resolve()

    def dies_once():
        env, steps = point(), itertools.count()
        advance = env.step

        def step_or_die(action):
            if next(steps) == 510 and os.getpid() != parent:  # in the middle of an episode
                with suppress(FileNotFoundError):
                    life.unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
            return advance(action)

        env.step = step_or_die
        return env

    with caplog.at_level(logging.INFO, "distill"):
        shared = fitted(dies_once, workers=3, budget=BRIEF)
    assert np.array_equal(shared.matrix, unbroken().matrix)
    assert "A worker died" in caplog.text and not workers_of(psutil.Process())


@pytest.mark.slow
def test_an_id_that_the_users_script_registered_reaches_the_workers(monkeypatch):
    in_the_script = type("Mine", (Point,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Mine", in_the_script, raising=False)
    spec = gym.envs.registration.EnvSpec("Mine-v0", "__main__:Mine", max_episode_steps=20)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    there, here = fitted("Mine-v0", workers=2, budget=3000), unbroken(3000)
    assert np.array_equal(there.matrix, here.matrix)


@pytest.mark.parametrize("flags", [["--ray", "auto"], ["--resume"]])
def test_flags_for_long_searches_say_where_they_do_nothing(flags, cli):
    said = cli("fit", ENV, "--teacher", "t.pt", "--episodes", 4, *flags).err
    assert f"{flags[0]} has no effect" in said


@pytest.mark.parametrize("env", ["Hopper-v4", "LunarLanderContinuous-v3"])
@pytest.mark.slow
def test_real_simulators_carry_nothing_from_one_episode_to_the_next(env):
    m, n = {"Hopper-v4": (3, 11)}.get(env, (2, 8))
    laws = Law.of(
        np.random.default_rng(0).normal(size=(8, m, n + 1)), Actions.box([-1] * m, [1] * m)
    )
    jobs = [Job(law, seed, 150) for seed, law in enumerate(laws)]
    with closing(Processes(GymSource(env), 1)) as pool:
        forward, backward = pool.run(jobs), pool.run(jobs[::-1])[::-1]
    assert [result.total for result in forward] == [result.total for result in backward]


@pytest.mark.slow
def test_refining_raises_the_chosen_episodes_return():
    given = fitted(budget=3000, eval_episodes=50)
    seed = given.metrics["student"]["worst"][0]["reset_seed"]
    result = distill.refine(
        given, reset_seed=seed, trust=True, budget=BUDGET, workers=1, eval_episodes=50
    )
    before, after = result.metrics["before"], result.metrics["after"]
    assert result.settings["goal"] == "return" and result.metrics["env_steps"] <= BUDGET
    assert after["local_return"] > before["local_return"]
    assert after["return_mean"] > before["return_mean"] - 2 * before["return_stderr"]


@pytest.mark.slow
def test_an_environment_that_kills_every_worker_is_named():
    with (
        closing(Processes(GymSource(partial(point, crash=True)), 1)) as pool,
        pytest.raises(DistillError, match="killed 4 workers"),
    ):
        pool.run([Job(Law.zero(3, Actions.box([0, -1], [5, 3])), 0, 5)])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def batches_saved():
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect("file:controller.json.resume?mode=ro", uri=True)) as db,
    ):
        return db.execute("SELECT count(*) FROM batches_1").fetchone()[0]
    return 0


SLOW = ["--env-kwargs", json.dumps({"pause": 0.0002})]


@pytest.fixture
def start():
    started = []

    def mid_run(*flags, batches=20):
        command = [sys.executable, "-m", "distill", *FLAGS, *SLOW, *flags]
        env = CHILD | {"DISTILL_CACHE": os.environ["DISTILL_CACHE"]}
        restore = partial(
            signal.signal, signal.SIGINT, signal.SIG_DFL
        )  # background shells ignore it
        started.append(
            psutil.Popen(command, env=env, stderr=subprocess.PIPE, text=True, preexec_fn=restore)
        )
        wait_for(lambda: batches_saved() >= batches or started[-1].poll() is not None)
        assert started[-1].poll() is None, started[-1].stderr.read()
        return started[-1]

    yield mid_run
    for process in started:
        with suppress(psutil.Error), process:
            process.kill()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def is_the_unbroken_result():
    return np.array_equal(LinearController.load("controller.json").matrix, unbroken().matrix)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_coefficients(how, start, cli, refused, monkeypatch):
    process = start("--workers", "2")
    workers = workers_of(process)
    process.send_signal(how)
    said = process.communicate()[1]
    assert len(workers) == 2 and "Traceback" not in said
    wait_for(lambda: all(map(is_gone, workers)), 10)
    if how == signal.SIGINT:
        assert process.returncode == 130 and "--resume" in said
        assert distill.evaluate("controller.json", trust=True, episodes=1).student is not None
    refused(*FLAGS, *SLOW, naming="--resume")
    refused(*FLAGS, *SLOW, "--resume", "--seed", 1, "--workers", 1, naming="seed 0 (now 1)")
    monkeypatch.setattr(toy_envs, "sleep", lambda seconds: None)  # the rest need not be slow
    cli(*FLAGS, *SLOW, "--resume", "--workers", 1)
    assert is_the_unbroken_result() and not Path("controller.json.resume").exists()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def cluster(monkeypatch):
    """A real Ray, kept on loopback."""
    pytest.importorskip("ray")
    token = secrets.token_hex()
    for environment in (CHILD, os.environ):
        monkeypatch.setitem(environment, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        monkeypatch.setitem(environment, "RAY_AUTH_MODE", "token")
        monkeypatch.setitem(environment, "RAY_AUTH_TOKEN", token)
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:  # socket paths must be short
        # Without this file Ray asks the clouds' metadata servers where it is, even with usage
        # reporting off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        command = [
            Path(sys.executable).with_name("ray"),
            "start",
            "--head",
            "--block",
            f"--port={port}",
        ]
        command += [
            "--node-ip-address=127.0.0.1",
            "--include-dashboard=false",
            "--disable-usage-stats",
        ]
        command += ["--num-cpus=2", "--object-store-memory=100000000", f"--temp-dir={folder}"]
        with Path("ray.log").open("w") as log:
            head = psutil.Popen(
                command,
                env=CHILD | {"PYTHONUNBUFFERED": "1", "HOME": folder},
                stdout=log,
                stderr=log,
            )
        try:
            wait_for(
                lambda: "runtime started" in Path("ray.log").read_text() or head.poll() is not None
            )
            assert head.poll() is None, Path("ray.log").read_text()
            yield f"127.0.0.1:{port}", head
        finally:
            family = [head, *head.children(recursive=True)] if head.poll() is None else []
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(family, 10)


@contextmanager
def paused(process):
    """So that it cannot finish meanwhile."""
    process.suspend()
    yield
    process.resume()


def actors_of(head):
    found = []
    for child in head.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * ("ray::Host" in " ".join(child.cmdline()))
    return found


@pytest.mark.slow
def test_ray_gives_the_same_coefficients_even_when_a_worker_dies(cluster, start):
    address, head = cluster
    flags = "--regions", "2", "--budget", "4000", "--iterations", "2", "--ray", address
    process = start(*flags, batches=2)
    with paused(process):
        actors_of(head)[0].kill()
    said = process.communicate()[1]
    assert process.returncode == 0, said
    wait_for(lambda: not actors_of(head), 30)
    there, here = distill.load("controller.json"), fitted(regions=2, budget=4000, iterations=2)
    assert there.history == here.history and np.array_equal(there.matrix, here.matrix)
    assert "DAgger" in {point["stage"] for point in there.history}


@pytest.mark.slow
def test_a_wrong_ray_address_fails_at_once(refused):
    pytest.importorskip("ray")
    with socket.socket() as ours:  # bound, and not listening
        ours.bind(("127.0.0.1", 0))
        refused(*FLAGS, "--ray", f"127.0.0.1:{ours.getsockname()[1]}", naming="Cannot reach")


def test_a_node_lost_from_a_full_cluster_is_an_error_after_the_stated_time(monkeypatch):
    ray = mock.Mock()
    ray.available_resources.return_value = {"CPU": 2}
    ray.cluster_resources.side_effect = [{"CPU": 2}, {"CPU": 2}, {"CPU": 1}]
    ray.wait.return_value = [], []
    monkeypatch.setitem(sys.modules, "ray", ray)
    with pytest.raises(DistillError, match="lost a node, and no episode has ended in 60 s"):
        RayPool(GymSource("Pendulum-v1"), "auto", None).run([mock.Mock()])
    assert [call.kwargs["timeout"] for call in ray.wait.call_args_list] == [60, 60]


def test_the_ray_extra_has_the_client_that_ray_addresses_need():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["ray"] == ["ray[client]"]
