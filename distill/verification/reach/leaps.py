"""Many periods at once, for a loop that moves little in each.

One period is enclosed over a whole tube, as a linear map with a bounded error. That map holds for
as long as the sets stay in the tube, which is checked. docs/safety.md gives the argument.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distill.verification.reach.rounding import EPS, TINY, length, of_sum, up
from distill.verification.reach.zonotopes import LEAP, ORDER, Zonotopes, unbounded

_INFLATION = 1.2  # of the tube that is predicted
_STEPS_AT_ONCE = 64  # in working out a hull
_BLOCK = (
    5  # over the order: the length of a block of steps whose errors merge, as a share of its age
)


def _power_of_two(values: np.ndarray) -> np.ndarray:
    """Just above them. Dividing by one is exact."""
    return np.asarray(np.ldexp(1.0, np.frexp(np.maximum(values, 1e-100))[1]))


def with_shadow(sets: Zonotopes) -> Zonotopes:
    """The shadow is a box about the same centre, so its leads come to hold the period's slopes."""
    box = _power_of_two(sets.rough.radius)[..., None] * np.eye(sets.centre.shape[1])
    return replace(sets, shadow=Zonotopes.spanned(sets.centre, box, sets.sensitivity.shape[2]))


class PeriodMap(NamedTuple):
    """z' − centre = matrix · [z − centre; 1] + errors · η, with |η|∞ ≤ 1, for z in some set."""

    centre: np.ndarray  # [P, N]
    radius: np.ndarray  # [P, N], of a box around that set
    matrix: np.ndarray  # [P, N + 1, N + 1], whose last row keeps the 1
    errors: np.ndarray  # [P, N, G]
    sensitivity: np.ndarray  # [P, G, J]

    @classmethod
    def of(cls, before: Zonotopes, after: Zonotopes) -> "PeriodMap":
        """It holds on `before`, which was followed with its shadow."""
        shadow, (count, size), radius = after.shadow, before.centre.shape, before.rough.radius
        assert shadow is not None
        matrix = np.tile(np.eye(size + 1), (count, 1, 1))
        matrix[:, :size, :size] = shadow.generators[..., :size] / _power_of_two(radius)[:, None]
        matrix[:, :size, size] = shadow.centre - before.centre
        columns = np.concatenate([shadow.errors, shadow.ball], 2)  # a box holds a ball
        rows = np.minimum(np.arange(columns.shape[2]), shadow.errors.shape[2])
        return cls(before.centre, radius, matrix, columns, shadow.sensitivity[:, rows])

    def effect(self, metric: np.ndarray) -> np.ndarray:
        """Of the errors [P]."""
        return np.asarray(length(metric @ self.errors, 1).sum(1))


class Axes(NamedTuple):
    """The principal axes of some generators, in which a box is never much wider than they are.

    A vector d is forward · (inverse · d), to within `slip` times the 1-norm of inverse · d.
    """

    forward: np.ndarray  # [P, n, n]
    inverse: np.ndarray  # [P, n, n]
    slip: np.ndarray  # [P, n]

    @classmethod
    def of(cls, generators: np.ndarray) -> "Axes":
        scale, size = _power_of_two(np.abs(generators).sum(2)), generators.shape[1]
        scaled = np.nan_to_num(generators / scale[..., None], posinf=0, neginf=0)
        turn = np.linalg.eigh(scaled @ scaled.swapaxes(1, 2))[1]
        back = turn.swapaxes(1, 2)
        off = np.abs(turn @ back - np.eye(size)).sum((1, 2)) + size**2 * of_sum(size)
        slip = np.where(off < 0.1, 2 * off, np.nan)[:, None] * scale
        return cls(turn * scale[..., None], back / scale[:, None], slip)

    def box(self, radius: np.ndarray) -> np.ndarray:
        """Generators [P, n, 2 n] that hold every d with |inverse · d| ≤ radius [P, n]."""
        slip = up(self.slip * radius.sum(1, keepdims=True), radius.shape[1])
        return np.concatenate(
            [self.forward * radius[:, None], slip[..., None] * np.eye(radius.shape[1])], 2
        )


class Tube(NamedTuple):
    """It holds whatever is within `margin` of z + θ · drift along a leap's axes, for θ from 0 to 1.
    There z is any start if the starts are `kept`, and else their centre."""

    sets: Zonotopes
    drift: np.ndarray  # [P, n]
    kept: np.ndarray  # [P]
    margin: np.ndarray  # [P, n]


