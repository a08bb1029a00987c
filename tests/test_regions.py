"""Fitting and refining several laws."""

import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import distill
from distill import LinearController, ScheduledController
from distill.core.spaces import Actions
from distill.evaluation import summaries
from distill.evaluation.figures import Figures
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.fitting.regions.fused import FusedAdam
from distill.fitting.regions.mixture import Mixture, fused_adam, gradient, torch_adam
from distill.fitting.regions.scheduling import pruned
from distill.laws.law import Law
from tests.helpers import linear_toml, mlp, plant_of, scheduled_for, write
from tests.test_exports import BLOCKS, STATES
from tests.toy_envs import Ledge, point

PLANE = linear_toml([[0.9, 0.3], [-0.3, 0.9]], [[0], [0.05]], safe=9, limit=4, top="horizon = 20")
SMALL = {"episodes": 256, "eval_episodes": 200}


def three_laws(seed):
    """With jumps, and boundaries that meet off the origin."""
    rng = np.random.default_rng(seed)
    turns = rng.uniform(0, 6) + 2.1 * np.arange(3)
    gates = np.column_stack([np.cos(turns), np.sin(turns), rng.normal(0, 0.1, 3)])
    return scheduled_for(plant_of(PLANE), np.stack([gates, rng.normal(size=(3, 3))], 1))


@pytest.mark.parametrize("root", [False, True])
def test_the_gradient_is_autograds(root):
    generator, states = torch.Generator().manual_seed(0), torch.tensor(STATES)
    samples = Samples(states, states[:, :2].sin())
    imitation = Imitation([samples], Actions.unbounded(2), np.ones(5, bool))
    mixture = Mixture(imitation, imitation.zero(), 3, generator, root)
    mixture.params = torch.randn(2, 3, 3, 5, generator=generator)
    table, weights = mixture.table(samples), torch.rand(1000, generator=generator)
    params = mixture.params.clone().requires_grad_()
    values = params @ table[:, :5].T
    costs = (values[:, :, 1:] + table[:, 5:7].T).square().sum(2)
    costs = (costs + 1e-3).sqrt() if root else costs
    (values[:, :, 0].softmax(1) * costs * weights).sum().backward()
    ours = gradient(mixture.params, table, weights, 1, root)
    np.testing.assert_allclose(ours, params.grad, atol=0.02, rtol=1e-3)


