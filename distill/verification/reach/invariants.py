"""Invariant sets around the equilibrium, which carry a proof on for ever.

They are level sets of the linearised loop's Lyapunov function. Say one is back within itself after
k steps, and meets a check for k steps on end from step K. A state in it is there again every k
steps, and so meets that check from K steps on.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from distill.core.progress import progress
from distill.loops.linearisation import (
    MARGINAL,
    stability,
)
from distill.plants.requirements import Schedule, Window
from distill.verification.reach.cells import (
    FEWEST_CELLS,
    MOST_CELLS,
    Cells,
    fault_at,
    first_cells,
)
from distill.verification.reach.flowpipe import Flowpipe
from distill.verification.reach.level_sets import (
    GROUPS,
    Basis,
    NoInvariant,
    basis_at,
    essential_radius,
    joined,
    stacked,
)
from distill.verification.reach.problem import Problem, Resolution

T = TypeVar("T")
Searching = Generator[None, None, T]  # it pauses before each step, and at last returns that
_TO_RETURN, _TO_SETTLE = 4, 12  # time constants that a level is given
_STILL_TO_GAIN = 4  # times what a margin gained in the last time constant, at most
_ESCAPED = 10  # times its own size
_BY_THE_SUBSTEP = 0.25  # times the constants' errors, from which on a shorter one is worth its cost
_FINEST = 16  # times the first resolution


@dataclass(frozen=True)
class Invariants:
    basis: Basis
    waits: np.ndarray  # [Q, L, C]: a state within a level meets each check from so many steps on
    resolution: Resolution  # that a flowpipe needs, to settle as closely

    def finish(self, problem: Problem, pipe: Flowpipe, cell: np.ndarray) -> np.ndarray:
        """The step [P] up to which each of the pipe's sets must still be followed."""
        waits, now = self.waits[cell], pipe.steps
        ends = now + waits
        for index, check in enumerate(problem.checks):
            schedule, met_from = check.schedule, now + waits[..., index] + 1
            if schedule.some:
                in_time = met_from <= check.requirement.window.last
                settled = in_time | pipe.has_met(index)[:, None]
                ends[..., index] = np.where(settled, now, schedule.periods)
            else:
                followed = np.minimum(ends[..., index], schedule.periods)
                ends[..., index] = np.where(met_from <= schedule.first, now, followed)
        within = self.basis.level_of(pipe.sets, cell)[:, None] <= self.basis.levels[cell]
        within &= (waits < np.inf).any(2)
        return np.asarray(np.where(within, ends.max(2), np.inf).min(1))


