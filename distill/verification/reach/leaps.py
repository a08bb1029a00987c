"""Many periods at once, for a loop that moves little in each.

One period is enclosed over a whole tube, as a linear map with a bounded error. That map holds for
as long as the sets stay in the tube, which is checked. docs/safety.md gives the argument.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from distill.verification.reach.period_maps import Axes, Orbit, PeriodMap
from distill.verification.reach.rounding import EPS, length, of_sum, up, widened
from distill.verification.reach.tubes import Tube, bounds_along
from distill.verification.reach.zonotopes import LEAP, ORDER, Zonotopes, unbounded

_SPACING = 5  # over the order: of the steps whose errors keep their direction, as a share of age
_MOST_COMPARISONS = 1 << 19  # of errors with those directions, for each set


class Leap:
    """Where a map takes some sets in each of so many steps, along the `axes` of the moving entries.

    With y = [z − centre; 1] and any rows Ψⱼ, and with Rᵢ = Ψᵢ M − Ψᵢ₊₁,

        Ψ₀ yⱼ = Ψⱼ y₀ + Σ Ψᵢ E η + Σ Rᵢ y        summed over i < j

    So the computed Ψⱼ = Ψ₀ Mʲ need not be accurate: what they are off by is measured.
    """

    def __init__(self, period: PeriodMap, sets: Zonotopes, steps: int, axes: Axes) -> None:
        (count, size), n, matrix = sets.centre.shape, axes.slip.shape[1], period.matrix
        rows, power = axes.rows(period), matrix
        while rows.shape[1] <= steps * n:
            rows, power = (
                np.concatenate([rows, rows[:, : (steps + 1) * n - rows.shape[1]] @ power], 1),
                power @ power,
            )
        self._period, self._sets, self._axes, self._steps = period, sets, axes, steps
        self._rows, start = rows, period.offset(sets)

        def summed(values: np.ndarray) -> np.ndarray:
            """Over the steps, of values [P, T n, k]."""
            times, width = values.shape[1] // n, values.shape[2]
            total = np.ones(times) @ values.reshape(count, times, n * width)
            return np.asarray(total).reshape(count, n, width)

        changes = rows.reshape(count, steps + 1, -1) - rows[:, :n].reshape(count, 1, -1)
        self._moves = (changes.reshape(rows.shape) @ start[..., None]).reshape(count, steps + 1, n)
        responses = rows[:, :-n, :size] @ period.errors
        self._responses = responses.reshape(count, steps, n, responses.shape[2])
        self._error_sum = up(summed(np.abs(responses)).sum(2), steps + responses.shape[2])
        # The residuals, and all that any product with the rows can be off by.
        reach = np.pad(
            np.maximum(period.radius, np.abs(start[:, :-1]) + sets.rough.radius),
            ((0, 0), (0, 1)),
            constant_values=1,
        )
        terms = np.abs(matrix) @ reach[..., None] + 4 * reach[..., None]
        terms[:, :size] += np.abs(period.errors).sum(2, keepdims=True)
        terms *= of_sum(size + 1)
        terms[:, :size] += period.rounding[..., None]
        off = summed(np.abs(rows[:, :-n] @ matrix - rows[:, n:])) @ reach[..., None]
        self._rounding = up((off + summed(np.abs(rows)) @ terms)[..., 0], steps + size)

    @property
    def _orbit(self) -> Orbit:
        rows = self._rows.reshape(*self._moves.shape, -1)
        return Orbit(self._sets, self._axes, rows, self._moves, self._responses)

    def stays_in(self, tube: Tube) -> bool:
        """Before the last step. The tube must have this leap's axes."""
        starts, axes, *parts = self._orbit
        orbit = Orbit(starts, axes, *(part[:, :-1] for part in parts))
        stray = tube.stray(orbit.rows, orbit.moves, np.linspace(0, 1, self._steps))
        if not (up(stray + self._error_sum + self._rounding) <= tube.margin).all():
            return False
        slip = np.pad(2 * self.slip, ((0, 0), (0, starts.centre.shape[1] - stray.shape[1])))
        reached = ((bounds_along(orbit, v, slip), bounds) for v, bounds in tube.assumed)
        return all(((low <= ends) & (ends <= high)).all() for ends, (low, high) in reached)

    def hull(self, entries: int) -> np.ndarray:
        """A box [2, P, entries] around the first of the moving entries, at every step."""
        centre = self._sets.centre
        ends = centre[:, :entries] + self._orbit.extent(np.eye(entries, centre.shape[1])[None])
        return widened(
            ends, up(self.slip[:, :entries]) + EPS * (np.abs(ends) + np.abs(centre[:, :entries]))
        )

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

        Errors that point nearly the same way become one generator, and a box for how they differ.
        """
        sets, n, forward = self._sets, self._responses.shape[2], self._axes.forward
        merged, differences = _merged(self._responses.transpose(0, 3, 1, 2), order)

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
        count, columns, directions, _ = merged.shape
        errors = forward @ merged.reshape(count, columns * directions, n).swapaxes(1, 2)
        after = after.plus(lifted(errors), sensitivity.repeat(directions, axis=1))
        after = after.plus(lifted(self._axes.box(differences)), np.eye(sensitivity.shape[2])[ORDER])
        slip = self.slip + of_sum(0) * np.abs(centre[:, :n])
        return after.plus_box(np.arange(n), slip, np.eye(sensitivity.shape[2])[LEAP])


def _merged(responses: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Fewer generators [P, G, K, n] that hold some [P, G, T, n], with the help of a box [P, n].

    Each is projected on the nearest of K of them, which are picked ever further apart in time.
    In a long leap, a block of steps goes where its first does.
    """
    (count, columns, steps, n), picked = responses.shape, [0]
    while (following := picked[-1] + 1 + picked[-1] * _SPACING // order) < steps:
        picked.append(following)
    responses = responses.reshape(count * columns, steps, n)
    directions = responses[:, picked] / length(responses[:, picked])[..., None]
    block = -(-steps * len(picked) * columns // _MOST_COMPARISONS) or 1
    widths, box = np.zeros(directions.shape[:2]), np.zeros((len(responses), n))
    for row, (each, along) in enumerate(zip(responses, directions, strict=True)):
        nearest = np.abs(each[::block] @ along.T).argmax(1).repeat(block)[:steps]
        lengths = np.einsum("ij,ij->i", each, chosen := along.take(nearest, 0))
        widths[row] = np.bincount(nearest, np.abs(lengths), len(picked))
        box[row] = np.ones(steps) @ np.abs(each - lengths[:, None] * chosen)
    merged = up(widths, steps)[..., None] * directions
    rounded = up(box + of_sum(0) * np.abs(merged).sum(1), steps).reshape(count, columns, n)
    return merged.reshape(count, columns, len(picked), n), up(rounded.sum(1), columns)
