"""The laws that a search on return starts from: imitations of the teacher, and zero."""

from dataclasses import dataclass

import numpy as np

from distill.core.progress import note
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.data import Data
from distill.fitting.match.imitation import Imitation
from distill.fitting.returns.dagger import LeastSquares, dagger
from distill.fitting.returns.halving import Entry, SuccessiveHalving
from distill.fitting.returns.mixture_learner import MixtureLearner
from distill.fitting.returns.simulator import Simulator, mean_return, returns_of
from distill.laws.law import Law

# One law: its share of the budget, its fewest and most rounds, and its episodes in each.
_SHARE, _FEWEST_ROUNDS, _MOST_ROUNDS, _EPISODES = 0.05, 3, 30, 3
_LENGTH = 0.25  # of the horizon, so that a fast gait wins even if it falls later
# If the teacher gains less than this share of its usual rate there, no episode is cut short.
_EARLY_GAIN = 0.25
_STEPS_PER_COEFFICIENT, _LEAST_SHARE, _MOST_SHARE = 400, 0.2, 0.8  # for several laws
_IMITATIONS, _ZEROS = 2, 4  # that enter the race


@dataclass
class Starts:
    simulator: Simulator
    halving: SuccessiveHalving
    data: Data
    settings: FitSettings
    context: Context

    def find(self, clone: Law, zero: Entry) -> tuple[list[Entry], Imitation]:
        """The starts, the most promising first, and the samples that one law was fitted to."""
        simulator, learner, starts = self.simulator, LeastSquares(self.data.imitation), []
        if self.settings.regions > 1 and learner.imitation.searched.any():
            starts = self._several_laws(clone)
            if not starts:
                return [], learner.imitation
        length, horizon = simulator.shortened(_LENGTH), simulator.task.horizon
        seeds = search_seeds(self.context.rng, _EPISODES)
        idle = mean_return(returns_of(simulator.run([zero.law], seeds, length)))
        early, whole = self._teacher(length) - idle, self._teacher(horizon) - zero.mean
        if not early / length > _EARLY_GAIN * abs(whole) / horizon:
            simulator.shortest, length, idle = horizon, horizon, zero.mean
        if starts and self._follows_the_teacher(starts[0], zero.mean, horizon):
            return starts, learner.imitation
        rounds, end = [], simulator.spent + _SHARE * simulator.budget
        for latest in dagger(simulator, learner, _EPISODES, length, self.context.rng):
            rounds.append(latest)
            if len(rounds) >= (_MOST_ROUNDS if simulator.spent < end else _FEWEST_ROUNDS):
                break
        best = sorted(rounds, key=lambda each: -each.mean)[: _IMITATIONS - len(starts)]
        starts += [self.halving.validate(each.law) for each in best]
        if not self._follows_the_teacher(best[0], idle, length):
            starts[1:] = [zero] * _ZEROS  # which gait a search finds instead is luck
        return starts, learner.imitation

    def _follows_the_teacher(self, entry: Entry, idle: float, length: int) -> bool:
        """Whether it gains half of what the teacher gains over the zero law's return, `idle`."""
        return entry.mean - idle >= abs(self._teacher(length) - idle) / 2

    def _several_laws(self, clone: Law) -> list[Entry]:
        """The best of them, unless the budget has no room left for a search of that size."""
        simulator, regions = self.simulator, self.settings.regions
        size = Law.zero(self.data.interface.states, clone.actions, regions).parameters.size
        wanted, horizon = _STEPS_PER_COEFFICIENT * size, simulator.task.horizon
        limit = _MOST_SHARE / 2 if self.settings.iterations else _MOST_SHARE
        end = np.clip(wanted, _LEAST_SHARE * simulator.budget, limit * simulator.budget)
        learner, means = MixtureLearner(simulator, self.data, clone, regions, self.context), []
        for latest in dagger(simulator, learner, learner.episodes, horizon, self.context.rng):
            means.append(self.halving.enter(latest, "DAgger").mean)
            # Once it has caught up with its teacher, only a search can gain more.
            caught_up = len(means) >= 3 and sum(means[-3:]) / 3 >= self._teacher(horizon)
            if caught_up or simulator.spent >= end:
                break
        if simulator.spent < _MOST_SHARE * simulator.budget:
            return [each for each in self.halving.shortlist() if each.law.switches][:1]
        enough = np.ceil((2 * wanted + 50 * horizon) / 1000) * 1000
        note(f"The budget went to imitating. One of {enough:,.0f} also searches on return.")
        return []

    def _teacher(self, length: int) -> float:
        """Its mean return over the first so many steps."""
        trace = self.data.episodes.trace
        return trace.rewards[trace.step < length].sum().item() / len(self.data.episodes.seeds)
