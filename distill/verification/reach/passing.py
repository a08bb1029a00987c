"""The pairs of a state and an action that pass a shield, as the origin of a proof.

From each, that action is applied for one period, and then the law. A flowpipe is finished once the
law's own action passes at every state in it. It is then among the pairs that are being proved, at a
later step, so no failure can be the first.
"""

from dataclasses import dataclass, replace

import numpy as np

from distill.laws.arithmetic import Arithmetic
from distill.laws.shield import Shield
from distill.verification.reach.checks import least
from distill.verification.reach.flowpipe import Flowpipe
from distill.verification.reach.forms import FORMS, Form, stack
from distill.verification.reach.origins import Origin
from distill.verification.reach.periods import with_switches
from distill.verification.reach.problem import Problem, Resolution
from distill.verification.reach.rounding import EPS, of_sum, up
from distill.verification.reach.zonotopes import Zonotopes, middle_and_radius

_FAR = 1e6  # times an entry's usual size: rows that let it go further do not bound it
_FLAT = 1e-9  # of the hull: the width that is put down for a polytope with none
_WORTH_A_SWAP = 1.05  # by which it divides a frame's volume
_LOOKS_PER_OCTAVE = 4  # of the steps, at whether a flowpipe is finished
_WITHIN = 1e-4  # of the way from a vertex to the middle
_FEWEST_CELLS = 8  # of the constants' ranges


class NoPolytope(Exception):
    """Its text says why the pairs cannot be covered."""