@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize(("starts", "regions", "m", "r"), [(1, 2, 1, 1), (5, 7, 3, 18)])
def test_the_fused_steps_are_torchs_on_any_threads(starts, regions, m, r, root, monkeypatch):
    """Limits bind in some rows, and the second batch has one with no value."""
    generator = torch.Generator().manual_seed(0)
    params, table = (
        torch.randn(shape, generator=generator)
        for shape in ((starts, regions, 1 + m, r), (900, r + 4 * m))
    )
    table[:, r + m :] = table[:, r + m :].abs() * torch.tensor([-2, 3, 1]).repeat_interleave(m)
    picks = torch.randint(1, 900, (120, 512), generator=generator)
    table[0, r], picks[1, 7] = torch.nan, 0
    weights, rates = torch.rand(900, generator=generator), torch.linspace(0.003, 0.001, 120)
    given = params, table, weights, picks, rates, 3, root
    fused = fused_adam()
    assert isinstance(fused, FusedAdam)
    alone = fused(*given)
    np.testing.assert_allclose(alone - params, torch_adam(*given) - params, atol=1e-3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(fused(*given), alone) and (alone - params).abs().max() > 0.1


def test_regions_that_are_never_visited_are_dropped_and_the_actions_stay():
    law, states = Law.of_blocks(torch.tensor(BLOCKS), Actions.unbounded(3)), torch.tensor(STATES)
    fewer = pruned(law, Samples(states, law(states)), torch.ones(1000).double(), least=1)
    counts = fewer.region(states).bincount().tolist()
    assert fewer.regions == 4 and counts == sorted(counts, reverse=True)
    torch.testing.assert_close(fewer(states), law(states))


@pytest.mark.parametrize(("seed", "regions"), [(0, 3), (1, 3), (2, 8)])
@pytest.mark.slow
def test_a_teacher_of_three_laws_is_recovered(seed, regions):
    teacher = three_laws(seed)
    law = distill.fit(write("p.toml", PLANE), teacher.__call__, regions=regions, seed=seed)
    assert law.metrics["r_squared"] > 0.999 and 3 <= len(law.laws) <= regions
    assert min(law.metrics["switching"]["shares"]) > 0


@pytest.mark.slow
def test_so_is_a_log_of_them_in_badly_scaled_units(cli):
    states = np.random.default_rng(0).normal(size=(20_000, 2))
    rows = np.column_stack([states * [1e4, 1e-3] + [3e5, 0], 50 + three_laws(3)(states / 2)])
    np.savetxt("log.csv", rows, delimiter=",", header="rpm,sag,u", comments="")
    shown = cli("fit", "--data", "log.csv", "--regions", 3, "--json").json
    assert shown["r_squared"] > 0.997 and np.shape(shown["gate"]) == (3, 2)
    np.savetxt("log.csv", rows[:2000], delimiter=",", header="rpm,sag,u", comments="")
    assert "--regions 4" in cli("fit", "--data", "log.csv").out
    cli("fit", "--data", "log.csv", "--regions", 3, "--features", "sag", "--no-bias")
    assert not distill.load("controller.json").matrix[..., [0, 2]].any()


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.slow
def test_a_linear_teacher_gets_its_one_law_in_format_1(noise):
    states, rng = STATES[:600], np.random.default_rng(0)
    np.save("log.npy", np.column_stack([states, states @ [1, 2, 3, 4] + rng.normal(0, noise, 600)]))
    one, asked = (distill.fit(data="log.npy", regions=k, output="c.json") for k in (1, 8))
    assert isinstance(asked, LinearController) and np.array_equal(one.matrix, asked.matrix)
    assert json.loads(Path("c.json").read_text())["format"] == 1


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.slow
def test_several_laws_are_closer_to_a_network_than_one(discrete):
    network, options = mlp(3, 16, 2 + discrete, seed=3), {"env_kwargs": {"discrete": discrete}}
    one, several = (
        distill.fit(
            "tests.toy_envs:point",
            lambda x: 4 * network(4 * x.float()),
            regions=k,
            episodes=200,
            workers=1,
            **options,
        )
        for k in (1, 6)
    )
    assert several.metrics["policy_distance"] < 0.7 * one.metrics["policy_distance"]


@pytest.mark.parametrize("goal", ["match", "safe", "return"])
@pytest.mark.slow
def test_refining_changes_only_the_regions_that_are_visited_from_there(goal):
    """x keeps its sign and shrinks, so from 0.4 it stays in region 1."""
    plant = write("p.toml", linear_toml([[0.7]], [[0.05]], safe=3, top="horizon = 12"))
    given = scheduled_for(plant, [[[-1, -0.01], [1, 0]], [[0, 0], [1, 0.01]], [[1, -0.6], [0, 1]]])
    refined = distill.refine(given, [0.4], teacher=lambda x: -2 * x, goal=goal, **SMALL)
    changed = (refined.matrix != given.matrix).any(2)
    assert changed.tolist() == [[False, False], [False, True], [False, False]]
    before, after = refined.metrics["before"], refined.metrics["after"]
    key, sign = ("local_return", -1) if goal == "return" else ("local_distance", 1)
    assert sign * after[key] < sign * before[key] and (goal == "safe") == (
        refined.safety == "proved"
    )


@pytest.mark.slow
def test_a_fitted_controller_that_switches_is_proved_for_ever(cli):
    """The teacher is gentle near the origin, and pushes hard beyond 0.4."""
    write("p.toml", linear_toml([[1.1, 0.1], [0, 0.8]], [[1], [0]], safe=1.5, top="horizon = 12"))

    def teacher(x):
        return -0.3 * x[:, :1] - 0.5 * (abs(x[:, :1]) > 0.4) * x[:, :1]

    law = distill.fit("p.toml", teacher, goal="safe", regions=3, output="c.json", **SMALL)
    assert law.safety == "proved" and law.metrics["switching"]["switches_per_step"] > 0.03
    assert cli("certify", "c.json", "--margin", 0.05, "--json").json["until"] is None
    assert "safety: proved" in cli("export", "c.json").out


@pytest.mark.slow
def test_an_unsafe_imitation_is_made_safe_region_by_region():
    """Only the teacher's left half is unstable."""
    write("p.toml", linear_toml([[1.05]], [[1]], safe=2, top="horizon = 10"))
    one, two = (
        distill.fit("p.toml", lambda x: -0.8 * x * (x > 0.2), goal="safe", regions=k, **SMALL)
        for k in (1, 2)
    )
    assert two.safety in ("proved", "sampled") and isinstance(two, ScheduledController)
    assert two.metrics["policy_distance"] < 0.7 * one.metrics["policy_distance"]
    assert distill.evaluate(two, horizon=3000, gain=0.95).student.safe_rate == 1


@pytest.mark.slow
def test_a_search_on_a_plants_return_improves_on_the_imitation():
    teacher, options = three_laws(0).__call__, {"regions": 3, **SMALL}
    write("p.toml", PLANE)
    law = distill.fit("p.toml", teacher, goal="return", iterations=30, **options)
    ours, theirs = (law.metrics[who]["return_mean"] for who in ("student", "teacher"))
    assert ours > 0.7 * theirs and law.metrics["descends_from"] == "imitation"


@pytest.mark.slow
def test_a_long_search_resumes_and_does_not_depend_on_its_workers():
    rounds = []

    def teacher(x):
        """Too gentle, so that the search has something to add. It tires during DAgger."""
        rounds.extend([len(x)] * Path("c.json.resume").exists())
        if tiring and len(rounds) == 3:
            raise KeyboardInterrupt
        return np.array([2.5, 1]) - np.where(x[:, 2:] > 0, 0.8, -0.1) * x[:, :2]

    options = {"goal": "return", "regions": 2, "budget": 30_000, "iterations": 30}
    fit, tiring = partial(distill.fit, point, teacher, eval_episodes=100, **options), False
    whole = fit(workers=2)
    ours, theirs = (whole.metrics[who]["return_mean"] for who in ("student", "teacher"))
    assert len(whole.laws) == 2 and ours > theirs / 2 and whole.metrics["env_steps"] <= 30_000
    rounds.clear()
    tiring = True
    with pytest.raises(KeyboardInterrupt, match="resume=True"):
        fit(workers=1, output="c.json")
    tiring = False
    assert np.array_equal(fit(workers=1, output="c.json", resume=True).matrix, whole.matrix)


@pytest.mark.parametrize("regions", [1, 4])
@pytest.mark.slow
def test_a_search_stops_once_the_return_cannot_rise(regions):
    options = {"goal": "return", "budget": 100_000, "workers": 1, "regions": regions}
    metrics = distill.fit(Ledge, lambda x: -x, horizon=30, **options).metrics
    assert metrics["student"]["return_mean"] == 30 and metrics["at_highest_return"]
    assert metrics["env_steps"] < 10_000


@pytest.mark.slow
def test_a_plateau_below_the_highest_return_does_not_stop_it():
    """The teacher earns 1 at nearly every step, and 2 only at a few first ones."""
    options = {"goal": "return", "budget": 20_000, "workers": 1, "env_kwargs": {"prize": 1}}
    with warnings.catch_warnings(action="ignore"):
        metrics = distill.fit("tests.toy_envs:Ledge", lambda x: -x, horizon=30, **options).metrics
    assert metrics["student"]["return_mean"] > 40


@pytest.mark.slow
@pytest.mark.parametrize("regions", [1, 2])
def test_the_summary_says_which_start_the_result_descends_from(regions):
    """With steps this small, the better start wins. The second teacher is worse than no action."""
    options = {"goal": "return", "budget": 20_000, "workers": 1, "sigma": 1e-4, "eval_episodes": 4}
    teachers = lambda x: np.array([2.5, 1]) - x[:, :2], lambda x: 5 + 0 * x[:, :2]
    good, bad = (distill.fit(point, each, regions=regions, **options) for each in teachers)
    assert (good.metrics["descends_from"], bad.metrics["descends_from"]) == ("imitation", "zero")
    assert "from the start from zero" in summaries.descent(
        Figures.from_metrics(bad.metrics).descent
    )


@pytest.mark.slow
def test_a_plants_budget_covers_the_searches_for_one_law_and_for_several():
    options = {"goal": "return", "regions": 3, "budget": 3_000_000, **SMALL}
    law = distill.fit(write("p.toml", PLANE), three_laws(0).__call__, **options)
    assert 2_000_000 < law.metrics["env_steps"] <= 3_000_000 and len(law.laws) == 3


def test_the_number_of_regions_is_checked(refused, pendulum):
    for count in (0, 65):
        refused("fit", "pendulum", "--regions", count, naming="regions")
    with pytest.raises(distill.DistillError, match="keeps a controller's regions"):
        distill.refine(pendulum, [0, 0], regions=4)
