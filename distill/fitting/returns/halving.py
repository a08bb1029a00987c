"""Successive halving (Jamieson and Talwalkar, arXiv 1502.07943) among the laws that a search has
found, by their returns on shared episodes of full length."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from distill.core.progress import progress
from distill.core.seeds import search_seeds
from distill.evaluation.figures import Origin
from distill.fitting.context import Context
from distill.fitting.data import Focus
from distill.fitting.returns.simulator import OutOfSteps, Simulator, mean_return, returns_of
from distill.laws.law import Law
from distill.sim.gym.workers.jobs import Result

_FIRST_EPISODES, _MOST_EPISODES = 4, 64  # on entry, and in each round
_ROUNDS = 8, 4, 2  # how many laws take part in each
_SHORTLIST, _TELLING = 5, 8  # laws, and episodes that say more of a law than of their starts
_CONFIRMING, _CONFIRMING_SHARE = (16, 100), 0.1  # the fewest and most episodes, and of the budget


class AtTheCeiling(Exception):
    """The best law got the highest return there is, in every one of many episodes."""


@dataclass(eq=False)
class Entry:
    law: Law
    origin: Origin = "imitation"
    local_return: float = 0.0  # in the episodes that `refine` cares about
    found_at: int = 0  # the steps spent when it entered
    returns: list[float] = field(default_factory=list)
    visited: set[int] = field(default_factory=set)  # the regions that were in force in those
    shared: int = 0  # how many of the shared episodes it has run

    def add(self, results: list[Result]) -> "Entry":
        self.returns += [result.total for result in results]
        for states in (result.states for result in results if result.states is not None):
            self.visited.update(self.law.numpy().region(states).tolist())
        return self

    @property
    def mean(self) -> float:
        return mean_return(self.returns)

    @property
    def standard_error(self) -> float:
        return float(np.std(self.returns) / len(self.returns) ** 0.5)


@dataclass
class SuccessiveHalving:
    """The entries stand best first, and the first is the simulator's `best`.

    With a `focus`, its episodes count by its weight, and the first law to enter is the given one.
    """

    simulator: Simulator
    context: Context
    focus: Focus | None = None
    ceiling: float = np.nan  # the highest return there is

    def __post_init__(self) -> None:
        self.entries: list[Entry] = []
        self._given: Entry | None = None
        self._seeds = search_seeds(self.context.rng, 512)  # more than any law gets

    def validate(self, law: Law, origin: Origin = "imitation") -> Entry:
        """Enter a law, with a few episodes."""
        local = mean_return(self.local_returns(law[None], self.focus)) if self.focus else 0.0
        self._test([entry := Entry(law, origin, local)], _FIRST_EPISODES)
        return self.enter(entry)

    def enter(self, entry: Entry, stage: str = "return") -> Entry:
        """One that has run some episodes of full length."""
        entry.found_at = self.simulator.spent
        if self.focus and not self.entries:
            self._given = entry
        self.entries.append(entry)
        self._rank()
        shown = entry.local_return if self.focus else entry.mean
        self.context.record(stage, "return", shown, steps=entry.found_at)
        self._stop_at_the_ceiling()
        return entry

    def shortlist(self) -> list[Entry]:
        """Leave room for a search's laws. One that brought too few episodes is validated anew."""
        best = self.entries[:_SHORTLIST]
        self.entries = [each for each in best if each.shared or len(each.returns) >= _TELLING]
        for lucky in [each for each in best if each not in self.entries]:
            self.validate(lucky.law, lucky.origin)
        return self.entries

    def local_returns(self, laws: Law, focus: Focus, most: int | None = None) -> np.ndarray:
        """The mean return [P] of each law in the episodes of the focus, or in a random few."""
        drawn = self.context.rng.permutation(len(focus.seeds))[:most]
        states = None if focus.states is None else list(focus.states[drawn])
        results = self.simulator.run(laws, focus.seeds[drawn], self.simulator.task.horizon, states)
        return returns_of(results).reshape(len(laws), -1).mean(1)

    def _stop_at_the_ceiling(self) -> None:
        best, simulator = self.entries[0], self.simulator
        share = _CONFIRMING_SHARE * simulator.budget / simulator.task.horizon
        while np.allclose(best.returns, self.ceiling, rtol=1e-9, atol=0):
            if simulator.highest > self.ceiling * (1 + 1e-9):
                break  # so it is no ceiling
            if len(best.returns) >= np.clip(share, *_CONFIRMING):
                raise AtTheCeiling
            self._extend([best], _FIRST_EPISODES)
        self._rank()

    def decide(self) -> None:
        """Spend what is left on fresh episodes, since a few lucky ones flatter a law."""
        simulator = self.simulator
        with suppress(OutOfSteps):
            for done, kept in enumerate(_ROUNDS):
                rest = self.entries[kept:]
                self.entries = self.entries[:kept] + [each for each in rest if each is self._given]
                episodes = simulator.left // ((len(_ROUNDS) - done) * simulator.task.horizon)
                if 1 < len(self.entries) <= episodes:
                    progress("testing the best laws", simulator.spent, simulator.budget)
                    self._test(self.entries, min(episodes // len(self.entries), _MOST_EPISODES))
                    self._rank()

    def _test(self, entries: list[Entry], count: int) -> None:
        """Where episodes end early there are more, until they have taken the steps of `count`."""
        simulator, each = self.simulator, len(entries) * self.simulator.task.horizon
        end, done = simulator.spent + count * each, 0
        while count > 0:
            self._extend(entries, count)
            done += count
            count = min((end - simulator.spent) // each, _MOST_EPISODES - done)

    def _extend(self, entries: list[Entry], count: int) -> None:
        done = max(entry.shared for entry in entries)
        laws, seeds = [entry.law for entry in entries], self._seeds[done : done + count]
        horizon, switches = self.simulator.task.horizon, any(law.switches for law in laws)
        results = self.simulator.run(laws, seeds, horizon, keep_states=switches)
        for index, entry in enumerate(entries):
            entry.add(results[index * count : (index + 1) * count])
            entry.shared = done + count

    def _rank(self) -> None:
        self.entries.sort(key=lambda entry: -self._score(entry))
        self.simulator.best = self.entries[0].law

    def _score(self, entry: Entry) -> float:
        """One episode's gain is easily bought with the rest. So unless the weight is 1, a refined
        law may not be worse overall than the given one by more than a standard error."""
        if self.focus is None or (given := self._given) is None:
            return entry.mean
        if (weight := self.focus.weight) == 1:
            return entry.local_return
        keeps_the_rest = entry.mean >= given.mean - given.standard_error
        if entry is given or (entry.local_return > given.local_return and keeps_the_rest):
            return weight * entry.local_return + (1 - weight) * entry.mean
        return -np.inf
