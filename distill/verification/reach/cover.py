"""Covering the initial box with pieces whose flowpipes all meet what is required."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distill.core.progress import progress
from distill.laws.law import Law
from distill.plants.disturbances import SquareWave
from distill.plants.plant import Plant
from distill.plants.stepping import MAX_SUBSTEPS
from distill.sim.starts import Starts
from distill.verification.reach.budget import Budget, OutOfBudget
from distill.verification.reach.flowpipe import Doubts, Flowpipe, Period, first_substeps
from distill.verification.reach.rounding import EPS
from distill.verification.reach.traps import Traps
from distill.verification.reach.zonotopes import Zonotopes
from distill.verification.replay import replay
from distill.verification.verdicts import Refuted

_NUMBERS_PER_BATCH = 1 << 16  # pieces times the square of their rows
_SMALLEST_BATCH = 64  # fewer pieces take about as long
_SUSPECTS = 32  # pieces of a round that are searched for a counterexample
_HOPELESS = 10  # times what splitting may gain
_SMALLEST = 1e-12  # of the initial box
_MOST_BRANCHES = 8  # of one piece, from which on a switch is enclosed and no longer followed


class Pieces(NamedTuple):
    """Boxes of starts, with the actuator's gain as their last entry."""

    low: np.ndarray  # [P, n + 1]
    high: np.ndarray  # [P, n + 1]
    owner: np.ndarray  # [P], the interval of gains that each was cut from
    covered: np.ndarray  # [P], the steps up to which it is known to be safe

    @classmethod
    def of(cls, plant: Plant, gains: np.ndarray) -> "Pieces":
        """The initial box, for each interval of `gains` [Q, 2]."""
        low, high = (
            np.column_stack([np.tile(side, (len(gains), 1)), own])
            for side, own in zip(plant.initial, gains.T, strict=True)
        )
        return cls(low, high, np.arange(len(gains)), np.zeros(len(gains)))

    def pick(self, rows: np.ndarray | slice) -> "Pieces":
        return Pieces(*(column[rows] for column in self))

    def zonotopes(self, axes: np.ndarray) -> Zonotopes:
        centre, radius = middle_and_radius(self.low, self.high)
        return Zonotopes.spanned(centre, radius[..., None] * np.eye(centre.shape[1])[:, axes])

    def halved(self, axis: np.ndarray) -> "Pieces":
        """Each along its own `axis` [P]. The lower halves come first."""
        cut, middle = np.eye(self.low.shape[1], dtype=bool)[axis], (self.low + self.high) / 2
        lower = self._replace(high=np.where(cut, middle, self.high))
        upper = self._replace(low=np.where(cut, middle, self.low))
        return Pieces(*map(np.concatenate, zip(lower, upper, strict=True)))


