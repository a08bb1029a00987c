"""Following a batch of sets through the closed loop: a period at a time, or by leaps."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distill.plants.requirements import Schedule
from distill.verification.reach.checks import Bound
from distill.verification.reach.forms import FORMS
from distill.verification.reach.goals import Goal
from distill.verification.reach.integrator import StepEnclosure
from distill.verification.reach.leaps import Leap
from distill.verification.reach.obligations import Obligations
from distill.verification.reach.period_maps import PeriodMap, with_shadow
from distill.verification.reach.periods import Period, enclose_period, joined_hull, sampled
from distill.verification.reach.problem import Problem, Resolution
from distill.verification.reach.rounding import TINY, length
from distill.verification.reach.saturation import cut_at_limits
from distill.verification.reach.tubes import Tube
from distill.verification.reach.zonotopes import SETTINGS, SUBSTEP, Zonotopes

_FORKED = 0.2  # of a shortfall, that is put down to each fork behind it
_SHORTEST_LEAP, _LONGEST_PAUSE = 8, 256  # steps. A leap costs about three of them.
_NUMBERS_PER_LEAP = 1 << 21
_STEPS_FOR_ONE = 16  # of a leap, that cost as much as one that is taken by itself
_LOOKS_AT_A_GOAL = 64  # the fewest samples of its window at which a `by` is looked at
# Errors that a leap may add in any case, as shares of a step's move and of the state.
_OF_THE_MOVE, _OF_THE_STATE = 1e-3, 1e-12


class Segment(NamedTuple):
    """What a flowpipe went through in one advance."""

    steps: int
    obligations: Obligations
    hull: np.ndarray  # [2, P, n], of the plant's states
    least: np.ndarray  # [P, C], each check's lower bound; inf where it did not apply


class Flowpipe:
    """From starts of the loop, where each check goes by its own schedule. With other `schedules`,
    it is from states that the loop may be in at any later sample."""

    def __init__(
        self,
        problem: Problem,
        sets: Zonotopes,
        resolution: Resolution,
        schedules: list[Schedule | None] | None = None,
    ) -> None:
        sets = problem.starting(sets)
        self._problem, self._resolution, self.sets, self.steps = problem, resolution, sets, 0
        self._from_starts = schedules is None
        self._schedules = schedules or [check.schedule for check in problem.checks]
        count, timed = len(sets), list(enumerate(self._schedules))
        self._goals = {
            i: Goal.of(problem.checks[i], sets) for i, each in timed if each and each.some
        }
        self._throughout = [None if i in self._goals else each for i, each in timed]
        self._substep: StepEnclosure | None = None
        self._allowed = np.ones((count, problem.loop.law.regions), bool)  # for the coming period
        self._forks = np.zeros((count, sets.leads + SETTINGS))  # shared out among the generators
        self._coarsening = np.full(count, 2.0)  # of the errors, that the next leap should expect
        self._leap, self._next_leap, self._pause = _SHORTEST_LEAP, _SHORTEST_LEAP, _SHORTEST_LEAP

    @property
    def yet_to_begin(self) -> bool:
        """Whether its sets are starts, and not yet states that the loop is in."""
        return self._from_starts and not self.steps and self._problem.loop.begins

    def has_met(self, check: int) -> np.ndarray:
        """Which sets [P] have already met that check, which has a `by`."""
        return self._goals[check].met

    def keep(self, rows: np.ndarray) -> None:
        self.sets = self.sets[rows]
        self._goals = {index: goal[rows] for index, goal in self._goals.items()}
        self._substep = self._substep and self._substep.pick(rows)
        self._allowed, self._forks = self._allowed[rows], self._forks[rows]
        self._coarsening = self._coarsening[rows]

    def fork(self, may: np.ndarray) -> np.ndarray:
        """Give each set that `may` [P] one copy for each side of a jump or a limit that it lies
        across. Gives the row that each came from."""
        loop, rows = self._problem.loop, np.arange(len(self.sets))
        if self.sets.centre.shape[1] > loop.size:  # they hold their action, so no law acts
            return rows
        for _ in range(loop.law.actions.size if self.sets.cuts else 0):
            parents, parts = cut_at_limits(loop, self.sets, may[rows])
            if len(parents) == len(rows):
                break
            self.keep(parents)
            self.sets, rows = parts, rows[parents]
        return rows[self._fork_at_jumps(may[rows])] if loop.law.switches else rows

    def _fork_at_jumps(self, may: np.ndarray) -> np.ndarray:
        """For one period, each copy follows its own region's law."""
        opened, guards = sampled(self._problem, self.sets, self._allowed, self.yet_to_begin)
        assert guards is not None
        forked = may & guards.straddling
        (whole,), (copied, region) = (
            np.nonzero(~forked),
            np.nonzero(guards.possible & forked[:, None]),
        )
        self.keep(rows := np.append(whole, copied))
        self._allowed[len(whole) :] = region[:, None] == np.arange(self._allowed.shape[1])
        self._forks[len(whole) :] += opened.causes(guards.across)[copied]
        return rows

    def advance(self, until: float = 0) -> Segment:
        """One period, and then a leap if one holds that ends by that step."""
        steps = (
            self._leap_length(until)
            if self.steps >= self._next_leap and not (self.sets.variation or self.sets.cuts)
            else 0
        )
        before = with_shadow(self.sets) if steps else self.sets
        period = enclose_period(
            self._problem,
            before,
            self._throughout,
            self.steps,
            self._resolution,
            self._allowed,
            self._substep,
            first=self.yet_to_begin,
        )
        self.sets, self._substep = (
            replace(period.sets, shadow=None) if steps else period.sets,
            period.last_substep,
        )
        self.steps += 1
        self._allowed[:] = True
        segment = Segment(1, self._obligations(before, period), period.hull, self._least(period))
        if not steps or self.sets.lost.any():
            return segment
        if leapt := self._try_leap(PeriodMap.of(before, period.sets), segment, steps):
            self._pause = _SHORTEST_LEAP
            return leapt
        if (shorter := steps // 2) < _SHORTEST_LEAP:
            self._next_leap, self._pause = (
                self.steps + self._pause,
                min(2 * self._pause, _LONGEST_PAUSE),
            )
        self._leap = max(shorter, _SHORTEST_LEAP)
        return segment

    def _leap_length(self, until: float) -> int:
        """After the coming period, through periods that are checked alike. 0 if too short."""
        first, (count, size, width) = self.steps + 1, self.sets.generators.shape
        most = min(
            self._leap,
            until - first,
            _NUMBERS_PER_LEAP / (count * size * min(width, (2 + self._resolution.substeps) * size)),
        )
        for index, schedule in enumerate(self._schedules):
            if schedule is None:
                continue
            times = (time for span in schedule[:2] if span for time in span if time < math.inf)
            changes = (math.floor(time) + shift for time in times for shift in (-1, 0))
            most = min([most, *(change - first for change in changes if change >= first)])
            if schedule.some and not self.has_met(index).all():
                most = min(most, schedule.periods / _LOOKS_AT_A_GOAL)
        return int(most) if most >= _SHORTEST_LEAP else 0

    def _try_leap(self, last: PeriodMap, segment: Segment, steps: int) -> Segment | None:
        """It holds if the sets stay in their tube, no check fails there that did not in the `last`
        period, and the errors are hardly wider than they were."""
        problem, sets = self._problem, self.sets
        expected = last._replace(errors=last.errors * self._coarsening[:, None, None])
        tube = Tube.predicted(expected, sets, steps, problem.loop.moving)
        swept = with_shadow(tube.as_sets())
        period = enclose_period(
            problem,
            swept,
            self._throughout,
            self.steps,
            self._resolution,
            None,
            self._substep,
            {**FORMS, "clip": tube.clip},
        )
        if period.sets.lost.any():
            return None
        found, metric = PeriodMap.of(swept, period.sets), problem.metric[:, : problem.loop.size]
        usual, effect = last.effect(metric), found.effect(metric)
        self._coarsening = 1.5 * np.clip(
            effect / (usual + TINY), 1, 1 + self._resolution.leap_tolerance
        )
        move = length(last.matrix[:, :-1, -1] @ metric.T)
        state = length((np.abs(sets.centre) + sets.rough.radius) @ np.abs(metric).T)
        allowed = self._resolution.leap_tolerance * (
            usual + _OF_THE_MOVE * move + _OF_THE_STATE * state
        )
        problem.budget.spend(len(sets) * steps / _STEPS_FOR_ONE, 1)
        if not (effect - usual <= allowed).all():
            return None
        leap, least, hull = (
            Leap(found, sets, steps, tube.orbit.axes),
            self._least(period),
            period.hull,
        )
        rounding = leap.slip @ length(metric[:, : problem.loop.moving], 0) / steps
        used = float(((effect - usual + rounding) / allowed).max())
        if not (used <= 1 and leap.stays_in(tube)):
            return None
        if not problem.loop.plant.continuous and (~(least >= 0) & (segment.least >= 0)).any():
            hull = leap.hull(problem.loop.plant.states)
            least = np.fmax(least, self._least_over(hull))
        if (~(least >= 0) & (segment.least >= 0)).any():
            return None
        self._leap = max(int(steps * np.clip(0.8 / max(used, TINY), 0.8, 3)), _SHORTEST_LEAP)
        order, coarseness = self._resolution.order, (1 - usual / effect).clip(0, 1)
        self.sets = leap.end(order, coarseness).reduced(order, problem.metric)
        self.steps += steps
        hull, least = joined_hull(segment.hull, hull), np.minimum(segment.least, least)
        return Segment(1 + steps, segment.obligations, hull, least)

    def _least_over(self, hull: np.ndarray) -> np.ndarray:
        """The bounds [P, C] of the checks that read no action, over boxes [2, P, n] of states."""
        loop, least = self._problem.loop, np.full((len(self.sets), len(self._schedules)), -np.inf)
        ends = np.zeros((2, len(self.sets), loop.size + loop.plant.interface.actions.size))
        ends[..., : hull.shape[2]] = hull
        ends[..., loop.moving : loop.size] = self.sets.rough.hull[..., loop.moving :]
        boxes = Zonotopes.boxes(ends[0], ends[1], np.arange(loop.size))
        for index, check in enumerate(self._problem.checks):
            if not (check.requirement.window.acting or check.schedule.some):
                least[:, index] = check.at(boxes).low
        return least

    def _least(self, period: Period) -> np.ndarray:
        least = np.full((len(self.sets), len(self._schedules)), np.inf)
        for index, _, bound, _ in period.findings:
            least[:, index] = np.minimum(least[:, index], bound.low)
        return least

    def _obligations(self, before: Zonotopes, period: Period) -> Obligations:
        found = Obligations.none(len(before), before.leads)
        for finding in period.findings:
            if (new := ~(finding.bound.low >= 0) & ~found.open).any():
                check = self._problem.checks[finding.check]
                bound = Bound(*(column[new] for column in finding.bound))
                found[new] = Obligations.of_bound(finding.time, check, bound, finding.sets[new])
        for goal in self._goals.values():
            schedule, step = goal.check.schedule, self.steps - 1
            if schedule.opens(step):
                goal.look(period.opened)
            if schedule.part(step):
                goal.look(period.ended)
            if self.steps == schedule.periods:
                missed = ~goal.met & ~found.open
                found[missed] = goal.nearest[missed]
        if (lost := self.sets.lost & ~(found.shortfall > 0)).any():
            gone = Obligations.of_sets(self.steps, before[lost])
            gone.time = np.minimum(gone.time, found.time[lost])
            if self._problem.loop.plant.continuous:  # a lost tube asks for a shorter substep too
                gone.gains[:, SUBSTEP] += gone.gains.max(1) + TINY
            found[lost] = gone
        found.gains += _FORKED * found.shortfall[:, None] * self._forks
        return found