class Leap:
    """Where a map takes some sets in each of so many steps, along the `axes` of the moving entries.

    With y = [z − centre; 1] and any rows Ψⱼ, and with Rᵢ = Ψᵢ M − Ψᵢ₊₁,

        Ψ₀ yⱼ = Ψⱼ y₀ + Σ Ψᵢ E η + Σ Rᵢ y        summed over i < j

    So the computed Ψⱼ = Ψ₀ Mʲ need not be accurate: what they are off by is measured.
    """

    def __init__(self, period: PeriodMap, sets: Zonotopes, steps: int, axes: Axes) -> None:
        (count, size), n, matrix = sets.centre.shape, axes.slip.shape[1], period.matrix
        rows, power = np.pad(axes.inverse, ((0, 0), (0, 0), (0, size + 1 - n))), matrix
        while rows.shape[1] <= steps * n:
            rows, power = (
                np.concatenate([rows, rows[:, : (steps + 1) * n - rows.shape[1]] @ power], 1),
                power @ power,
            )
        self._period, self._sets, self._axes, self._steps = period, sets, axes, steps
        self._rows, start = rows, np.column_stack([sets.centre - period.centre, np.ones(count)])

        def summed(values: np.ndarray) -> np.ndarray:
            return np.asarray(
                np.ones(values.shape[1] // n) @ values.reshape(count, -1, n * values.shape[2])
            ).reshape(count, n, -1)

        self._changes = rows - np.tile(rows[:, :n], (1, steps + 1, 1))
        self._moves = (self._changes @ start[..., None]).reshape(count, steps + 1, n)
        self._responses = (rows[:, :-n, :size] @ period.errors).reshape(count, steps, n, -1)
        self._error_sum = up(
            summed(np.abs(self._responses).reshape(count, steps * n, -1)).sum(2), steps + size
        )
        # The residuals, and all that any product with the rows can be off by.
        reach = np.pad(
            np.maximum(period.radius, np.abs(start[:, :-1]) + sets.rough.radius),
            ((0, 0), (0, 1)),
            constant_values=1,
        )
        terms = np.abs(matrix) @ reach[..., None] + 4 * reach[..., None]
        terms[:, :size] += np.abs(period.errors).sum(2, keepdims=True)
        off = summed(np.abs(rows[:, :-n] @ matrix - rows[:, n:])) @ reach[..., None]
        self._rounding = up(
            (off + of_sum(size + 1) * summed(np.abs(rows)) @ terms)[..., 0], steps + size
        )

    @classmethod
    def predicted(cls, period: PeriodMap, sets: Zonotopes, steps: int, moving: int) -> "Leap":
        """By a map that need not hold all the way."""
        move = steps * period.matrix[:, :-1, -1:]
        bend = steps * (period.matrix[:, :-1, :-1] @ move - move) / 8
        spanning = np.concatenate([sets.generators, sets.ball, period.errors, 1e-3 * move, bend], 2)
        return cls(period, sets, steps, Axes.of(spanning[:, :moving]))

    def under(self, period: PeriodMap) -> "Leap":
        leap = Leap(period, self._sets, self._steps, self._axes)
        leap._start_box = self._start_box
        return leap

    def tube(self) -> Tube:
        """A set that is likely to hold all the steps: the sets themselves, swept and widened, or a
        plain box where they change so much that this is smaller."""
        sets, drift, axes = self._sets, self._moves[:, -2], self._axes
        (count, n), size = drift.shape, sets.centre.shape[1]
        swept, boxed = (self._stray(drift, np.full(count, kept)) for kept in (True, False))
        own = sets.region.spread(self._rows[:, :n, :-1])[0]
        kept = np.log((own / 2 + swept + TINY) / (boxed + TINY)).sum(1) < 0
        margin = _INFLATION * np.where(kept[:, None], swept, boxed) + 0.02 * np.abs(drift)
        margin += 1e-3 * margin.max(1, keepdims=True)

        half, centre = axes.forward @ drift[..., None] / 2, sets.centre.copy()
        centre[:, :n] += half[..., 0]
        slip = axes.slip * np.abs(drift).sum(1, keepdims=True) + EPS * np.abs(centre[:, :n])
        rows = (kept[:, None] | (np.arange(size) >= n))[..., None]
        tube = replace(
            sets,
            centre=centre,
            generators=sets.generators * rows,
            ball=sets.ball * rows,
            bounds=unbounded(centre),
        )
        more = np.pad(np.concatenate([half, axes.box(margin)], 2), ((0, 0), (0, size - n), (0, 0)))
        return Tube(tube.plus(more).plus_box(np.arange(n), up(2 * slip)), drift, kept, margin)

    def stays_in(self, tube: Tube) -> bool:
        """Before the last step."""
        return bool((self._stray(tube.drift, tube.kept) <= tube.margin).all())

    @cached_property
    def _start_box(self) -> np.ndarray:
        """Generators [P, N, 2 N] that hold the sets, about their centres."""
        sets = self._sets
        around = Axes.of(np.concatenate([sets.generators, sets.ball], 2))
        return around.box(sets.region.spread(around.inverse)[0])

    def _stray(self, drift: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """How far [P, n] a state can be from the middle of a tube, along the axes."""
        box, (count, n), steps = self._start_box, drift.shape, self._steps
        slopes = np.where(kept[:, None, None], self._changes, self._rows)[:, :-n, :-1]
        spread = (np.abs(slopes @ box) @ np.ones(box.shape[2])).reshape(count, steps, n)
        rounding = np.abs(slopes) @ np.abs(box).sum(2, keepdims=True) * of_sum(box.shape[1])
        aside = np.abs(self._moves[:, :-1] - np.linspace(0, 1, steps)[:, None] * drift[:, None])
        furthest = (spread + rounding.reshape(spread.shape) + aside).max(1)
        return up(furthest + self._error_sum + self._rounding + EPS * np.abs(drift), box.shape[2])

    def hull(self) -> np.ndarray:
        """A box [2, P, n] around the moving entries at every step."""
        sets, (count, steps, n, _), axes = self._sets, self._responses.shape, self._axes
        forward, radius = axes.forward[:, None], np.zeros((count, steps + 1, n))
        slopes = forward @ self._rows[..., :-1].reshape(count, steps + 1, n, -1)
        for first in range(0, steps + 1, _STEPS_AT_ONCE):
            part = slopes[:, first : first + _STEPS_AT_ONCE].reshape(count, -1, slopes.shape[3])
            radius[:, first : first + _STEPS_AT_ONCE] = sets.region.spread(part)[0].reshape(
                count, -1, n
            )
        radius[:, 1:] += np.abs(forward @ self._responses).sum(3).cumsum(1)
        centres = sets.centre[:, None, :n] + self._moves @ axes.forward.swapaxes(1, 2)
        radius = up(radius + self.slip[:, None], self._responses[0].size) + EPS * np.abs(centres)
        return np.array([(centres - radius).min(1), (centres + radius).max(1)])

    @cached_property
    def slip(self) -> np.ndarray:
        """All [P, n] that rounding adds to a state, on its way along the axes and back."""
        sets, axes, (count, n) = self._sets, self._axes, self._rounding.shape
        start = np.abs(sets.centre - self._period.centre) + sets.rough.radius
        sizes = np.abs(self._rows) @ np.column_stack([start, np.ones(count)])[..., None]
        along = 2 * sizes.reshape(count, -1, n).max(1) + self._error_sum + self._rounding
        rounding = (np.abs(axes.forward) @ self._rounding[..., None])[..., 0]
        return up(
            rounding
            + 2 * axes.slip * along.sum(1, keepdims=True)
            + of_sum(0) * np.abs(sets.centre[:, :n]),
            n,
        )

    def end(self, order: int, coarseness: np.ndarray) -> Zonotopes:
        """The sets after the last step. That share [P] of the errors is due to leaping.

        The errors of a block of steps become one generator, and a box for how they differ.
        """
        sets, (count, steps, n, _), forward = self._sets, self._responses.shape, self._axes.forward
        edges = [0]
        while (following := edges[-1] + 1 + edges[-1] * _BLOCK // order) < steps:
            edges.append(following)
        totals, lengths = np.add.reduceat(self._responses, edges, axis=1), np.diff([*edges, steps])
        means = (totals / lengths[:, None, None]).repeat(lengths, axis=1)
        differences = (
            np.abs(self._responses - means).sum(1).sum(2) + of_sum(steps) * self._error_sum
        )

        def lifted(generators: np.ndarray) -> np.ndarray:
            return np.pad(generators, ((0, 0), (0, sets.centre.shape[1] - n), (0, 0)))

        last = forward @ self._rows[:, -n:, :-1]
        centre, generators, ball, bounds = (
            part.copy() for part in (sets.centre, sets.generators, sets.ball, sets.bounds)
        )
        centre[:, :n] += (forward @ self._moves[:, -1, :, None])[..., 0]
        generators[:, :n], ball[:, :n], bounds[..., :n] = (
            last @ sets.generators,
            last @ sets.ball,
            unbounded(centre)[..., :n],
        )
        sensitivity = self._period.sensitivity * (1 - coarseness)[:, None, None]
        sensitivity[..., LEAP] += coarseness[:, None]
        after = replace(sets, centre=centre, generators=generators, ball=ball, bounds=bounds)
        blocks = forward @ totals.swapaxes(1, 2).reshape(count, n, -1)
        after = after.plus(lifted(blocks), np.tile(sensitivity, (1, len(edges), 1)))
        after = after.plus(
            lifted(self._axes.box(up(differences, self._responses[0].size))),
            np.eye(sensitivity.shape[2])[ORDER],
        )
        slip = self.slip + of_sum(0) * np.abs(centre[:, :n])
        return after.plus_box(np.arange(n), slip, np.eye(sensitivity.shape[2])[LEAP])
