"""Invariant sets around the equilibrium, which carry a proof on for ever.

They are level sets of the linearised loop's Lyapunov function. Say one is back within itself after
k steps, and meets a check for k steps on end from step K. A state in it is there again every k
steps, and so meets that check from K steps on.
"""

import math
from dataclasses import dataclass, replace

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
    NOT_FOUND,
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

_TO_RETURN, _TO_SETTLE = 4, 12  # time constants that a level is given
_ESCAPED = 10  # times its own size
_BY_THE_SUBSTEP = 0.25  # times the constants' errors, from which on a shorter one is worth its cost
_FINEST = 16  # times the first resolution


@dataclass(frozen=True)
class Invariants:
    basis: Basis
    waits: np.ndarray  # [Q, L, C]: a state within a level meets each check from so many steps on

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


def find_invariants(problem: Problem) -> Invariants:
    """Cover the constants' ranges with cells, each with a level that meets all that lasts."""
    loop, point = problem.loop, problem.point
    free = np.flatnonzero(~problem.essential[: loop.moving])
    if np.abs(np.linalg.eigvals(point.local.M[np.ix_(free, free)])).max(initial=0) > 1 + MARGINAL:
        raise NoInvariant("a state with no bound can grow until it overflows")
    if (fault := fault_at(problem, point)) is not None:
        return _whatever_the_inputs(problem, fault)
    cells, resolution = first_cells(problem), problem.resolution
    bases: list[Basis] = []
    waits_of: list[np.ndarray] = []
    # Finer cells are a likelier cure than another level, and a cheaper one.
    groups = GROUPS[:1] if loop.constants else GROUPS
    while True:
        waits, good = _follow_levels(problem, cells.basis, resolution, groups)
        bases, waits_of = [*bases, cells.basis.pick(good)], [*waits_of, waits[good]]
        if good.all():
            return Invariants(joined(bases), np.concatenate(waits_of))
        cells, finest = cells.pick(~good), resolution.order >= _FINEST * problem.resolution.order
        if finest or cells.count > MOST_CELLS / 2:
            raise NoInvariant(NOT_FOUND)
        groups = GROUPS[:1] if good.any() and len(bases) == 1 else GROUPS
        order, tolerance, substeps, *_ = resolution
        shorter = cells.of_substep.mean() > _BY_THE_SUBSTEP * cells.errors.sum(1).mean()
        resolution = Resolution(2 * order, tolerance / 1.5, substeps * (2 if shorter else 1))
        cells = cells.halved(problem)
        if cells.count <= 4 * FEWEST_CELLS:
            cells = cells.halved(problem)


def _whatever_the_inputs(problem: Problem, fault: NoInvariant) -> Invariants:
    """A loop that never rests may still stay within a set, if the plant alone is stable."""
    local = problem.point.local
    opened = replace(problem.point, local=replace(local, K=0 * local.K))
    if (
        stability(essential_radius(problem, opened)) == "stable"
        and np.isfinite(local.following).all()
    ):
        basis = stacked([basis_at(problem, opened, problem.loop.initial[:, problem.loop.moving :])])
        waits, good = _follow_levels(problem, basis, problem.resolution, GROUPS)
        if good.all():
            return Invariants(basis, waits)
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
) -> tuple[np.ndarray, np.ndarray]:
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
            waits[tried], returned = _waits(problem, hurried, cell, level, resolution, schedules)
            invariant[cell[returned]] = True
        good = np.asarray((waits[..., needed].max(2) < np.inf).any(1))
    return waits, good


def _waits(
    problem: Problem,
    basis: Basis,
    cell: np.ndarray,
    level: np.ndarray,
    resolution: Resolution,
    schedules: list[Schedule | None],
) -> tuple[np.ndarray, np.ndarray]:
    """Of those levels [P] for each check [P, C], and whether each came back within itself."""
    loop, sets = problem.loop, basis.level_sets(cell, level)
    # Up to the first failure every state is in the safe box, so the argument may assume that.
    sets.bounds[..., : loop.plant.states] = loop.plant.safe.bounds[:, None]
    pipe, live = Flowpipe(problem, sets, resolution, schedules), np.arange(len(level))
    watched = np.array([schedule is not None for schedule in schedules])
    back, met_from = np.full(len(level), np.inf), np.zeros((len(level), len(schedules)))
    waits, settling = np.full(met_from.shape, np.inf), basis.settling[cell] + loop.size
    limit = _TO_SETTLE * settling
    while len(live):
        progress("looking for an invariant set", pipe.steps, int(limit[live].max()))
        segment = pipe.advance(limit[live].max())
        lost = segment.obligations.open & np.equal(segment.obligations.what, None)  # type: ignore[call-overload]
        reached = basis.level_of(pipe.sets, cell[live], basis.axes.shape[2])
        growth = np.where(lost, np.nan, reached / level[live])
        back[live] = np.where(growth <= 1, np.minimum(back[live], pipe.steps), back[live])
        met_from[live] = np.where(segment.least >= 0, met_from[live], pipe.steps)
        holds = watched & ~lost[:, None] & (pipe.steps >= met_from[live] + back[live, None])
        waits[live] = np.minimum(waits[live], np.where(holds, met_from[live], np.inf))

        largest = np.zeros(len(basis.levels))
        np.maximum.at(largest, cell, np.where((waits[:, watched] < np.inf).all(1), level, 0))
        limit = np.where(largest[cell] > 0, np.minimum(limit, 2 * pipe.steps), limit)
        late = (pipe.steps >= limit) | ((back == np.inf) & (pipe.steps >= _TO_RETURN * settling))
        if not (on := ((level > largest[cell]) & ~late)[live] & (growth < _ESCAPED)).all():
            live = live[on]
            pipe.keep(on)
    return waits, back < np.inf
