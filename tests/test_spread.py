"""Episodes of a teacher, or for a report, with the environments shared out among workers."""

import logging
import os
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import distill
from distill import DistillError, DistillWarning
from tests.helpers import mlp, workers_of
from tests.toy_envs import Point, slow

ENV, LONG = "tests.toy_envs:slow", {"episodes": 4, "horizon": 2000}


class Watcher:
    """A teacher that notes the most workers it has seen, and can kill one at a given call."""

    def __init__(self, states=3, actions=2, kill_at=None):
        self.net, self.kill_at, self.calls, self.workers = mlp(states, 8, actions), kill_at, 0, 0

    def __call__(self, observations):
        self.calls += 1
        if self.calls % 6 == 0:  # listing processes is slow
            self.workers = max(self.workers, len(workers_of(psutil.Process())))
        if self.calls == self.kill_at:
            workers_of(psutil.Process())[0].kill()
        return self.net(torch.as_tensor(observations).float()).detach().numpy()


@pytest.mark.slow
def test_a_fit_is_the_same_on_three_workers_though_episodes_end_at_different_times():
    teachers = {count: Watcher(11, 3) for count in (1, 3)}
    options = {
        "episodes": 7,
        "eval_episodes": 2,
        "horizon": 2000,
        "env_kwargs": {"name": "Hopper-v4"},
    }
    alone, shared = (distill.fit(ENV, t, workers=n, **options) for n, t in teachers.items())
    assert [teacher.workers for teacher in teachers.values()] == [0, 2]
    assert alone.metrics["env_steps"] % 7 != 0
    assert np.array_equal(alone.matrix, shared.matrix)
    assert alone.metrics | {"seconds": 0} == shared.metrics | {"seconds": 0}
    assert not workers_of(psutil.Process())


def test_given_states_and_choices_reach_the_right_copies(cli):
    torch.save(mlp(4, 8, 2).state_dict(), "t.pt")
    np.savetxt("starts.csv", np.random.default_rng(0).uniform(-0.1, 0.1, (5, 4)), delimiter=",")
    command = "evaluate", ENV, "--teacher", "t.pt", "--state", "starts.csv", "--horizon", 2000
    command += "--env-kwargs", '{"name": "CartPole-v1"}'
    for count in (1, 2):
        said = cli(*command, "--workers", count, "--trajectories", f"{count}.csv").err
        assert "one process" not in said
    assert Path("1.csv").read_text() == Path("2.csv").read_text()


def test_the_teacher_runs_on_one_thread_and_the_callers_setting_comes_back(request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    seen = []

    def teacher(observations):
        seen.append(torch.get_num_threads())
        return observations[..., :2]

    distill.evaluate("tests.toy_envs:point", teacher=teacher)
    assert seen[-20:] == [1] * 20 and torch.get_num_threads() == 2


@pytest.mark.slow
def test_a_dead_workers_episodes_are_replayed(caplog):
    unbroken = distill.evaluate(ENV, teacher=Watcher(), workers=1, **LONG)
    with caplog.at_level(logging.INFO, "distill"):
        assert distill.evaluate(ENV, teacher=Watcher(kill_at=12), workers=2, **LONG) == unbroken
    assert "A worker died" in caplog.text and not workers_of(psutil.Process())


@pytest.mark.slow
def test_only_slow_environments_get_workers():
    env, quick, paused = "tests.toy_envs:point", Watcher(), Watcher()
    distill.fit(env, quick, workers=2, episodes=4, eval_episodes=4)
    # The pause shows in the first batch. The second is then expected to take 16 s.
    kwargs = {"pause": 0.002}
    distill.fit(
        env, paused, workers=2, episodes=1, eval_episodes=4, horizon=2000, env_kwargs=kwargs
    )
    assert (quick.workers, paused.workers) == (0, 1)


@pytest.mark.slow
def test_the_callers_own_objects_stay_in_its_process_unless_it_asks():
    unasked, asked = Watcher(), Watcher()
    distill.evaluate(lambda: slow(), teacher=unasked, **LONG)
    distill.evaluate(lambda: slow(), teacher=asked, workers=2, **LONG)
    assert (unasked.workers, asked.workers) == (0, 1)


@pytest.mark.slow
def test_an_environment_that_no_worker_can_make_runs_here():
    parent = os.getpid()

    def only_here():
        assert os.getpid() == parent, "no licence for a second process"
        return slow()

    with pytest.warns(DistillWarning, match=r"one process.*no licence"):
        result = distill.evaluate(only_here, teacher=Watcher(), workers=2, **LONG)
    assert result == distill.evaluate(ENV, teacher=Watcher(), workers=1, **LONG)


@pytest.mark.slow
def test_a_module_that_the_script_changed_runs_here(monkeypatch):
    monkeypatch.setattr(Point, "pull", -0.1)
    with pytest.warns(DistillWarning, match="behaves differently on a worker"):
        result = distill.evaluate(ENV, teacher=Watcher(), workers=2, **LONG)
    assert result == distill.evaluate(ENV, teacher=Watcher(), workers=1, **LONG)


@pytest.mark.slow
def test_a_failure_on_a_worker_is_named_and_leaves_none_running():
    parent = os.getpid()

    def breaks_there():
        env = slow()
        step = env.step
        if os.getpid() != parent:
            env.step = lambda action: step(action) if env.unwrapped.t < 15 else 1 / 0
        return env

    with pytest.raises(DistillError, match="failed in step: division by zero"):
        distill.evaluate(breaks_there, teacher=Watcher(), workers=2, **LONG)
    assert not workers_of(psutil.Process())


@pytest.mark.slow
def test_a_worker_makes_its_environment_with_no_thread_waiting_and_nothing_to_read():
    parent = os.getpid()

    def asks_for_input():
        if os.getpid() != parent and not hasattr(sys, "asked"):
            sys.asked = True
            assert threading.active_count() == 1 and sys.stdin.read() == ""
        return slow()

    watcher = Watcher()
    with warnings.catch_warnings(action="error", category=DistillWarning):
        distill.evaluate(asks_for_input, teacher=watcher, workers=2, **LONG)
    assert watcher.workers == 1
