"""Choosing among a search's laws by their returns on shared, full-length episodes."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distill.core.progress import progress
from distill.evaluation.figures import Origin
from distill.fitting.returns.simulator import OutOfSteps, Simulator, mean_return
from distill.laws.law import Law

_FIRST_EPISODES, _MOST_EPISODES = 4, 64  # on entry, and in each round of halving
_CONFIRMING, _CONFIRMING_SHARE = (16, 100), 0.1  # the fewest and most episodes, and of the budget


class AtTheCeiling(Exception):
    """The best finalist got the highest return there is, in every one of many episodes."""


class Entry(NamedTuple):
    law: Law
    origin: Origin
    returns: list[float]
    visited: set[int]  # the regions that were in force in those episodes
    found_at: int = 0  # the steps spent when it entered


@dataclass
class Finalists:
    """The entries stand best first, and the first is the simulator's `best`."""

    simulator: Simulator
    seeds: np.ndarray
    ceiling: float = np.nan
    entries: list[Entry] = field(default_factory=list)

    def add(self, law: Law, origin: Origin = "imitation") -> list[float]:
        entry = Entry(law, origin, [], set())
        self._test([entry], _FIRST_EPISODES)
        self.entries.append(entry._replace(found_at=self.simulator.spent))
        self._rank()
        return entry.returns

    def stop_at_the_ceiling(self) -> None:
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
        """Successive halving on fresh episodes, since a few lucky ones flatter a law."""
        simulator = self.simulator
        with suppress(OutOfSteps):
            for kept, rounds_left in ((6, 3), (3, 2), (2, 1)):
                self.entries = self.entries[:kept]
                if len(self.entries) < 2:
                    return
                each = simulator.left // (rounds_left * len(self.entries) * simulator.task.horizon)
                if each:
                    progress("testing the finalists", simulator.spent, simulator.budget)
                    self._test(self.entries, min(each, _MOST_EPISODES))
                    self._rank()

    def _test(self, entries: list[Entry], count: int) -> None:
        """Several laws fail in ways that few episodes show. So where theirs end early, they get
        more, until those have taken as many steps as `count` full ones."""
        simulator, each = self.simulator, len(entries) * self.simulator.task.horizon
        end, done = simulator.spent + count * each, 0
        while count:
            self._extend(entries, count)
            done, several = done + count, any(entry.law.switches for entry in entries)
            count = min((end - simulator.spent) // each, _MOST_EPISODES - done) * several

    def _extend(self, entries: list[Entry], count: int) -> None:
        done, laws = max(len(entry.returns) for entry in entries), [entry.law for entry in entries]
        seeds = self.seeds[done : done + count]
        horizon, switches = self.simulator.task.horizon, any(law.switches for law in laws)
        results = self.simulator.run(laws, seeds, horizon, keep_states=switches)
        for index, result in enumerate(results):
            entry = entries[index // len(seeds)]
            entry.returns.append(result.total)
            if result.states is not None:
                entry.visited.update(entry.law.numpy().region(result.states).tolist())

    def _rank(self) -> None:
        self.entries.sort(key=lambda entry: -mean_return(entry.returns))
        self.simulator.best = self.entries[0].law
