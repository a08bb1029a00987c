"""Choosing among a search's laws by their returns on shared, full-length episodes."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distill.core.progress import progress
from distill.fitting.returns.simulator import OutOfSteps, Simulator, mean_return, returns_of
from distill.laws.law import Law

_FIRST_EPISODES, _MOST_EPISODES = 4, 64  # on entry, and in each round of halving


class Entry(NamedTuple):
    law: Law
    returns: list[float]


@dataclass
class Finalists:
    """The entries stand best first, and the first is the simulator's `best`."""

    simulator: Simulator
    seeds: np.ndarray
    entries: list[Entry] = field(default_factory=list)

    def add(self, law: Law) -> list[float]:
        entry = Entry(law, [])
        self._extend([entry], _FIRST_EPISODES)
        self.entries.append(entry)
        self._rank()
        return entry.returns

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
                    self._extend(self.entries, min(each, _MOST_EPISODES))
                    self._rank()

    def _extend(self, entries: list[Entry], count: int) -> None:
        done, laws = len(entries[0].returns), [entry.law for entry in entries]
        seeds = self.seeds[done : done + count]
        results = self.simulator.run(laws, seeds, self.simulator.task.horizon)
        for entry, row in zip(entries, returns_of(results).reshape(len(laws), -1), strict=True):
            entry.returns.extend(row.tolist())

    def _rank(self) -> None:
        self.entries.sort(key=lambda entry: -mean_return(entry.returns))
        self.simulator.best = self.entries[0].law
