"""Following a batch of sets through the closed loop, one period at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.plants.requirements import Window
from distill.plants.stepping import MAX_SUBSTEPS
from distill.sim.linearisation import tangent_under
from distill.verification.reach.checks import Bound, Check
from distill.verification.reach.forms import FORMS, Form, stack
from distill.verification.reach.motion import Motion, Mover, parts
from distill.verification.reach.rounding import HUGE, TINY
from distill.verification.reach.switching import contest_of
from distill.verification.reach.zonotopes import Zonotopes

_RATE_PER_SUBSTEP = 0.4
_EARLY = 2  # periods, in which derivatives are worth their cost
_DIRECT = 0.1  # how much a set's own width counts beside the errors, in choosing where to split
_TORN = 0.2  # of a doubt, that is put down to each fork behind it


@dataclass
class Doubts:
    """For P sets: what could not be shown first, and what might help."""

    time: np.ndarray  # [P] in steps, or inf where there is no doubt
    what: np.ndarray  # [P], the bound or requirement; None where the set itself was lost
    scores: (
        np.ndarray
    )  # [P, J]: what halving each of the set's generators, or the substep, may gain
    corner: np.ndarray  # [P, J − 1], the start that looks worst, as ±1 for each generator
    short: np.ndarray  # [P], by how much the bound is below zero; 0 if that is not known

    @classmethod
    def none(cls, count: int, leads: int) -> "Doubts":
        scores, corner = np.zeros((count, leads + 1)), np.zeros((count, leads))
        return cls(np.full(count, np.inf), np.full(count, None), scores, corner, np.zeros(count))

    def __getitem__(self, rows: np.ndarray) -> "Doubts":
        return Doubts(*(column[rows] for column in vars(self).values()))

    def __setitem__(self, rows: np.ndarray, other: "Doubts") -> None:
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            ours[rows] = theirs

    @classmethod
    def of_bound(cls, time: float, check: Check, bound: Bound, sets: Zonotopes) -> "Doubts":
        along = (bound.slopes[:, None] @ sets.generators)[:, 0]
        scores = (np.abs(along)[:, None] @ sets.blame)[:, 0] + bound.blame
        scores[:, :-1] += _DIRECT * np.abs(along[:, : sets.leads])
        scores = np.where(
            np.isfinite(scores).all(1)[:, None], scores, cls.of_sets(time, sets).scores
        )
        corner, names = (
            -np.sign(np.nan_to_num(along[:, : sets.leads])),
            np.array(check.names, object),
        )
        return cls(
            np.full(len(sets), time), names[bound.term], scores, corner, np.nan_to_num(-bound.low)
        )

    @classmethod
    def of_sets(cls, time: float, sets: Zonotopes) -> "Doubts":
        """Where sets are about to be lost, every row's width counts alike."""
        shares = np.nan_to_num(np.abs(sets.generators) / sets.rough.radius[..., None]).sum(1)
        doubts = cls.none(len(sets), sets.leads)
        doubts.time[:], doubts.scores = time, np.nan_to_num((shares[:, None] @ sets.blame)[:, 0])
        doubts.scores[:, :-1] += _DIRECT * shares[:, : sets.leads] / sets.centre.shape[1]
        return doubts


class Period(NamedTuple):
    doubts: Doubts
    hull: np.ndarray  # [2, P, n], of the states from the last sample to this one
    least: np.ndarray  # [P, C], each check's lower bound; inf where it did not apply


def first_substeps(plant: Plant, law: Law) -> int:
    """A power of two, so that the substep is exact, and enough for the plant's fastest rate."""
    if not plant.continuous:
        return 1
    rates = tangent_under(plant, law, plant.initial.mean(0)).dynamics.A
    needed = (
        np.abs(np.linalg.eigvals(np.abs(rates))).max()
        * (plant.interface.dt or 0)
        / _RATE_PER_SUBSTEP
    )
    return int(2 ** math.ceil(math.log2(np.clip(needed, 1, MAX_SUBSTEPS))))