@dataclass(frozen=True, eq=False)
class PassingPairs(Origin):
    """For a loop whose state is the plant's, and its constants. A state counts only within the
    safe box, since nothing has failed before.

    The coordinates of a pair v = [x; u] are w = `frame` · (v − the middle of its hull). The sets
    have the loop's state, and then the action.
    """

    problem: Problem
    shield: Shield
    hull: np.ndarray  # [2, N + m]
    frame: np.ndarray  # [n + m, n + m]
    extent: np.ndarray  # [2, n + m], of w

    @classmethod
    def of(cls, problem: Problem, shield: Shield) -> "PassingPairs":
        loop, moving = problem.loop, _moving(problem)
        if loop.memory:
            raise NoPolytope(
                "with a memory or a delay, its rows must hold each action within a fixed distance "
                "of one law's output, and these do not"
            )
        rest = problem.point.local.state[None]
        at_rest = Zonotopes.boxes(rest, rest, np.arange(loop.size))
        if not (
            _law_passes(problem, shield, at_rest) & loop.plant.safe.holds(rest[:, : loop.moving])
        ):
            raise NoPolytope("the law's own action does not pass at the equilibrium")
        hull = _hull(problem, shield)
        pairs = _cut(problem, shield, Zonotopes.boxes(hull[:1], hull[1:], np.arange(hull.shape[1])))
        assert pairs.cuts is not None
        centre, radius = middle_and_radius(*hull[:, moving])
        offsets = FORMS["affine"](np.eye(len(moving)), -centre, pairs.region.variables()[moving])
        normals = np.vstack([np.eye(len(moving)), pairs.cuts.rows[0][:, moving]])
        normals = normals[normals.any(1)] / np.where(radius > 0, radius, 1)
        along = FORMS["affine"](normals, np.zeros(len(normals)), offsets)
        extents = along.range_toward(np.inf, -np.inf)[:, 0]
        chosen = _least_volume(normals / (np.ptp(extents, axis=0)[:, None] + _FLAT))
        return cls(problem, shield, hull, normals[chosen], extents[:, chosen])

    @property
    def cells(self) -> np.ndarray:
        loop, first = self.problem.loop, self.extent.shape[1]
        cells = np.hstack([self.extent, loop.initial[:, loop.moving :]])[:, None]
        while loop.constants and cells.shape[1] < _FEWEST_CELLS:
            axis = first + (cells.shape[1].bit_length() - 1) % len(loop.constants)
            lower, upper = cells.copy(), cells.copy()
            lower[1, :, axis] = upper[0, :, axis] = cells[..., axis].mean(0)
            cells = np.concatenate([lower, upper], 1)
        return cells

    @property
    def axes(self) -> np.ndarray:
        return np.arange(self.hull.shape[1])

    @property
    def resolution(self) -> Resolution:
        return self.problem.resolution

    def sets(self, boxes: np.ndarray) -> Zonotopes:
        loop, moving, width = self.problem.loop, _moving(self.problem), self.hull.shape[1]
        (centre, reach), back = middle_and_radius(*self.hull[:, moving]), np.linalg.inv(self.frame)
        placing, origin = np.zeros((width, width)), np.zeros(width)
        placing[moving, : len(moving)], origin[moving] = back, centre
        placing[loop.moving : loop.size, len(moving) :] = np.eye(len(loop.constants))
        middle, radius = middle_and_radius(boxes[0], boxes[1])
        sets = Zonotopes.spanned(origin + middle @ placing.T, placing * radius[:, None])
        # What the inverse is off by, and the rounding of all these products.
        off = np.abs(np.eye(len(moving)) - back @ self.frame) @ reach
        sizes = np.abs(boxes).max(0)[:, : len(moving)] + np.abs(self.frame) @ reach
        slip = off + 2 * of_sum(width) * (np.abs(centre) + sizes @ np.abs(back).T)
        bounds = np.tile(self.hull[:, None], (1, len(middle), 1))
        bounds[..., loop.moving : loop.size] = boxes[..., len(moving) :]
        sets = replace(sets, bounds=bounds).plus_box(np.array(moving), up(slip, width))
        sets = _cut(self.problem, self.shield, sets)
        ends = sets.region.variables()[moving].range_toward(np.inf, -np.inf)
        bounds[..., moving] = np.sort(ends, 0)
        return replace(sets, bounds=bounds)

    def narrowed(self, boxes: np.ndarray) -> np.ndarray:
        cuts, (_, count, width) = self.sets(boxes).cuts, boxes.shape
        assert cuts is not None
        size = self.extent.shape[1]
        outward = np.vstack([-np.eye(size, width), np.eye(size, width)])
        most = cuts.solve(np.arange(count).repeat(2 * size), np.tile(outward, (count, 1))).most
        most = np.fmin(most, 1).clip(min=-2).reshape(count, 2, size).swapaxes(0, 1)
        middle, radius = middle_and_radius(boxes[0, :, :size], boxes[1, :, :size])
        reach = most * radius + EPS * (np.abs(middle) + radius)
        narrower = boxes.copy()
        narrower[0, :, :size] = np.maximum(boxes[0, :, :size], middle - reach[0])
        narrower[1, :, :size] = np.minimum(boxes[1, :, :size], middle + reach[1])
        return narrower

    def vertices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Some pairs [count, N + m] that are just within corners of the polytope and the ranges."""
        ranges = self.hull[:, self.problem.loop.moving : self.problem.loop.size]
        sets = self.sets(np.hstack([self.extent, ranges])[:, None])
        assert sets.cuts is not None
        places = sets.cuts.solve(np.zeros(count, int), rng.normal(size=(count, sets.leads))).points
        places += _WITHIN * (places.mean(0) - places)
        return np.clip(sets.centre + places @ sets.generators[0, :, : sets.leads].T, *self.hull)

    def finish(self, pipe: Flowpipe, cell: np.ndarray) -> np.ndarray | float:
        stride = 1 << max((pipe.steps // _LOOKS_PER_OCTAVE).bit_length() - 1, 0)
        if not pipe.steps or pipe.steps % stride:
            return np.inf
        return np.where(_law_passes(self.problem, self.shield, pipe.sets), pipe.steps, np.inf)


def _moving(problem: Problem) -> list[int]:
    """The rows of a pair's set that are not constants."""
    loop = problem.loop
    return [*range(loop.moving), *range(loop.size, loop.size + loop.law.actions.size)]


def _least_volume(normals: np.ndarray) -> np.ndarray:
    """Of slabs [R, D] that are each 1 wide, D that enclose about the least. The first D will do.

    This is the maxvol method of Goreinov and others, "How to find a good submatrix" (2010).
    """
    chosen = np.arange(normals.shape[1])
    for _ in range(10 * len(chosen)):
        gains = np.abs(np.linalg.solve(normals[chosen].T, normals.T))
        if not gains.max() > _WORTH_A_SWAP:
            break
        place, row = np.unravel_index(gains.argmax(), gains.shape)
        chosen[place] = row
    return chosen


def _margins(shield: Shield, seen: Form, actions: Form) -> Form:
    rows = shield.rows
    return FORMS["affine"](rows[:, :-1], rows[:, -1], stack([seen, actions]))


