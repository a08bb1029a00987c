"""Covering a set of starts with pieces whose flowpipes all meet what is required."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distill.core.progress import progress
from distill.plants.stepping import MAX_SUBSTEPS
from distill.verification.reach.budget import OutOfBudget
from distill.verification.reach.flowpipe import Flowpipe, Segment
from distill.verification.reach.obligations import Obligations
from distill.verification.reach.origins import Origin
from distill.verification.reach.periods import joined_hull
from distill.verification.reach.problem import MOST_GENERATORS, Problem, Resolution
from distill.verification.reach.zonotopes import LEAP, ORDER, SETTINGS, SUBSTEP

_NUMBERS_PER_BATCH = 1 << 16  # pieces times the square of their rows
_SMALLEST_BATCH, _NUMBERS_FOR_FREE = 32, 1 << 12  # fewer pieces take about as long
_SUSPECTS = 32  # pieces of a round that are searched for a counterexample
_HOPELESS = 10  # times what a finer proof may gain
_FAR = 0.25  # of that, from which on one refinement is unlikely to do
_STALLED_ROUNDS, _STALLED_PIECES = 3, 128  # after which, and with which, it gives up
_FROM_FIRST_TO_LAST = 3  # times the work up to the first piece that closes
_SMALLEST = 1e-12  # of the initial box, and of a leap's tolerance
_MOST_BRANCHES = 8  # of one piece, from which on a switch is enclosed and no longer followed
_MOST_PARTS = 48  # the same, for a piece that has cuts
_SHORT = 0.25  # of the longest run so far. Pieces that fail by then are refined on short trials.
_LONG = 100  # steps, from which on leaps repay the attempts that fail


class Pieces(NamedTuple):
    """Boxes in the coordinates of an `Origin`."""

    low: np.ndarray  # [P, D]
    high: np.ndarray  # [P, D]
    cell: np.ndarray  # [P], the origin's in which it lies
    covered: np.ndarray  # [P], the steps up to which it is known to be safe
    hurdle: np.ndarray  # [P], the steps of a short trial that it should pass first, or 0

    def joined(self, other: "Pieces") -> "Pieces":
        return Pieces(*map(np.concatenate, zip(self, other, strict=True)))

    def pick(self, rows: np.ndarray) -> "Pieces":
        return Pieces(*(column[rows] for column in self))

    def halved(self, axis: np.ndarray) -> "Pieces":
        """Each along its own `axis` [P]. The lower halves come first."""
        cut, middle = np.eye(self.low.shape[1], dtype=bool)[axis], (self.low + self.high) / 2
        lower = self._replace(high=np.where(cut, middle, self.high))
        upper = self._replace(low=np.where(cut, middle, self.low))
        return Pieces(*map(np.concatenate, zip(lower, upper, strict=True)))


@dataclass(frozen=True)
class Suspects:
    """Starts [S, D] that may fail within so many steps."""

    starts: np.ndarray
    steps: int


@dataclass(frozen=True)
class Stop:
    """The earliest obligation that is still open. Everything holds for `covered` steps."""

    covered: int = 0
    time: float = 0  # in steps
    what: str | None = None  # None where the enclosure itself grew too wide
    out_of_budget: bool = True


@dataclass
class Outline:
    """Of the pieces that closed, for each period: the states' bounds, and each check's margin."""

    hull: np.ndarray  # [T, 2, n]
    least: np.ndarray  # [T, C]

    def add(self, step: int, segment: Segment, closed: np.ndarray) -> None:
        steps = slice(step - segment.steps, step)
        low, high, least = self.hull[steps, 0], self.hull[steps, 1], self.least[steps]
        np.minimum(low, segment.hull[0, closed].min(0, initial=np.inf), out=low)
        np.maximum(high, segment.hull[1, closed].max(0, initial=-np.inf), out=high)
        np.minimum(least, segment.least[closed].min(0, initial=np.inf), out=least)


class Cover:
    """Every piece is followed for `steps`, or until its `origin` says that it is finished.

    If it `must_settle`, a piece that is not finished by then stays open.
    """

    def __init__(
        self,
        problem: Problem,
        origin: Origin,
        steps: int,
        must_settle: bool = False,
        outline: Outline | None = None,
    ) -> None:
        self._problem, self._origin, self._steps = problem, origin, steps
        self._must_settle, self._outline = must_settle, outline
        self._resolution, self._axes = origin.resolution, origin.axes
        self._whole = origin.cells[1].max(0) - origin.cells[0].min(0)
        self._leaps = steps >= (10 * _LONG if outline else _LONG)  # a leap's tube is wide to draw
        self._longest = 0  # steps that a batch was followed for
        self.closed = self.open = 0  # pieces
        self.reach = _nothing(problem.loop.moving)  # a box around their sets, after each advance
        self.stop: Stop | None = Stop()  # None once every piece has closed

    def rounds(self) -> Iterator[Suspects]:
        """Each round splits the pieces that did not close, and first names their worst starts."""
        pieces, budget = self._first_pieces(), self._problem.budget
        history: list[tuple[int, float, float]] = []
        passed = 0  # pieces, whether to the end or only their trial
        while len(pieces.cell):
            trial, spent = int(pieces.hurdle.max()), budget.spent
            due = pieces.hurdle > 0 if trial else pieces.hurdle == 0
            pieces, waiting = pieces.pick(due), pieces.pick(~due)
            try:
                obligations = self._follow_all(pieces, trial)
            except OutOfBudget:
                return
            rows, share = np.flatnonzero(obligations.open), (budget.spent - spent) / due.sum()
            passed += int(due.sum()) - len(rows)
            if trial:
                through = pieces.pick(~obligations.open)
                waiting = waiting.joined(through._replace(hurdle=0 * through.hurdle))
            else:
                self.closed += int(due.sum()) - len(rows)
            if not len(rows):
                pieces = waiting
                continue
            pieces, obligations = pieces.pick(rows), obligations[rows]
            hurdle = 2 * np.ceil(obligations.time) + 2
            pieces = pieces._replace(
                covered=np.maximum(pieces.covered, np.ceil(obligations.time) - 1),
                hurdle=np.where(hurdle <= _SHORT * self._longest, hurdle, 0),
            )
            first, gains = int(pieces.covered.argmin()), self._possible(pieces, obligations.gains)
            hopeful = bool((_HOPELESS * gains.sum(1) > obligations.shortfall).all())
            history.append((passed, pieces.covered.mean(), obligations.shortfall.max()))
            hopeful &= len(rows) < _STALLED_PIECES or not _stalled(history)
            self.stop = Stop(
                int(waiting.covered.min(initial=pieces.covered[first])),
                obligations.time.item(first),
                obligations.what[first],
                hopeful,
            )
            self.open = len(rows)
            yield self._suspects(pieces, obligations)
            to_come = share * len(rows)
            if not passed and len(rows) >= _STALLED_PIECES:
                to_come = _FROM_FIRST_TO_LAST * budget.spent
            if not hopeful or budget.spent + to_come > budget.total:
                return
            far = not passed and np.median(obligations.doubt) > _FAR
            pieces = waiting.joined(self._refined(pieces, gains, 2 if far else 1))
        self.stop = None

    def _first_pieces(self) -> Pieces:
        low, high = self._origin.cells
        return self._narrowed(Pieces(low, high, np.arange(len(low)), *np.zeros((2, len(low)))))

    def _narrowed(self, pieces: Pieces) -> Pieces:
        low, high = self._origin.narrowed(np.array([pieces.low, pieces.high]))
        return pieces._replace(low=low, high=high).pick(~(low > high).any(1))

    def _possible(self, pieces: Pieces, gains: np.ndarray) -> np.ndarray:
        """Without the gains of what cannot be made any finer."""
        order, tolerance, substeps, _, early_factor = self._resolution
        finer = np.ones(gains.shape, bool)
        finer[:, :-SETTINGS] = (pieces.high - pieces.low > _SMALLEST * self._whole)[:, self._axes]
        finer[:, ORDER], finer[:, LEAP] = order < MOST_GENERATORS, tolerance > _SMALLEST
        finer[:, SUBSTEP] = (
            self._problem.loop.plant.continuous and substeps * early_factor < MAX_SUBSTEPS
        )
        return np.asarray(gains * finer)

    def _refined(self, pieces: Pieces, gains: np.ndarray, times: int) -> Pieces:
        """Halve each piece along its best axis, unless a finer resolution gains more.

        A small batch takes no longer than a larger one, so its pieces are halved again.
        """
        gains = gains / gains.sum(1, keepdims=True)
        settings, gains = gains[:, -SETTINGS:].mean(0), gains[:, :-SETTINGS]
        finer = settings >= max(gains.max(1, initial=0).mean(), settings.max() / 2)
        order, tolerance, substeps, early_steps, early_factor = self._resolution
        if finer[SUBSTEP] and pieces.hurdle.all():
            early_steps, early_factor = max(early_steps, int(pieces.hurdle.max())), 2 * early_factor
        elif finer[SUBSTEP]:
            substeps *= 2
        order, tolerance = order * (2 if finer[ORDER] else 1), tolerance / (4 if finer[LEAP] else 1)
        self._resolution = Resolution(order, tolerance, substeps, early_steps, early_factor)
        due = times - int(finer.any())
        worth = gains.max(1, initial=0).mean() > settings.max() / 4
        free = min(
            _SMALLEST_BATCH * (1 + self._problem.parametric),
            _NUMBERS_FOR_FREE // self._problem.loop.size**2,
        )
        while gains.size and (due > 0 or (worth and 2 * len(gains) <= free)):
            best, due = gains.argmax(1), due - 1
            gains[np.arange(len(gains)), best] /= 2.5
            pieces, gains = pieces.halved(self._axes[best]), np.tile(gains, (2, 1))
        return self._narrowed(pieces)

    def _follow_all(self, pieces: Pieces, trial: int) -> Obligations:
        count, loop = len(pieces.cell), self._problem.loop
        found = Obligations.none(count, len(self._axes))
        rows = loop.size + loop.plant.interface.actions.size
        size = (
            _NUMBERS_PER_BATCH
            * self._problem.resolution.order
            // (self._resolution.order * rows**2)
        )
        for part in np.array_split(np.arange(count), -(-count // max(size, 2 * _SMALLEST_BATCH))):
            found[part] = self._follow(pieces.pick(part), count, trial)
        return found

    def _follow(self, pieces: Pieces, among: int, trial: int) -> Obligations:
        """To the end, or for the steps of a `trial`.

        `live` holds the piece behind each set. One that forks closes once all its sets have.
        """
        problem, live = self._problem, np.arange(len(pieces.cell))
        starts = self._origin.sets(np.array([pieces.low, pieces.high]))
        pipe = Flowpipe(problem, starts, self._resolution)
        found, drawn = Obligations.none(len(live), len(self._axes)), []
        finish = np.full(len(live), trial or (np.inf if self._must_settle else self._steps))
        reach = _nothing(len(live), problem.loop.moving)
        while len(live):
            finish = np.minimum(finish, self._origin.finish(pipe, pieces.cell[live]))
            if not (on := pipe.steps < finish).all():
                live, finish = live[on], finish[on]
                pipe.keep(on)
                if not len(live):
                    break
            if problem.loop.law.switches or starts.cuts:
                most = _MOST_PARTS if starts.cuts else _MOST_BRANCHES
                rows = pipe.fork(np.bincount(live)[live] < most)
                live, finish = live[rows], finish[rows]
            detail = f"{self.closed:,} pieces closed, {among:,} open"
            progress("proving", problem.budget.spent, problem.budget.total, detail)
            segment = pipe.advance(min(finish.max(), self._steps) if self._leaps else 0)
            new = segment.obligations
            low, high = pipe.sets.rough.hull[..., : problem.loop.moving]
            np.minimum.at(reach[0], live, low)
            np.maximum.at(reach[1], live, high)
            if self._outline and not trial:
                drawn.append((pipe.steps, live, segment))
            if pipe.steps >= self._steps and (late := (finish > pipe.steps) & ~new.open).any():
                new[late] = Obligations.of_sets(pipe.steps, pipe.sets[late])
            if new.open.any():
                order = new.time.argsort(kind="stable")
                earliest = order[np.unique(live[order], return_index=True)[1]]
                found[live[earliest]] = new[earliest]
            if not (on := ~found.open[live] & (pipe.steps < finish)).all():
                live, finish = live[on], finish[on]
                pipe.keep(on)
        self._longest = max(self._longest, pipe.steps)
        if not (trial or found.open.all()):
            low, high = reach[:, ~found.open]
            self.reach = joined_hull(self.reach, np.array([low.min(0), high.max(0)]))
        for step, rows, segment in drawn:
            assert self._outline is not None
            self._outline.add(step, segment, ~found.open[rows])
        return found

    def _suspects(self, pieces: Pieces, obligations: Obligations) -> Suspects:
        """The worst corner and the middle of the pieces that splitting would help least."""
        rows = np.argsort(-obligations.doubt, kind="stable")[:_SUSPECTS]
        low, high = pieces.low[rows], pieces.high[rows]
        side, middle = np.zeros_like(low), (low + high) / 2
        side[:, self._axes] = obligations.corner[rows]
        corners = np.where(side > 0, high, np.where(side < 0, low, middle))
        steps = min(math.ceil(obligations.time[rows].max()) + 1, self._steps)
        return Suspects(np.vstack([corners, middle]), steps)


def _nothing(*shape: int) -> np.ndarray:
    """Empty boxes [2, *shape]."""
    return np.array([np.full(shape, np.inf), np.full(shape, -np.inf)])


def _stalled(history: list[tuple[int, float, float]]) -> bool:
    """From each round's closed pieces, the steps that the others covered, and their shortfall."""
    if len(history) <= _STALLED_ROUNDS:
        return False
    then, now = history[-1 - _STALLED_ROUNDS], history[-1]
    return bool(now[0] == then[0] and now[1] <= then[1] and now[2] >= 0.9 * then[2])
