"""The search on return, on tasks whose best return is known and that mislead short episodes."""

import re
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

import distill
from distill.core.config import Config
from distill.fitting.context import Context
from distill.fitting.returns.halving import Entry, SuccessiveHalving
from distill.fitting.returns.simulator import Simulator
from distill.laws.law import Law
from distill.sim.gym.source import GymSource
from distill.sim.gym.workers.pools import InProcess
from distill.task.opening import open_task
from distill.task.setup import Setup

HORIZON = 400


class Throttle(gym.Env):
    """One action, and an observation that is only noise. `pay` gives a step's reward."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.total, self.noise = 0, 0.0, self.np_random.uniform(-1, 1, (HORIZON + 1, 1))
        return np.float32(self.noise[0]), {}

    def step(self, action):
        self.time, self.total = self.time + 1, self.total + float(action[0])
        reward, ends = self.pay(float(action[0]))
        return np.float32(self.noise[self.time]), reward, ends, self.time == HORIZON, {}


class PaidAtTheEnd(Throttle):
    """Effort costs a little at once, and pays at the last step. A throttle of 1 earns 96."""

    def pay(self, u):
        return -0.01 * u * u + (self.time == HORIZON) * 100 * self.total / HORIZON, False


class Overheating(Throttle):
    """It earns its throttle until that has added up to 280, and is then ruined.

    Any short episode favours a throttle of 1, while the best return is 280, at 0.7.
    """

    def pay(self, u):
        return (u if self.total <= 0.7 * HORIZON else -5.0), False


class Lottery(Throttle):
    """One step, which pays the action, and noise that differs from one action to the next."""

    def pay(self, u):
        return u + 0.3 * float(self.noise[1 + round(100 * abs(u)), 0]) * 3**0.5, True


def returns(env, throttle, seed, **options):
    options = {"budget": 150_000, "horizon": HORIZON, "eval_episodes": 4, **options}
    law = distill.fit(
        env, lambda x: throttle + 0.05 * x, goal="return", workers=1, seed=seed, **options
    )
    return [law.metrics[who]["return_mean"] for who in ("student", "teacher")]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_reward_that_comes_only_at_the_end_is_sought(seed):
    ours, theirs = returns(PaidAtTheEnd, 0.2, seed)
    assert theirs < 21 and ours > 90


@pytest.mark.slow
@pytest.mark.parametrize("regions", [1, 2])
def test_short_episodes_that_mislead_are_given_up(regions):
    ours, theirs = returns(Overheating, 0.4, 0, regions=regions, budget=250_000)
    assert theirs < 165 and ours > 0.85 * 280


def test_halving_finds_the_best_law_where_four_episodes_would_not():
    source, throttles = GymSource(Lottery), np.linspace(0, 0.7, 8)
    first, last = [], []
    for seed in range(40):
        task = open_task(source, lambda x: x, Setup(device="cpu"), Config(), 1)
        laws = Law.of(np.c_[0 * throttles, throttles][:, None], task.interface.actions)
        with closing(InProcess(source)) as pool:
            simulator = Simulator(task, pool, 800, laws[0])
            halving = SuccessiveHalving(simulator, Context.seeded(seed))
            for law in laws:
                halving.validate(law)
            first.append(simulator.best.matrix[0, 1])
            halving.decide()
        assert simulator.spent <= 800
        last.append(simulator.best.matrix[0, 1])
    assert np.mean(np.equal(first, 0.7)) < 0.7 and np.mean(np.equal(last, 0.7)) > 0.9


def test_episodes_that_a_law_brings_count_and_the_shared_ones_stay_shared():
    source = GymSource(Lottery)
    task = open_task(source, lambda x: x, Setup(device="cpu"), Config(), 1)
    law = Law.of(np.array([[0, 0.5]]), task.interface.actions)
    with closing(InProcess(source)) as pool:
        simulator = Simulator(task, pool, 1000, law)
        halving = SuccessiveHalving(simulator, Context.seeded(0))
        results = simulator.run([law], np.arange(600), 1)
        many, few = (halving.enter(Entry(law).add(own)) for own in (results, results[:3]))
        assert simulator.spent == 600
        halving.decide()
    assert many.returns[:600] == [result.total for result in results]
    assert many.returns[600:] == few.returns[3:] and len(set(few.returns)) > 100


def test_a_law_that_two_lucky_episodes_flatter_is_validated_before_a_search():
    source = GymSource(Lottery)
    task = open_task(source, lambda x: x, Setup(device="cpu"), Config(), 1)
    poor, good = (Law.of(np.array([[0.0, u]]), task.interface.actions) for u in (-1, 1))
    with closing(InProcess(source)) as pool:
        halving = SuccessiveHalving(Simulator(task, pool, 1000, poor), Context.seeded(0))
        halving.enter(Entry(poor, returns=[9, 9]))
        proven = halving.enter(Entry(good, returns=[1] * 10))
        first, second = halving.shortlist()
    assert first is proven and first.returns == [1] * 10 and second.mean < 0


def test_a_budget_with_no_room_for_a_round_of_several_laws_says_so():
    with pytest.warns(distill.DistillWarning, match="too small to search"):
        returns(Overheating, 0.4, 0, horizon=20, budget=215, regions=2)


def test_the_budget_that_a_note_names_has_room_for_a_search(caplog):
    def beyond_two_laws(x):
        return 0.9 * (np.sin(50 * x) > 0.7)

    def earned(budget):
        options = {"goal": "return", "regions": 2, "horizon": 20, "workers": 1, "budget": budget}
        law = distill.fit(Overheating, beyond_two_laws, **options)
        return law.metrics["student"]["return_mean"]

    caplog.set_level("INFO", "distill")
    assert earned(1500) < 8
    (enough,) = re.findall(r"One of ([\d,]+) also searches", caplog.text)
    assert earned(int(enough.replace(",", ""))) > 12


class Lanes(Throttle):
    """The state is a lane, and only in lane 1 does the action pay."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(1)
        return np.float32(self.state), {}

    def step(self, action):
        return np.float32(self.state), float(self.state[0] * action[0]), False, False, {}


def test_refining_counts_every_start_that_it_is_given():
    given = distill.LinearController.from_matrix([[0, 0]], Lanes())
    options = {"goal": "return", "budget": 6000, "horizon": 5, "weight": 1, "workers": 1}
    starts = [[0]] * 6 + [[1]]
    refined = distill.refine(given, starts, env=Lanes, teacher=lambda x: x + 0.1, **options)
    assert refined.metrics["after"]["local_return"] > 0.05


def test_costly_generations_leave_refining_the_episodes_to_check_its_result():
    """Each takes 1,000 steps, so a third would leave under a fifth of the budget."""
    given = distill.LinearController.from_matrix([[0, 0]], Lanes())
    options = {"goal": "return", "budget": 3700, "horizon": 5, "population": 100, "workers": 1}
    refined = distill.refine(given, [1], env=Lanes, teacher=lambda x: x + 0.1, **options)
    assert 2000 < refined.history[-1]["steps"] < 0.8 * 3700


def test_a_generation_that_cannot_be_validated_counts_as_no_search():
    with pytest.warns(distill.DistillWarning, match="too small to search"):
        returns(Overheating, 0.4, 0, horizon=20, budget=3000, population=100)