def middle_and_radius(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unlike that of `forms`, it leaves a side with no width at exactly zero."""
    middle = (low + high) / 2
    return middle, np.maximum(high - middle, middle - low) * (1 + EPS)


@dataclass(frozen=True)
class Open:
    """The earliest doubt that is left. Everything holds for `covered` steps."""

    covered: int
    time: float  # in steps
    what: str | None  # None where the enclosure itself grew too wide
    out_of_budget: bool


@dataclass
class Outline:
    """Of the pieces that closed, for each period: the states' bounds, and each check's margin."""

    hull: np.ndarray  # [T, 2, n]
    least: np.ndarray  # [T, C]

    def add(self, step: int, period: Period, closed: np.ndarray) -> None:
        (low, high), least = self.hull[step], self.least[step]
        np.minimum(low, period.hull[0, closed].min(0, initial=np.inf), out=low)
        np.maximum(high, period.hull[1, closed].max(0, initial=-np.inf), out=high)
        np.minimum(least, period.least[closed].min(0, initial=np.inf), out=least)


class Cover:
    """Every piece is followed for `steps`. With `traps`, it must come into one by then."""

    def __init__(
        self,
        plant: Plant,
        law: Law,
        steps: int,
        traps: Traps | None,
        budget: Budget,
        outline: Outline | None = None,
    ) -> None:
        self._plant, self._law, self._steps, self._traps = plant, law, steps, traps
        self._budget, self._outline, self._substeps = budget, outline, first_substeps(plant, law)
        self.closed = 0  # pieces

    def run(self, pieces: Pieces) -> Refuted | Open | None:
        """None once every piece has closed. Each round splits those that did not."""
        whole = (pieces.high - pieces.low).max(0)
        self._axes, left = np.flatnonzero(whole), Open(0, 0, None, True)
        while True:
            try:
                doubts = self._follow_all(pieces)
            except OutOfBudget:
                return Open(left.covered, left.time, left.what, out_of_budget=True)
            rows = np.flatnonzero(doubts.time < np.inf)
            self.closed += len(pieces.owner) - len(rows)
            if not len(rows):
                return None
            pieces, doubts = pieces.pick(rows), doubts[rows]
            pieces = pieces._replace(covered=np.maximum(pieces.covered, np.ceil(doubts.time) - 1))
            if refuted := self._counterexample(pieces, doubts):
                return refuted
            first = int(pieces.covered.argmin())
            left = Open(
                int(pieces.covered[first]), doubts.time.item(first), doubts.what[first], False
            )
            scores, wide = doubts.scores.copy(), pieces.high - pieces.low > _SMALLEST * whole
            scores[:, :-1] *= wide[:, self._axes]
            scores[:, -1] *= self._plant.continuous and self._substeps < MAX_SUBSTEPS
            if not (_HOPELESS * scores.sum(1) > doubts.short).all():
                return left
            pieces = self._refined(pieces, scores)
            if not self._budget.allows(len(pieces.owner), doubts.time.mean() * self._substeps):
                return Open(left.covered, left.time, left.what, out_of_budget=True)

    def _refined(self, pieces: Pieces, scores: np.ndarray) -> Pieces:
        """Halve what is most to blame: the substep, or each piece's axis. Fill a small batch."""
        scores, widths = scores / scores.sum(1, keepdims=True), scores.shape[1] - 1
        if shorter := scores[:, -1].mean() >= scores[:, :-1].max(1, initial=0).mean():
            self._substeps *= 2
        scores, due = scores[:, :-1], not shorter
        while widths and (due or 2 * len(scores) <= _SMALLEST_BATCH):
            best, due = scores.argmax(1), False
            scores[np.arange(len(scores)), best] /= 2.5
            pieces, scores = pieces.halved(self._axes[best]), np.tile(scores, (2, 1))
        return pieces

    def _follow_all(self, pieces: Pieces) -> Doubts:
        count, rows = len(pieces.owner), self._plant.states + self._plant.interface.actions.size + 1
        doubts = Doubts.none(count, len(self._axes))
        size = max(_NUMBERS_PER_BATCH // rows**2, _SMALLEST_BATCH)
        for part in np.array_split(np.arange(count), -(-count // size)):
            doubts[part] = self._follow(pieces.pick(part), count)
        return doubts

    def _follow(self, pieces: Pieces, among: int) -> Doubts:
        """`live` holds the piece behind each set. One that forks closes once all its sets have."""
        plant, budget, live = self._plant, self._budget, np.arange(len(pieces.owner))
        pipe = Flowpipe(plant, self._law, pieces.zonotopes(self._axes), self._substeps)
        doubts, drawn = Doubts.none(len(live), len(self._axes)), []
        finish = np.full(len(live), np.inf if self._traps else self._steps)
        while len(live):
            if self._traps:
                due = pipe.steps + self._traps.wait_of(pipe.sets, pieces.owner[live])
                finish = np.minimum(finish, due.clip(min=plant.steps_to_prove))
            if self._law.switches:
                rows = pipe.fork(np.bincount(live)[live] < _MOST_BRANCHES)
                live, finish = live[rows], finish[rows]
            budget.spend(len(live), self._substeps)
            detail = f"{self.closed:,} pieces closed, {among:,} open"
            progress("proving", budget.spent, budget.total, detail)
            period = pipe.advance()
            if self._outline:
                drawn.append((live, period))
            late = (finish == np.inf) & (period.doubts.time == np.inf)
            if pipe.steps >= self._steps and late.any():
                period.doubts[late] = Doubts.of_sets(pipe.steps, pipe.sets[late])
            if (period.doubts.time < np.inf).any():
                order = period.doubts.time.argsort(kind="stable")
                earliest = order[np.unique(live[order], return_index=True)[1]]
                doubts[live[earliest]] = period.doubts[earliest]
            if not (on := (doubts.time[live] == np.inf) & (pipe.steps < finish)).all():
                live, finish = live[on], finish[on]
                pipe.keep(on)
        for step, (rows, period) in enumerate(drawn):
            assert self._outline is not None
            self._outline.add(step, period, doubts.time[rows] == np.inf)
        return doubts

    def _counterexample(self, pieces: Pieces, doubts: Doubts) -> Refuted | None:
        """From the middle and the worst corner of the pieces that splitting would help least."""
        doubtful = doubts.short / (doubts.scores.sum(1) + 1e-300)
        rows = np.argsort(-doubtful, kind="stable")[:_SUSPECTS]
        low, high = pieces.low[rows], pieces.high[rows]
        side = np.zeros_like(low)
        side[:, self._axes], middle = doubts.corner[rows], (low + high) / 2
        points = np.vstack([np.where(side > 0, high, np.where(side < 0, low, middle)), middle])
        d = len(self._plant.disturbed)
        pushes = [
            SquareWave(np.full(d, sign), np.full(d, np.inf)) for sign in (1, -1)[: 1 + bool(d)]
        ]
        points, each = np.tile(points, (len(pushes), 1)), np.repeat(np.array(pushes), len(points))
        starts = Starts(points[:, :-1], np.zeros(len(points), int), points[:, -1], each)
        steps = min(math.ceil(doubts.time[rows].max()) + 1, self._steps)
        return replay(self._plant, self._law, starts, steps, steps)
