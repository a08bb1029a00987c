"""Fits of the third-party controllers, scored by ../shared/judge.py.

There is one of each kind here. `make bench ONLY=judged` scores all 13.
"""

import hashlib
import runpy
from pathlib import Path

import pytest

import distill

KINDS = {
    "chatters and fails": "cartpole",
    "disturbed": "lane_keeping",
    "nonlinear": "self_driving",
    "hardly acts": "dcmotor",
}


@pytest.fixture
def judge(data, name):
    """Scores controller.json. Each call runs the teacher on the same states, so it answers once."""
    names = runpy.run_path(str(data.parent / "judge.py"))["judge"].__globals__
    teacher, answers = names["load_teacher"](name, names["Plant"](name)), {}
    long_run = names["LONG_RUN"]

    def remembering(x):
        key = hashlib.sha256(x.tobytes()).digest()
        if key not in answers:
            answers[key] = teacher(x)
        return answers[key]

    def score(goal):
        names["load_teacher"] = lambda *_: remembering
        names["LONG_RUN"] = long_run if goal == "safe" else 1  # no other goal reads those runs
        return names["judge"](name, names["read_matrix"](Path("controller.json")), goal, 0)

    return score


@pytest.mark.parametrize("name", KINDS.values(), ids=KINDS)
@pytest.mark.slow
def test_third_party_controllers_meet_the_judge_on_both_goals(name, data, cli, judge):
    fit = "fit", name, "--teacher", data / "ddpg" / f"{name}.safetensors", "--eval-episodes", 8
    cli(*fit)
    assert (verdict := judge("match"))["met"], verdict
    # The first fit has guessed this reading, and checked the guess.
    ran = cli(*fit, "--goal", "safe", "--activation", "relu", "--squash", "tanh")
    assert (verdict := judge("safe"))["met"], verdict
    assert "proved for all time" in ran.out and "Comes to rest" in ran.out
    assert distill.load("controller.json").metrics["gains"] == [0.95, 1.05]
