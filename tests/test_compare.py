import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import trim_mean

import distill
from distill import DistillError, LinearController
from distill.evaluation.statistics import Bootstrap, difference, share
from tests.helpers import controller_for, shared_fit
from tests.toy_envs import Reaching

TINY = {"episodes": 4, "eval_episodes": 2, "horizon": 20}


@pytest.fixture
def five():
    names = [f"seed{seed}.json" for seed in (3, 1, 4, 0, 2)]
    for name in names:
        shared_fit("pendulum", seed=int(name[4]), **TINY).save(name)
    return names


def test_five_seeds_give_the_figures_that_evaluates_returns_do(five, cli):
    flags = "--episodes", 30, "--seed", 7, "--json"
    table = cli("compare", *five, "-o", "t.csv", *flags).json
    alone = [cli("evaluate", name, *flags).json for name in five]
    theirs = np.array(alone[0]["teacher"]["returns"])
    ours = np.array([run["student"]["returns"] for run in alone])
    assert ours.shape == (5, 30) and table["teacher"] == alone[0]["teacher"]
    assert [row["name"] for row in table["controllers"]] == five == table["pooled"][0]["names"]
    for row, run in zip(table["controllers"], alone, strict=True):
        assert (row["student"], row["policy_distance"]) == (run["student"], run["policy_distance"])

    teacher, *rows = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert float(teacher["return_iqm"]) == pytest.approx(trim_mean(theirs, 0.25))
    for row, returns in zip(rows, [*ours, ours.ravel()], strict=True):
        gap = returns.mean() - theirs.mean()
        expected = returns.mean(), trim_mean(returns, 0.25), gap, 1 - gap / theirs.mean(), 3
        keys = "return_mean", "return_iqm", "difference", "share", "coefficients"
        assert [float(row[key]) for key in keys] == pytest.approx(expected)
        assert float(row["share_low"]) < float(row["share"]) < float(row["share_high"])


@pytest.mark.slow
@pytest.mark.parametrize(("runs", "between"), [(1, 0), (5, 8)])
def test_intervals_cover_a_known_difference_at_their_stated_rate(runs, between):
    """The teacher's mean is 200 and the controllers' 180. Starts matter to both, and are skewed."""
    rng, covered = np.random.default_rng(1), []
    for _ in range(400):
        start = 30 * rng.gamma(4, 0.5, 20) - 60
        theirs = 200 + start + rng.normal(0, 5, 20)
        ours = 180 + start + rng.normal(0, between, (runs, 1)) + rng.normal(0, 10, (runs, 20))
        resampled = Bootstrap(ours, theirs, rng)
        ends = resampled.interval(difference), resampled.interval(share)
        covered.append(
            [low < true < high for true, (low, high) in zip((-20, 0.9), ends, strict=True)]
        )
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.03)


def test_only_fits_that_differ_in_nothing_but_their_seed_are_pooled(five):
    other = shared_fit("pendulum", seed=9, bias=False, **TINY)
    bare = controller_for("pendulum", [[-30, 0, 0]])
    table = distill.compare(five[:2], other, bare, five[0], episodes=2, horizon=20)
    assert [pool.names for pool in table.pooled] == [five[:2]]
    assert [row.coefficients for row in table.controllers] == [3, 3, 2, 1, 3]


def test_names_stay_text_in_every_table(pendulum, cli):
    name = shutil.copy(pendulum, r"=a_b|c&d%\input{e}<i>*$.json")
    for suffix in ("csv", "md", "tex"):
        cli("compare", name, "--episodes", 2, "-o", f"t.{suffix}")
    assert list(csv.reader(Path("t.csv").read_text().splitlines()))[2][0] == "'" + name
    rows = [re.split(r"(?<!\\)\|", line) for line in Path("t.md").read_text().splitlines()[:4]]
    assert len(set(map(len, rows))) == 1
    assert rows[3][1] == r" =a\_b\|c\&d%\\input{e}\<i\>\*\$.json "
    latex = Path("t.tex").read_text()
    assert r"=a\_b\textbar{}c\&d\%\textbackslash{}input\{e\}\textless{}i" in latex
    assert not re.search(r"(?<!\\)[%_]", latex)


def test_success_is_reported_where_the_environment_tells_it():
    idle = LinearController.from_matrix([[0, 0]], Reaching)
    near = np.mean([abs(Reaching().reset(seed=seed)[0][0]) < 0.3 for seed in range(20)])
    table = distill.compare(idle, env=Reaching, teacher=lambda x: -x)
    assert table.teacher.success_rate == 1 and 0 < near == table.controllers[0].student.success_rate
    away = LinearController.from_matrix([[0, 1]], Reaching)
    assert distill.evaluate(away, env=Reaching, teacher=lambda x: -x).student.success_rate == 0
    assert distill.evaluate("pendulum", episodes=1).teacher.success_rate is None


def test_without_a_teacher_there_are_no_shares():
    table = distill.compare(LinearController.from_matrix([[0, 0]], Reaching), env=Reaching)
    (row,) = table.controllers
    assert (table.teacher, row.share, row.student.return_mean) == (None, None, 3)


def test_what_cannot_be_compared_is_refused(pendulum, refused):
    controller_for("cartpole", [[1, 1, 1, 1, 0]]).save("other.json")
    refused("compare", pendulum, "other.json", naming=["different environments", "--env"])
    refused("compare", pendulum, "other.json", "--env", "pendulum", naming="other.json: ")
    refused("compare", pendulum, "-o", "t.xlsx", naming=".csv, .md, .tex")
    with pytest.raises(DistillError, match="at least one"):
        distill.compare([])


def test_the_order_of_the_controllers_never_picks_the_task():
    def fitted(gain=1, seed=0, **options):
        options = {"episodes": 1, "eval_episodes": 1, "horizon": 5, "seed": seed} | options
        return distill.fit("Pendulum-v1", lambda x: -gain * x[:, 2:], **options)

    usual, given = fitted(), {"env": "Pendulum-v1", "teacher": lambda x: x[:, :1], "episodes": 2}
    with pytest.raises(DistillError, match=r"different options.*env_kwargs"):
        distill.compare(usual, fitted(env_kwargs={"g": 2.0}), **given)
    longer = distill.refine(usual, reset_seed=0, teacher=given["teacher"], horizon=6, episodes=1)
    with pytest.raises(DistillError, match="different horizons"):
        distill.compare(longer, usual, **given)
    (pool,) = distill.compare(usual, fitted(2, seed=1), fitted(seed=2), **given).pooled
    assert pool.names == ["controller 1", "controller 3"]