def _cut(problem: Problem, shield: Shield, pairs: Zonotopes) -> Zonotopes:
    """With cuts that leave all that may pass, within the safe box and the actions' limits."""
    loop, region = problem.loop, pairs.region
    z, known = region.variables(), _known_bounds(problem)
    seen = loop.seen(z[: loop.size], region.unknowns(len(loop.signals)), FORMS)
    sides, rows = np.nonzero(np.isfinite(known))
    inward = 1.0 - 2 * sides
    faces = inward[:, None] * np.eye(known.shape[1])[rows], -inward * known[sides, rows]
    margins = _margins(shield, seen, z[loop.size :])
    if loop.law.arithmetic:
        margins = FORMS["add"](margins, _guard_tolerance(loop.law.arithmetic, seen, z[loop.size :]))
    margins = stack([margins, FORMS["affine"](*faces, z)])
    return pairs.cut(margins, np.arange(len(pairs)), np.ones(margins.middle.shape))


def _guard_tolerance(arithmetic: Arithmetic, seen: Form, actions: Form) -> Form:
    """By how much each row may be below zero where a guard that rounds lets the pair through.

    It is doubled for the sake of `_hull`. On the way from the equilibrium to such a pair, however
    far off, each point then passes within the tolerance of any box around it and the equilibrium.
    """
    assert arithmetic.guard_error is not None
    sizes = np.abs(stack([seen, actions]).range).max(0)
    most = 2 * up(
        sizes @ arithmetic.guard_error[:, :-1].T + arithmetic.guard_error[:, -1], sizes.shape[1]
    )
    return Form(
        None, np.zeros((1, 1, 1)), most, 0 * most, most, np.array([most, most]), np.zeros((1, 1, 1))
    )


def _known_bounds(problem: Problem) -> np.ndarray:
    """[2, N + m]: the safe box, and the limits to which a guard clips what is proposed."""
    loop = problem.loop
    constants = np.tile([[-np.inf], [np.inf]], len(loop.constants))
    return np.hstack([loop.plant.safe.bounds, constants, loop.law.actions.limits])


def _hull(problem: Problem, shield: Shield) -> np.ndarray:
    """A box [2, N + m] around the pairs.

    Where nothing else bounds an entry, it is sought within a far box. The pairs are convex and hold
    the equilibrium, so if none touches that box, none lies beyond it.
    """
    loop, local, known = problem.loop, problem.point.local, _known_bounds(problem)
    known[:, loop.moving : loop.size] = loop.initial[:, loop.moving :]
    sensed, rest = loop.plant.sensed, np.append(local.state, local.inputs)
    if sensed and sensed.nonlinear and not np.isfinite(known).all():
        raise NoPolytope("the sensors are nonlinear, and a state or an action has no bound")
    usual = np.append(problem.scale, np.abs(local.K) @ problem.scale + 1) + np.abs(rest)
    far = np.where(np.isfinite(known), known, np.outer([-1, 1], _FAR * usual))
    hull = far
    for _ in range(3 if loop.law.arithmetic else 2):  # each is only as exact as the last allows
        pairs = Zonotopes.boxes(hull[:1], hull[1:], np.arange(len(rest)))
        ends = _cut(problem, shield, pairs).region.variables().range_toward(np.inf, -np.inf)
        hull = np.sort(ends[:, 0], 0)
    bounded = np.isfinite(known) | (np.abs(hull) < np.abs(far) / 2)
    if len(loose := np.flatnonzero(~bounded.all(0))):
        names = [*loop.plant.state_names, *loop.named(local.state[loop.moving :])]
        names += loop.plant.interface.action_names
        raise NoPolytope(f"the rows do not bound {names[loose[0]]}")
    hull[:, loop.moving : loop.size] = known[:, loop.moving : loop.size]
    return hull


def _law_passes(problem: Problem, shield: Shield, sets: Zonotopes) -> np.ndarray:
    """Where [P] the law's own action does, at every state of a set and for any reading of it."""
    loop = problem.loop
    problem.budget.spend(len(sets), 1)
    sets = sets.extended(0, len(loop.signals))
    table, z = with_switches(sets)[0], sets.region.variables()
    seen = loop.seen(z[: loop.size], z[loop.size :], table)
    margins = _margins(shield, seen, loop.law.actions.clip(loop.law.outputs(seen, table), table))
    low = margins.range[0]
    # The rows that look worst go first, and mostly settle it.
    first = low <= np.sort(low, 1)[:, min(3, low.shape[1] - 1), None]
    low = np.fmax(low, least(margins, sets, np.where(first & (low < 0), 0, -np.inf)))
    hopeful = (low >= 0).all(1, where=first, keepdims=True)
    low = np.fmax(low, least(margins, sets, np.where(hopeful & (low < 0), 0, -np.inf)))
    return np.asarray((low >= 0).all(1))