class Flowpipe:
    """`sets` have a row for each state, and one for the actuator's gain.

    With `lasting`, only what has no end is checked, and from the first step on.
    """

    def __init__(
        self, plant: Plant, law: Law, sets: Zonotopes, substeps: int, lasting: bool = False
    ) -> None:
        self._plant, self._law, self._substeps = plant, law, substeps
        self.sets, self.steps, self._motion = sets, 0, None
        # Substeps that are shorter than the plant needs share their errors' generators.
        self._sharing = max(substeps // first_substeps(plant, law), 1)
        checks = Check.all_of(plant)
        self._checks = [
            (c, Window(acting=c.window.acting) if lasting else c.window)
            for c in checks
            if c.window.last == np.inf or not lasting
        ]
        self._best = np.full((len(sets), len(self._checks)), -np.inf)  # of those with `by`
        self._nearest = [Doubts.none(len(sets), sets.leads) for _ in self._checks]
        self._allowed = np.ones((len(sets), law.regions), bool)  # for the coming period
        self._forks = np.zeros((len(sets), sets.leads + 1))  # shared out among the generators

    _motion: Motion | None

    def keep(self, rows: np.ndarray) -> None:
        self.sets, self._best = self.sets[rows], self._best[rows]
        self._motion = self._motion and self._motion.pick(rows)
        self._nearest = [doubts[rows] for doubts in self._nearest]
        self._allowed, self._forks = self._allowed[rows], self._forks[rows]

    @np.errstate(all="ignore")
    def fork(self, may: np.ndarray) -> np.ndarray:
        """Copy each set that `may` [P] and lies across a jump, once for each region it may be in.

        For one period, each copy follows its own region's law. Gives the row that each came from.
        """
        seen = self._plant.observe(self.sets.region.variables()[: self._plant.states], FORMS)
        contest = contest_of(self._law, seen, self._allowed)
        torn = may & contest.torn
        (whole,), (copied, region) = np.nonzero(~torn), np.nonzero(contest.possible & torn[:, None])
        self.keep(rows := np.append(whole, copied))
        self._allowed[len(whole) :] = region[:, None] == np.arange(self._law.regions)
        self._forks[len(whole) :] += contest.shares[copied]
        return rows

    @np.errstate(all="ignore")
    def advance(self) -> Period:
        plant, before, n = self._plant, self.sets, self._plant.states
        sets, count = self._with_inputs(before), len(before)
        period = Period(
            Doubts.none(count, sets.leads), _hull(sets, n), np.full(self._best.shape, np.inf)
        )
        if not self.steps:
            self._at_sample(period, sets, 0)
        self._with_new_action(period, sets)
        if plant.continuous:
            sets = self._through_substeps(period, sets)
        else:
            following = plant.transition(*parts(sets.region.variables(), plant.dynamics), FORMS)
            sets = sets.with_rows(0, following)
            _widen(period.hull, _hull(sets, n))
        self.steps += 1
        self._at_sample(period, sets, self.steps)
        self.sets = sets.first(n + 1)
        lost = sets.lost
        if plant.observations:
            seen = plant.observe(self.sets.region.variables()[:n], FORMS)
            lost = lost | ~(seen.size + seen.error < HUGE).all(1)
        if (lost := lost & ~(period.doubts.short > 0)).any():
            doubts = Doubts.of_sets(self.steps, before[lost])
            doubts.time = np.minimum(doubts.time, period.doubts.time[lost])
            if self._motion:  # a tube that could not be found asks for a shorter substep too
                doubts.scores[:, -1] += doubts.scores.max(1) + TINY
            period.doubts[lost] = doubts
        period.doubts.scores += _TORN * period.doubts.short[:, None] * self._forks
        self._allowed[:] = True
        return period

    def _with_inputs(self, sets: Zonotopes) -> Zonotopes:
        plant, z = self._plant, sets.region.variables()
        x, gain = z[: plant.states], z[plant.states :]
        law, seen = self._law, plant.observe(x, FORMS)
        if law.switches:
            outputs = contest_of(law, seen, self._allowed).enclosure()
        else:
            outputs = law.outputs(seen, FORMS)
        action = plant.act(outputs, gain, FORMS)
        bound = plant.noise_bound[None]
        noise = Form(
            None, np.zeros((1, 1, 1)), 0 * bound, bound, bound, np.array([-bound, bound]), x.blame
        )
        return sets.with_rows(plant.states + 1, stack([action, noise]))

    def _through_substeps(self, period: Period, sets: Zonotopes) -> Zonotopes:
        count, n, early = self._substeps, self._plant.states, self.steps < _EARLY
        mover = Mover(self._plant.dynamics, (self._plant.interface.dt or 0) / count)
        for substep in range(count):
            start = sets
            motion = self._motion = mover(start.rough, self._motion)
            sets = start.with_rows(0, motion.end(start.rough), bool(substep % self._sharing))
            for ends in (start, sets):
                _widen(period.hull, _hull(ends, n) + np.array([-motion.curve, motion.curve]))
            for index, (check, window) in enumerate(self._checks):
                if shares := self._part_of(window, substep):
                    bound = check.between(start, sets, motion, shares, mover.h, early)
                    time = self.steps + (substep + shares[1]) / count
                    self._note(period, index, time, bound, sets)
        return sets

    def _part_of(self, window: Window, substep: int) -> tuple[float, float] | None:
        """The shares of a substep that lie in a window. A lone sample is `_at_sample`'s."""
        part = window.within(self.steps)
        if window.some or not part or part in ((0, 0), (1, 1)):
            return None
        first, last = (self._substeps * share - substep for share in part)
        overlaps = 0 <= first <= 1 if first == last else first < 1 and last > 0
        return (max(first, 0), min(last, 1)) if overlaps else None

    def _with_new_action(self, period: Period, sets: Zonotopes) -> None:
        for index, (check, window) in enumerate(self._checks):
            if window.acting and window.first <= self.steps <= window.last:
                self._note(period, index, self.steps, check.at(sets), sets)

    def _at_sample(self, period: Period, sets: Zonotopes, step: int) -> None:
        for index, (check, window) in enumerate(self._checks):
            apart = window.acting and not self._plant.continuous  # a state goes with its own action
            if apart or not window.first <= step <= window.last:
                continue
            if window.some:
                self._toward_a_goal(period, index, step, sets)
            elif (
                not self._plant.continuous or step == window.first
            ):  # else a substep has covered it
                self._note(period, index, step, check.at(sets), sets)

    def _toward_a_goal(self, period: Period, index: int, step: int, sets: Zonotopes) -> None:
        (check, window), best, nearest = (
            self._checks[index],
            self._best[:, index],
            self._nearest[index],
        )
        if (best >= 0).all():
            return
        bound = check.at(sets)
        if (better := (bound.low > best) | (nearest.time == np.inf)).any():
            nearest[better] = Doubts.of_bound(window.last, check, bound, sets)[better]
        np.fmax(best, bound.low, out=best)
        if step == window.last:
            missed = (best < 0) & (period.doubts.time == np.inf)
            period.doubts[missed] = nearest[missed]

    def _note(self, period: Period, index: int, time: float, bound: Bound, sets: Zonotopes) -> None:
        period.least[:, index] = np.minimum(period.least[:, index], bound.low)
        if (new := ~(bound.low >= 0) & (period.doubts.time == np.inf)).any():
            own = Bound(*(column[new] for column in bound))
            period.doubts[new] = Doubts.of_bound(time, self._checks[index][0], own, sets[new])


def _hull(sets: Zonotopes, n: int) -> np.ndarray:
    centre, radius = sets.centre[:, :n], sets.rough.radius[:, :n]
    return np.array([centre - radius, centre + radius])


def _widen(hull: np.ndarray, other: np.ndarray) -> None:
    hull[0], hull[1] = np.minimum(hull[0], other[0]), np.maximum(hull[1], other[1])