class InvariantSearch:
    """Covers the constants' ranges with cells, each with a level that meets all that lasts."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._resolution = problem, problem.resolution

    def steps(self) -> Searching[Invariants]:
        problem, found = self._problem, list[Invariants]()
        free = np.flatnonzero(~problem.essential[: problem.loop.moving])
        moduli = np.abs(np.linalg.eigvals(problem.point.local.M[np.ix_(free, free)]))
        if moduli.max(initial=0) > 1 + MARGINAL:
            raise NoInvariant("a state with no bound can grow until it overflows")
        if (fault := fault_at(problem, problem.point)) is not None:
            return (yield from _whatever_the_inputs(problem, fault))
        # A finer proof is then a likelier cure than another level, and a cheaper one.
        groups = GROUPS[:1] if problem.loop.constants or problem.loop.signals else GROUPS
        cells, first = first_cells(problem)
        self._resolution = first
        while True:
            waits, good = yield from _follow_levels(problem, cells.basis, self._resolution, groups)
            groups = GROUPS[:1] if good.any() and not found else GROUPS
            found.append(Invariants(cells.basis.pick(good), waits[good], first))
            if good.all():
                bases = joined([each.basis for each in found])
                return Invariants(bases, np.concatenate([each.waits for each in found]), first)
            cells = self._refined(cells.pick(~good))

    def _refined(self, cells: Cells) -> Cells:
        problem, (order, tolerance, substeps, *_) = self._problem, self._resolution
        if order >= _FINEST * problem.resolution.order or cells.count > MOST_CELLS / 2:
            raise NoInvariant("no safe set around the equilibrium was found to be invariant")
        shorter = cells.of_substep.mean() > _BY_THE_SUBSTEP * cells.errors.sum(1).mean()
        halves = cells.halved(problem)
        self._resolution = Resolution(2 * order, tolerance / 1.5, substeps * (2 if shorter else 1))
        return halves.halved(problem) if halves.count <= 4 * FEWEST_CELLS else halves


def _whatever_the_inputs(problem: Problem, fault: NoInvariant) -> Searching[Invariants]:
    """A loop that never rests may still stay within a set, if the plant alone is stable."""
    local = problem.point.local
    opened = replace(problem.point, local=replace(local, K=0 * local.K))
    if (
        stability(essential_radius(problem, opened)) == "stable"
        and np.isfinite(local.following).all()
    ):
        basis = stacked([basis_at(problem, opened, problem.loop.initial[:, problem.loop.moving :])])
        waits, good = yield from _follow_levels(problem, basis, problem.resolution, GROUPS)
        if good.all():
            return Invariants(basis, waits, problem.resolution)
    raise fault


def _schedules(problem: Problem) -> list[Schedule | None]:
    """For all time, of each check that holds at rest and reads no entry that runs free."""
    loop, local, schedules = problem.loop, problem.point.local, list[Schedule | None]()
    x, held = (
        loop.split(local.state)[0],
        loop.held(local.state, local.inputs, loop.calm(local.state)),
    )
    for check in problem.checks:
        each = check.requirement
        reads = problem.structure.read_by(check.cases.nodes)[: loop.moving]
        at_rest = (each.margins(x, held) >= 0).all()
        usable = check.schedule.periods == math.inf or (
            at_rest and (reads <= problem.essential[: loop.moving]).all()
        )
        schedules.append(
            Schedule.of(Window(acting=each.window.acting), loop.plant.continuous)
            if usable
            else None
        )
    return schedules


def _follow_levels(
    problem: Problem, basis: Basis, resolution: Resolution, groups: tuple[slice, ...]
) -> Searching[tuple[np.ndarray, np.ndarray]]:
    """The waits [Q, L, C], and which cells [Q] have a level that meets every check that lasts."""
    schedules = _schedules(problem)
    watched = np.array([schedule is not None for schedule in schedules])
    lasting = np.array([check.schedule.periods == math.inf for check in problem.checks])
    needed = lasting if lasting.any() else watched
    waits = np.full((*basis.levels.shape, len(schedules)), np.inf)
    good, invariant = np.zeros((2, len(waits)), bool)
    for group in groups if watched.any() else ():
        tried = np.zeros(basis.levels.shape, bool)
        tried[~good, group] = basis.levels[~good, group] > 0
        # Where signals keep an invariant set from being safe, another size seldom does better.
        brief = invariant & basis.filled_by_signals
        hurried = basis._replace(settling=np.where(brief, 0, basis.settling))
        if tried.any():
            cell, level = np.nonzero(tried)[0], basis.levels[tried]
            waits[tried], returned = yield from _waits(
                problem, hurried, cell, level, resolution, schedules
            )
            invariant[cell[returned]] = True
        good = np.asarray((waits[..., needed].max(2) < np.inf).any(1))
    return waits, good


class _Trend:
    """Of the least margins [P, C] in one span of steps after another."""

    def __init__(self, shape: tuple[int, ...], span: float) -> None:
        self._span, self._due = span, span
        self._before, self._now = np.full(shape, -np.inf), np.full(shape, np.inf)

    def hopeless(self, step: int, rows: np.ndarray, least: np.ndarray) -> np.ndarray:
        """Which sets [P] have every margin that is below zero rising too slowly to get there."""
        self._now[rows] = np.minimum(self._now[rows], least)
        if step < self._due:
            return np.zeros(len(self._now), bool)
        before, now = self._before, self._now
        self._due, self._before, self._now = step + self._span, now, np.full(now.shape, np.inf)
        stuck = now + _STILL_TO_GAIN * np.abs(now - before) < 0
        return np.asarray(stuck.any(1) & (stuck | (now >= 0)).all(1))


def _waits(
    problem: Problem,
    basis: Basis,
    cell: np.ndarray,
    level: np.ndarray,
    resolution: Resolution,
    schedules: list[Schedule | None],
) -> Searching[tuple[np.ndarray, np.ndarray]]:
    """Of those levels [P] for each check [P, C], and whether each came back within itself."""
    loop, sets = problem.loop, basis.level_sets(cell, level)
    # Up to the first failure every state is in the safe box, so the argument may assume that.
    sets.bounds[..., : loop.plant.states] = loop.plant.safe.bounds[:, None]
    pipe, live = Flowpipe(problem, sets, resolution, schedules), np.arange(len(level))
    watched = np.array([schedule is not None for schedule in schedules])
    back, met_from = np.full(len(level), np.inf), np.zeros((len(level), len(schedules)))
    waits, settling = np.full(met_from.shape, np.inf), basis.settling[cell] + loop.size
    limit, trend = _TO_SETTLE * settling, _Trend(met_from.shape, settling.max())
    while len(live):
        progress("looking for an invariant set", pipe.steps, int(limit[live].max()))
        yield
        segment = pipe.advance(limit[live].max())
        lost = pipe.sets.lost
        reached = basis.level_of(pipe.sets, cell[live])
        growth = np.where(lost, np.nan, reached / level[live])
        back[live] = np.where(growth <= 1, np.minimum(back[live], pipe.steps), back[live])
        met_from[live] = np.where(segment.least >= 0, met_from[live], pipe.steps)
        holds = watched & ~lost[:, None] & (pipe.steps >= met_from[live] + back[live, None])
        waits[live] = np.minimum(waits[live], np.where(holds, met_from[live], np.inf))

        largest = np.zeros(len(basis.levels))
        np.maximum.at(largest, cell, np.where((waits[:, watched] < np.inf).all(1), level, 0))
        limit = np.where(largest[cell] > 0, np.minimum(limit, 2 * pipe.steps), limit)
        late = (pipe.steps >= limit) | ((back == np.inf) & (pipe.steps >= _TO_RETURN * settling))
        late |= trend.hopeless(pipe.steps, live, segment.least) & (back < np.inf)
        if not (on := ((level > largest[cell]) & ~late)[live] & (growth < _ESCAPED)).all():
            live = live[on]
            pipe.keep(on)
    return waits, back < np.inf
