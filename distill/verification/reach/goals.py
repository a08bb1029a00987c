"""Requirements with `by`, which every trajectory must meet at some sample up to a deadline.

A set that sweeps through its goal may never lie in it whole. Say it meets every case but one. The
trajectories that have not met the goal then have a margin m < 0 in that case. So for them, any
margin at the next sample is at least itself plus λ m, for any λ ≥ 0 (the S-procedure).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distill.verification.reach.checks import Check
from distill.verification.reach.forms import Form
from distill.verification.reach.obligations import Obligations
from distill.verification.reach.rounding import EPS, TINY, of_sum, up
from distill.verification.reach.zonotopes import Zonotopes


class LowerBound(NamedTuple):
    """k margins are at least offset + slopes · ξ, where ξ is a trajectory's place along the leads.
    That place is the same at every sample."""

    offset: np.ndarray  # [P, k]
    slopes: np.ndarray  # [P, k, leads]

    @classmethod
    def of(cls, margins: Form, sets: Zonotopes) -> "LowerBound":
        assert not sets.round_leads
        slopes = margins.slopes @ sets.generators[..., : sets.leads]
        spread, along = sets.region.spread(margins.slopes)[0], np.abs(slopes).sum(2)
        rounding = (EPS + of_sum(sets.leads + sets.centre.shape[1])) * (margins.size + 2 * spread)
        return cls(margins.middle - up(spread - along + margins.error + rounding), slopes)

    def least_where_negative(self, other: "LowerBound") -> np.ndarray:
        """Of each [P, k], on the trajectories whose `other` margin [P, 1] is below zero."""
        overlap = (self.slopes * other.slopes).sum(2) / (np.square(other.slopes).sum(2) + TINY)
        weight = (-overlap).clip(min=0)
        spread = np.abs(self.slopes + weight[..., None] * other.slopes).sum(2)
        rounding = (EPS + of_sum(self.slopes.shape[2])) * (self._size + weight * other._size)
        return np.asarray(self.offset + weight * other.offset - up(spread + rounding))

    @property
    def _size(self) -> np.ndarray:
        return np.asarray(np.abs(self.offset) + np.abs(self.slopes).sum(2))


@dataclass
class Goal:
    """How P sets stand with one such requirement."""

    check: Check
    met: np.ndarray  # [P]
    nearest: Obligations  # of the sample that the least refining would mend
    lacking: LowerBound  # of the one case that the last sample left open; else NaN

    @classmethod
    def of(cls, check: Check, sets: Zonotopes) -> "Goal":
        count, leads = len(sets), sets.leads
        lacking = LowerBound(np.full((count, 1), np.nan), np.zeros((count, 1, leads)))
        return cls(check, np.zeros(count, bool), Obligations.none(count, leads), lacking)

    def __getitem__(self, rows: np.ndarray) -> "Goal":
        lacking = LowerBound(*(part[rows] for part in self.lacking))
        return Goal(self.check, self.met[rows], self.nearest[rows], lacking)

    def look(self, sets: Zonotopes) -> None:
        """At a sample within the window."""
        if self.met.all():
            return
        check, rows = self.check, np.arange(len(sets))
        margins = check.margins(sets.region)
        lower = LowerBound.of(margins, sets)
        of_the_rest = lower.least_where_negative(self.lacking)
        low = np.where(of_the_rest > margins.range[0], of_the_rest, margins.range[0])
        bound = check.decided(low, margins)
        self.met |= bound.low >= 0

        all_necessary = len(check.cases.junction.necessary()) == low.shape[1]
        but_one = all_necessary & ((low >= 0).sum(1) == low.shape[1] - 1)
        offset, slopes = (part[rows, bound.case, None] for part in lower)
        self.lacking = LowerBound(np.where(but_one[:, None], offset, np.nan), slopes)
        here = Obligations.of_bound(check.requirement.window.last, check, bound, sets)
        better = (here.doubt < self.nearest.doubt) | ~self.nearest.open
        self.nearest[better] = here[better]
