"""Linear constraints on a set's leads, which make it a constrained zonotope.

After Scott, Raimondo, Marseglia and Braatz, "Constrained zonotopes" (2016). A proof solves
thousands of tiny linear programs in a step, so they go through one batched dual simplex method.
Nothing rests on its accuracy: it supplies multipliers, and any that are not negative give a bound.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distill.verification.reach.rounding import of_sum, up

_PIVOTS_PER_LEAD = 8
_MOST_STALLED = 64  # of a batch, that need more or end far off, and go to a general solver
_TIE_BREAK = 1e-7  # of an objective's size: what is added to it, so that no pivot stalls
_CLEARLY = 1e-3  # of that size: how far below enough it stops, since its multipliers are inexact
_FEASIBLE = 1e-9  # by which a row of unit length may be broken
_SMALLEST_PIVOT = 1e-6  # as a share of the largest
_WHERE_EMPTY = 1e12  # times the objective's size: the step that is taken along a ray of the dual
_MOST_NUMBERS = 1 << 18  # in one batch of programs, so that it stays in the processor's cache
_MOST_PADDING = 4  # times the products that are needed


class Solutions(NamedTuple):
    most: np.ndarray  # [Q], at least the largest value of each objective
    points: np.ndarray  # [Q, L], about where that is reached


@dataclass(frozen=True, eq=False)
class Cuts:
    """For each of P sets, only the ξ with |ξ|∞ ≤ 1 and rows · ξ + offsets ≥ 0 count."""

    rows: np.ndarray  # [P, R, L]
    offsets: np.ndarray  # [P, R]

    @classmethod
    def of(cls, rows: np.ndarray, offsets: np.ndarray) -> "Cuts":
        """Without those that have no value, and as few as may be of those that cut nothing off."""
        sizes = np.abs(rows).sum(2)
        known = np.isfinite(sizes + offsets)
        rows, offsets = np.where(known[..., None], rows, 0), np.where(known, offsets, 1)
        idle = ~known | (offsets >= sizes)
        order = idle.argsort(1, kind="stable")[:, : max((~idle).sum(1).max(initial=0), 1)]
        rows = np.take_along_axis(rows, order[..., None], 1)
        offsets = np.take_along_axis(offsets, order, 1)
        # A power of two scales them exactly.
        scale = np.ldexp(1.0, np.frexp(np.abs(rows).sum(2) + np.abs(offsets))[1].clip(-600, 600))
        return cls(rows / scale[..., None], offsets / scale)

    def __getitem__(self, sets: np.ndarray) -> "Cuts":
        return Cuts(self.rows[sets], self.offsets[sets])

    def gains(self, slopes: np.ndarray, needed: np.ndarray) -> np.ndarray:
        """At least so much [P, k] is cut off the most of slopes [P, k, L] · ξ.

        It is sought only where some is `needed` [P, k], and no further than that.
        """
        gains, (sets, entries) = np.zeros(needed.shape), np.nonzero(needed > 0)
        if len(sets):
            chosen = np.broadcast_to(slopes, (*needed.shape, slopes.shape[2]))[sets, entries]
            whole = np.abs(chosen).sum(1) * (1 - of_sum(chosen.shape[1]))
            most = self.solve(sets, chosen, whole - needed[sets, entries]).most
            gains[sets, entries] = np.fmax((whole - most) * (1 - of_sum(0)), 0)
        return gains

    def solve(
        self, sets: np.ndarray, objectives: np.ndarray, enough: np.ndarray | float = -np.inf
    ) -> Solutions:
        """Maximise each of the `objectives` [Q, L] over one of the `sets` [Q].

        A program may stop once its bound is below `enough` [Q]. Where a set is empty, the bound is
        far below any value.
        """
        enough, size = np.broadcast_to(enough, len(sets)), self.rows.shape[2]
        count = len(sets) * (self.rows.shape[1] + size**2) // _MOST_NUMBERS + 1
        parts = np.array_split(np.argsort(sets, kind="stable"), count)
        most, points = np.empty(len(sets)), np.empty((len(sets), size))
        for part in parts if len(sets) else ():
            most[part], points[part] = self._solve(sets[part], objectives[part], enough[part])
        return Solutions(most, points)

    @np.errstate(all="ignore")
    def _solve(self, sets: np.ndarray, objectives: np.ndarray, enough: np.ndarray) -> Solutions:
        """For any λ ≥ 0, the most of a · ξ is at most |a + λ rows|₁ + λ · offsets."""
        used, sets = np.unique(sets, return_inverse=True)
        (_, cuts, size), identity = self.rows.shape, np.eye(self.rows.shape[2])
        faces = np.broadcast_to(np.vstack([-identity, identity]), (len(used), 2 * size, size))
        rows = np.concatenate([self.rows[used], faces], 1)
        offsets = np.hstack([self.offsets[used], np.ones((len(used), 2 * size))])
        active, multipliers, points, stalled = _dual_simplex(
            rows, offsets, sets, objectives, enough
        )

        def bounds() -> np.ndarray:
            weights = np.nan_to_num(multipliers, posinf=0).clip(min=0) * (active < cuts)
            left = objectives + (weights[:, None] @ rows[sets[:, None], active])[:, 0]
            paid = (weights * offsets[sets[:, None], active]).sum(1)
            terms = np.abs(objectives).sum(1) + weights.sum(1)  # no row is longer than 1
            return np.asarray(np.abs(left).sum(1) + paid + up(4 * of_sum(size) * terms))

        most = bounds()
        gaps = (most - (objectives * points).sum(1)) / np.abs(objectives).sum(1)
        stalled = np.union1d(stalled, np.flatnonzero((most > enough) & (gaps > _CLEARLY / 10)))
        for index in stalled[:_MOST_STALLED]:
            if found := _by_highs(rows[sets[index]], offsets[sets[index]], objectives[index]):
                active[index], multipliers[index], points[index] = found
        return Solutions(bounds() if len(stalled) else most, points)


def _dual_simplex(
    rows: np.ndarray,
    offsets: np.ndarray,
    sets: np.ndarray,
    objectives: np.ndarray,
    enough: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """For programs over those `sets` [Q], in order, whose last 2 L rows are the faces of the box:
    the last constraints taken in [Q, L + 1], their multipliers, the last vertices [Q, L], and
    the indices of those that ran out of pivots.

    It starts at the best corner of the box. Each pivot takes in the constraint that the vertex
    breaks most. Column j of `edges` leaves the j-th constraint of the `basis`, and keeps the rest.
    The ratio test is the long-step one, which flips bounds.
    """
    count, size = objectives.shape
    first_face = rows.shape[1] - 2 * size
    vertex = np.where(objectives < 0, -1.0, 1.0)
    basis = first_face + np.arange(size) + size * (vertex < 0)
    edges, weights = -vertex[:, None] * np.eye(size), np.abs(objectives)
    weights += _TIE_BREAK * weights.sum(1, keepdims=True) * np.sqrt(np.arange(2, size + 2))
    enough = enough - _CLEARLY * weights.sum(1)
    ray = _WHERE_EMPTY * (weights.sum(1) + 1e-100)
    active, multipliers = np.zeros((count, size + 1), int), np.zeros((count, size + 1))
    points, live = vertex.copy(), np.arange(count)
    stalled = live[:0]
    for pivots_left in range(_PIVOTS_PER_LEAD * size, -1, -1):
        each, slacks = np.arange(len(live)), _products(rows, sets, vertex) + offsets[sets]
        entering = slacks.argmin(1)
        slack, rates = slacks[each, entering], (rows[sets, entering, None] @ edges)[:, 0]
        smallest = _SMALLEST_PIVOT * np.abs(rates).max(1, keepdims=True)
        ratios = np.where(rates > smallest, weights / rates, np.inf)
        # A face may give way to the opposite one, for as long as the constraint stays broken.
        order = ratios.argsort(1)
        mended = np.where((basis >= first_face) & (ratios < np.inf), 2 * rates, np.inf)
        flips = (mended[each[:, None], order].cumsum(1)[:, :-1] < -slack[:, None]).sum(1)
        flips = np.minimum(flips, ((ratios < np.inf).sum(1) - 1).clip(min=0))
        leaving = order[each, flips]
        going = (slack < -_FEASIBLE) & ((objectives * vertex).sum(1) >= enough)
        if not pivots_left:
            stalled, going[:] = live[going], False
        empty = going & (ratios[each, leaving] == np.inf)
        step = np.where(empty, ray, np.where(going, ratios[each, leaving], 0))
        weights = weights - step[:, None] * rates
        if (flipped := (ratios < step[:, None]) & going[:, None]).any():
            vertex = vertex + 2 * (edges @ flipped[..., None])[..., 0]
            slack, signs = slack + 2 * (rates * flipped).sum(1), 1 - 2 * flipped
            opposite = first_face + (basis - first_face + size) % (2 * size)
            basis, edges = np.where(flipped, opposite, basis), edges * signs[:, None]
            weights, rates = weights * signs, rates * signs
        weights = weights.clip(min=0)
        if (done := ~going | empty).any():
            active[live[done]] = np.column_stack([basis[done], entering[done]])
            multipliers[live[done]] = np.column_stack([weights[done], step[done]])
            points[live[done]] = vertex[done]
            if done.all():
                break
            on = np.flatnonzero(~done)
            live, sets, objectives, enough, ray = (
                a[on] for a in (live, sets, objectives, enough, ray)
            )
            vertex, basis, edges, weights = (a[on] for a in (vertex, basis, edges, weights))
            entering, leaving, slack, rates, step = (
                a[on] for a in (entering, leaving, slack, rates, step)
            )
            each = np.arange(len(live))
        edge = edges[each, :, leaving] / rates[each, leaving, None]
        vertex = vertex - slack[:, None] * edge
        edges -= edge[..., None] * rates[:, None]
        edges[each, :, leaving], weights[each, leaving], basis[each, leaving] = edge, step, entering
    return active, multipliers, points, stalled


def _by_highs(
    rows: np.ndarray, offsets: np.ndarray, objective: np.ndarray
) -> tuple[np.ndarray, ...] | None:
    """One program, with the results of `_dual_simplex`."""
    from scipy.optimize import linprog

    size = np.abs(objective).sum() + 1e-100
    solved = linprog(-objective / size, -rows, offsets, bounds=(None, None), method="highs")
    if not solved.success:
        return None
    multipliers = -size * solved.ineqlin.marginals
    active = multipliers.argsort()[-1 - len(objective) :]
    return active, multipliers[active], solved.x


def _products(rows: np.ndarray, sets: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Of each point [Q, L] with the rows of its set [Q, R]. One product serves a whole set."""
    slots = np.arange(len(sets)) - np.searchsorted(sets, sets)
    if len(rows) * (most := slots.max() + 1) > _MOST_PADDING * len(sets):
        return np.asarray((rows[sets] @ points[..., None])[..., 0])
    grouped = np.zeros((len(rows), most, points.shape[1]))
    grouped[sets, slots] = points
    return np.asarray((grouped @ rows.swapaxes(1, 2))[sets, slots])
