import shlex

import numpy as np
import pytest
import torch

import distill
from distill.plants.file import load_plant
from tests.helpers import QUICK, ROOT, linear_toml, write


def replays(env, teacher, found, horizon):
    run = distill.evaluate(
        env, teacher=teacher, state=found["state"], seed=found["reset_seed"], horizon=horizon
    )
    return run.teacher.safe_rate == 0 and run.teacher.length_mean == found["step"]


@pytest.mark.parametrize(
    "name", ["cartpole", "quadcopter", "self_driving", "lane_keeping", "oscillator"]
)
@pytest.mark.slow
def test_third_party_failures_are_found_and_replay(name, data, cli):
    teacher = data / "ddpg" / f"{name}.safetensors"
    result = cli("falsify", name, "--teacher", teacher, "--json", status=1).json
    assert result["violations"]
    loaded = distill.load_teacher(teacher, name, activation="relu", squash="tanh")
    assert all(replays(name, loaded, found, result["horizon"]) for found in result["violations"])


@pytest.mark.slow
def test_a_safe_network_gives_none(data, cli):
    result = cli(
        "falsify", "satellite", "--teacher", data / "ddpg/satellite.safetensors", "--json"
    ).json
    assert not result["violations"] and 300 < result["teacher_rollouts"] <= 400


def test_a_rare_failure_away_from_the_corners_with_every_rollout_counted():
    plant, calls = ROOT / "benchmarks/gust.toml", []

    def teacher(x):
        """The operating point x[2:] stays along an episode, and is first seen at its start."""
        calls.append(np.atleast_2d(x).tolist())
        return 3 * np.tanh(-2 * x[:, 0] - x[:, 1])

    distill.evaluate(plant, teacher=teacher, episodes=1)
    probes = len(calls) - load_plant(plant).interface.horizon  # the calls that open a teacher
    calls.clear()
    result = distill.falsify(plant, teacher, violations=1)
    rows, starts = [row for call in calls[probes:] for row in call], {}
    begun = sum(starts.setdefault(tuple(row[2:]), row) == row for row in rows)
    assert begun == result.teacher_rollouts < 300 and result.proxy_rollouts > 0
    (found,) = result.violations
    assert replays(plant, teacher, found, result.horizon) and np.abs(found["state"][2:]).max() < 0.9


def test_a_misleading_proxy_is_refined_and_its_own_failures_do_not_count():
    """Near the origin this teacher is unstable, so its proxy leaves the box from everywhere."""
    write("p.toml", linear_toml([[1]], [[1]], initial=0.1, safe=2, top="horizon = 12"))

    def teacher(x):
        return np.where(np.abs(x) < 1, 0.9 * x, -x)

    assert not distill.falsify("p.toml", teacher, rollouts=60).violations


@pytest.mark.slow
def test_a_violation_goes_straight_into_refine(cli):
    torch.save({"weight": torch.tensor([[0, 0, -0.5, -0.1]])}, "weak.pt")
    ran = cli(
        "falsify", "cartpole", "--violations", 1, "-o", "v.csv", "--teacher", "weak.pt", status=1
    )
    cli("fit", "cartpole", "--teacher", "weak.pt", *QUICK)
    flag = shlex.split(ran.out.splitlines()[-1])[-1]
    typed, filed = (
        cli("refine", "controller.json", *given, "--json", *QUICK).json
        for given in ([flag], ["--state", "v.csv"])
    )
    assert typed["weights"] == filed["weights"]
