"""How a batch of episodes fares with the safe box and each requirement."""

from dataclasses import dataclass

import numpy as np

from distill.loops.open_loop import OpenLoop
from distill.plants.plant import Plant
from distill.plants.requirements import Condition
from distill.sim.flow import Flow
from distill.sim.minima import least_margins, margins_of


@dataclass(frozen=True)
class Monitor:
    """Of B episodes. Its entries follow `plant.checks`, so the safe box comes first."""

    plant: Plant
    margins: tuple[np.ndarray, ...]  # each [B, K]: the least so far, or for `by` the best sample's
    broken_at: np.ndarray  # [B, checks], in steps, or inf

    @classmethod
    def start(cls, plant: Plant, count: int) -> "Monitor":
        margins = tuple(
            np.full((count, len(each.clauses)), -np.inf if schedule.some else np.inf)
            for each, schedule in plant.checks
        )
        return cls(plant, margins, np.full((count, len(margins)), np.inf))

    def __getitem__(self, rows: np.ndarray) -> "Monitor":
        return Monitor(self.plant, tuple(each[rows] for each in self.margins), self.broken_at[rows])

    def __setitem__(self, rows: np.ndarray, other: "Monitor") -> None:
        self.broken_at[rows] = other.broken_at
        for ours, theirs in zip(self.margins, other.margins, strict=True):
            ours[rows] = theirs

    @property
    def ended(self) -> np.ndarray:
        """Which episodes [B] have left the safe box, or are no longer finite."""
        return self.broken_at[:, 0] < np.inf

    @property
    def failed_at(self) -> np.ndarray:
        """When [B] the first thing broke."""
        return self.broken_at.min(1)

    @property
    def failures(self) -> np.ndarray:
        """How many things [B] have broken."""
        return (self.broken_at < np.inf).sum(1)

    def watch(
        self, step: int, before: np.ndarray, after: np.ndarray, held: np.ndarray,
        path: tuple[Flow, np.ndarray] | None,
    ) -> None:  # fmt: skip
        """Take in one period. A continuous plant gives its `path`, with the states at substeps."""
        for index, (requirement, schedule) in enumerate(self.plant.checks):
            if not requirement.clauses:
                continue
            if schedule.opens(step):
                self._at_sample(index, step, margins_of(requirement, before, held))
            if (part := schedule.part(step)) and schedule.dense and path:
                least, share = least_margins(requirement, *path, *part)
                np.minimum(self.margins[index], least, out=self.margins[index])
                self._break(index, step + share)
            elif part:
                self._at_sample(index, step + 1, margins_of(requirement, after, held))
            if schedule.some and requirement.window.last <= step + 1:
                missed = (self.margins[index] < 0).any(1)
                self._break(index, np.where(missed, requirement.window.last, np.inf))

    def _at_sample(self, index: int, step: int, margins: np.ndarray) -> None:
        (requirement, schedule), known = self.plant.checks[index], self.margins[index]
        if schedule.some and isinstance(requirement, Condition):
            met, was_met = (margins >= 0).all(1), (known >= 0).all(1)
            wider = requirement.written_margin(margins) > requirement.written_margin(known)
            better = np.where(met == was_met, wider, met)
            known[better] = margins[better]
        else:
            np.minimum(known, margins, out=known)
            if margins.min() < 0:
                self._break(index, np.where((margins < 0).any(1), step, np.inf))

    def _break(self, index: int, times: np.ndarray) -> None:
        np.minimum(self.broken_at[:, index], times, out=self.broken_at[:, index])

    def end(self, lost: np.ndarray, step: int) -> None:
        """End those episodes [B] too. One that has ended cannot meet a requirement still open."""
        self._break(0, np.where(lost, step, np.inf))
        for index, each in enumerate(self.plant.requirements, 1):
            reached = each.window.some and (self.margins[index] >= 0).all(1)
            cut = self.ended & np.logical_not(reached) & (each.window.last > step)
            self._break(index, np.where(cut, step, np.inf))

    def failure(self, row: int, loop: OpenLoop, state: np.ndarray) -> str:
        """What an episode broke first. `state` is the last of its `loop`."""
        plant, times, x = self.plant, self.broken_at[row], loop.split(state)[0]
        if not np.isfinite(x).all() and np.ceil(times[0]) == np.ceil(times.min()):
            return plant.safe.broken(x)
        if index := int(times.argmin()):
            return plant.requirements[index - 1].text
        if (self.margins[0][row] < 0).any():
            return plant.safe.clause_name(int(self.margins[0][row].argmin()))
        lost = loop.lacking_a_value(state)
        return f"{lost[0].partition('.')[2] if lost else 'the cost'} is finite"
