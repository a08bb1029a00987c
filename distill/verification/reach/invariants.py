"""Invariant sets around the equilibrium, which carry a proof on for ever.

They are level sets of the linearised loop's Lyapunov function. Say one is back within itself after
k steps, and meets a check for k steps on end from step K. A state in it is there again every k
steps, and so meets that check from K steps on.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from distill.core.progress import progress
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import (
    MARGINAL,
    Linearisation,
    OperatingPoint,
    at_constants,
    stability,
)
from distill.loops.worst_cases import LinearMargins
from distill.plants.requirements import Schedule, Window
from distill.verification.reach.flowpipe import Flowpipe
from distill.verification.reach.level_sets import (
    GROUPS,
    TO_DIE_OUT,
    Basis,
    NoInvariant,
    basis_at,
    essential_radius,
    stacked,
)
from distill.verification.reach.problem import Problem, Resolution, time_constant
from distill.verification.verdicts import at_values

_TO_RETURN, _TO_SETTLE = 4, 12  # time constants that a level is given
_ESCAPED = 10  # times its own size
_MOST_CHANGE = 0.05  # of the loop within a cell, where 1 could make it unstable
_FINEST = 16  # times the first resolution
_POLES = 8
_FEWEST_CELLS, _MOST_CELLS = 4, 128  # so few take no longer than one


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
    cells = loop.initial[None, :, loop.moving :]
    if (fault := _fault(problem, point)) is not None:
        return _whatever_the_inputs(problem, cells, fault)
    resolution = problem.resolution
    found: list[tuple[Basis, np.ndarray]] = []
    while True:
        points, changes = _probe(problem, cells)
        uneven = changes.sum(1) > _MOST_CHANGE
        uneven |= bool(cells.size) and len(cells) < _FEWEST_CELLS
        if uneven.any() and len(cells) + uneven.sum() <= _MOST_CELLS:
            halves = _halved(problem, cells[uneven], changes[uneven])
            cells = np.concatenate([cells[~uneven], halves])
            continue
        basis = stacked([basis_at(problem, *each) for each in zip(points, cells, strict=True)])
        # Finer cells are a likelier cure than another level, and a cheaper one.
        groups = GROUPS if found or not cells.size else GROUPS[:1]
        waits, good = _follow_levels(problem, basis, resolution, groups)
        found.append((basis.pick(good), waits[good]))
        if good.all():
            break
        finest = resolution.order >= _FINEST * problem.resolution.order
        if finest or (~good).sum() > _MOST_CELLS / 2:
            raise NoInvariant("no safe set around the equilibrium was found to be invariant")
        cells = _halved(problem, cells[~good], changes[~good])
        if len(cells) <= _MOST_CELLS / 8:
            cells = _halved(problem, cells, np.zeros(cells[:, 0].shape))
        order, tolerance, substeps = resolution
        resolution = Resolution(
            2 * order, tolerance / 1.5, substeps * (2 if loop.plant.continuous else 1)
        )
    bases, waits_of = zip(*found, strict=True)
    return Invariants(
        Basis(*map(np.concatenate, zip(*bases, strict=True))), np.concatenate(waits_of)
    )


def _whatever_the_inputs(problem: Problem, cells: np.ndarray, fault: NoInvariant) -> Invariants:
    """A loop that never rests may still stay within a set, if the plant alone is stable."""
    local = problem.point.local
    opened = replace(problem.point, local=replace(local, K=0 * local.K))
    if (
        stability(essential_radius(problem, opened)) == "stable"
        and np.isfinite(local.following).all()
    ):
        basis = stacked([basis_at(problem, opened, cells[0])])
        waits, good = _follow_levels(problem, basis, problem.resolution, GROUPS)
        if good.all():
            return Invariants(basis, waits)
    raise fault


def _fault(problem: Problem, point: OperatingPoint) -> NoInvariant | None:
    """Why the loop cannot settle safely at that point."""
    loop, local = problem.loop, point.local
    constants = loop.split(local.state)[2]
    where = at_values(loop.named(constants))
    if not point.at_rest:
        return NoInvariant(f"the loop has no equilibrium{where}", constants)
    if not loop.may_rest(local.state, local.inputs):
        return NoInvariant(f"the loop's equilibrium is not safe{where}", constants)
    if (kind := stability(radius := essential_radius(problem, point))) != "stable":
        return NoInvariant(
            f"the loop's equilibrium is {kind}{where} (spectral radius {radius:.9g})", constants
        )
    if loop.signals and _overrun_by_signals(loop, local, radius):
        return NoInvariant(f"its signals can take the linearised loop too far{where}", constants)
    return None


def _overrun_by_signals(loop: ClosedLoop, local: Linearisation, radius: float) -> bool:
    """Whether they break a lasting bound on the states, in a loop of that spectral radius."""
    margins = LinearMargins.at(loop, local)
    responses = local.signal_responses(TO_DIE_OUT * time_constant(radius))
    lasting = margins.necessary & (margins.spans[:, 1] == np.inf) & ~margins.by_input.any(1)
    return bool((np.abs(margins.by_state @ responses).sum(1) > margins.values)[lasting].any())


def _probe(problem: Problem, cells: np.ndarray) -> tuple[list[OperatingPoint], np.ndarray]:
    """The equilibrium at the middle of each cell, and by how much [Q, c] each constant changes the
    loop there."""
    middles, count = cells.mean(1), cells.shape[2]
    along = np.vstack([np.zeros((1, count), bool), np.eye(count, dtype=bool)])
    probes = np.concatenate(
        [np.where(along[side:], cells[:, side, None], middles[:, None]) for side in (0, 1)], 1
    )
    flat = probes.reshape(len(cells) * (1 + 2 * count), count)
    points = at_constants(problem.loop, problem.point, flat, problem.essential)
    for point in points:
        if (fault := _fault(problem, point)) is not None:
            raise fault
    kept, each = np.flatnonzero(problem.essential), 1 + 2 * count
    matrices = np.array([point.local.M[np.ix_(kept, kept)] for point in points]).reshape(
        len(cells), each, len(kept), -1
    )
    changes = [
        [_loop_gain(middle, other - middle) for other in others] for middle, *others in matrices
    ]
    return points[::each], np.reshape(changes, (len(cells), 2, count)).max(1)


def _loop_gain(M: np.ndarray, change: np.ndarray) -> float:
    """The spectral radius of (zI − M)⁻¹ · change, on the unit circle beside the slowest poles.

    A proof takes that change for a disturbance, and by the small-gain theorem needs this below 1.
    """
    poles = np.linalg.eigvals(M)
    beside = np.exp(1j * np.abs(np.angle(np.append(poles[np.argsort(-np.abs(poles))[:_POLES]], 1))))
    responses = np.linalg.solve(np.unique(beside)[:, None, None] * np.eye(len(M)) - M, change[None])
    return float(np.abs(np.linalg.eigvals(np.nan_to_num(responses))).max())


def _halved(problem: Problem, cells: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Along the constant that matters most, or else the widest."""
    if not cells.size:
        return cells
    widths = np.ptp(cells, axis=1) / np.ptp(problem.loop.initial[:, problem.loop.moving :], axis=0)
    if widths.max(1).min() < 1e-6:
        raise NoInvariant("no safe set around the equilibrium was found to be invariant")
    cut = np.eye(cells.shape[2], dtype=bool)[(changes + 0.1 * widths).argmax(1)]
    halves = np.array([cells, cells])
    for side in (0, 1):
        halves[side, :, 1 - side] = np.where(cut, cells.mean(1), cells[:, 1 - side])
    return halves.reshape(-1, *cells.shape[1:])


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
