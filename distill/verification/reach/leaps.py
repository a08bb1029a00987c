"""Many periods at once, for a loop that moves little in each.

One period is enclosed over a whole tube, as a linear map with a bounded error. That map holds for
as long as the sets stay in the tube, which is checked. docs/safety.md gives the argument.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distill.verification.reach.forms import Region
from distill.verification.reach.rounding import EPS, TINY, length, of_sum, up
from distill.verification.reach.zonotopes import LEAP, ORDER, Zonotopes, unbounded

_INFLATION = 1.2  # of the tube that is predicted
_NEGLIGIBLE = 1e-12  # an error, as a share of the state
_SAMPLES_PER_OCTAVE = 6  # of the steps, from which it is predicted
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
    """z' − centre = matrix · [z − centre; 1] + errors · η + δ, with |η|∞ ≤ 1 and |δ| ≤ rounding,
    for z in some set."""

    centre: np.ndarray  # [P, N]
    radius: np.ndarray  # [P, N], of a box around that set
    matrix: np.ndarray  # [P, N + 1, N + 1], whose last row keeps the 1
    errors: np.ndarray  # [P, N, G]
    sensitivity: np.ndarray  # [P, G, J]
    rounding: np.ndarray  # [P, N]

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
        # Most columns hold only rounding. A leap is much quicker with one box in their place.
        sizes = np.abs(columns)
        tiny = (sizes <= _NEGLIGIBLE * (np.abs(before.centre) + radius)[..., None]).all((0, 1))
        errors, sensitivity = columns[..., ~tiny], shadow.sensitivity[:, rows[~tiny]]
        rounding = up(sizes[..., tiny].sum(2), len(tiny))
        return cls(before.centre, radius, matrix, errors, sensitivity, rounding)

    def offset(self, sets: Zonotopes) -> np.ndarray:
        """[z − centre; 1] for their centres."""
        return np.column_stack([sets.centre - self.centre, np.ones(len(sets))])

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

    def rows(self, period: PeriodMap) -> np.ndarray:
        """`inverse`, widened [P, n, N + 1] to act on what that map acts on."""
        more = period.matrix.shape[2] - self.inverse.shape[2]
        return np.pad(self.inverse, ((0, 0), (0, 0), (0, more)))

    def box(self, radius: np.ndarray) -> np.ndarray:
        """Generators [P, n, 2 n] that hold every d with |inverse · d| ≤ radius [P, n]."""
        slip = up(self.slip * radius.sum(1, keepdims=True), radius.shape[1])
        return np.concatenate(
            [self.forward * radius[:, None], slip[..., None] * np.eye(radius.shape[1])], 2
        )


class Tube(NamedTuple):
    """It holds whatever is within `margin` of z + θ · drift along the `axes`, for θ from 0 to 1.
    There z is any start if the starts are `kept`, and else their centre."""

    starts: Zonotopes
    around: Region  # a turned box that holds the starts
    axes: Axes
    drift: np.ndarray  # [P, n]
    kept: np.ndarray  # [P]
    margin: np.ndarray  # [P, n]

    @classmethod
    def predicted(cls, period: PeriodMap, starts: Zonotopes, steps: int, moving: int) -> "Tube":
        """One that is likely to hold so many steps: the starts, swept and widened, or a plain box
        where they change so much that this is smaller. It looks at only some of the steps."""
        move, count = steps * period.matrix[:, :-1, -1:], len(starts)
        bend = steps * (period.matrix[:, :-1, :-1] @ move - move) / 8
        spanning = [starts.generators, starts.ball, period.errors, 1e-3 * move, bend]
        axes = Axes.of(np.concatenate(spanning, 2)[:, :moving])
        times, rows = _some_powers(axes.rows(period), period.matrix, steps - 1)
        responses = np.abs(rows[..., :-1] @ period.errors[:, None]).sum(3)
        errors = np.diff(times, append=steps) @ responses
        moves = ((rows - rows[:, :1]) @ period.offset(starts)[:, None, :, None])[..., 0]

        tube = cls(starts, _turned_box(starts), axes, moves[:, -1], np.ones(count, bool), errors)
        swept, boxed = (
            errors + tube._replace(kept=kept).stray(rows, moves, times / times[-1])
            for kept in (tube.kept, ~tube.kept)
        )
        width = starts.region.spread(rows[:, 0, :, :-1])[0]
        kept = np.log((width / 2 + swept + TINY) / (boxed + TINY)).sum(1) < 0
        margin = _INFLATION * np.where(kept[:, None], swept, boxed) + 0.02 * np.abs(tube.drift)
        return tube._replace(kept=kept, margin=margin + 1e-3 * margin.max(1, keepdims=True))

    def stray(self, rows: np.ndarray, moves: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """How far [P, n] from its middle the starts are taken by those `rows` [P, T, n, N + 1],
        which move their centre by `moves` [P, T, n], at those `shares` [T] of the drift."""
        slopes = rows[..., :-1] - (self.kept[:, None, None, None] * rows[:, :1, :, :-1])
        spread = self.around.spread(slopes.reshape(len(rows), -1, slopes.shape[3]))[0]
        aside = np.abs(moves - shares[:, None] * self.drift[:, None])
        return up((spread.reshape(aside.shape) + aside).max(1) + EPS * np.abs(self.drift))

    def as_sets(self) -> Zonotopes:
        starts, axes, drift = self.starts, self.axes, self.drift
        n, size = drift.shape[1], starts.centre.shape[1]
        half, centre = axes.forward @ drift[..., None] / 2, starts.centre.copy()
        centre[:, :n] += half[..., 0]
        slip = axes.slip * np.abs(drift).sum(1, keepdims=True) + EPS * np.abs(centre[:, :n])
        rows = (self.kept[:, None] | (np.arange(size) >= n))[..., None]
        sets = replace(
            starts,
            centre=centre,
            generators=starts.generators * rows,
            ball=starts.ball * rows,
            bounds=unbounded(centre),
        )
        more = np.concatenate([half, axes.box(self.margin)], 2)
        more = np.pad(more, ((0, 0), (0, size - n), (0, 0)))
        return sets.plus(more).plus_box(np.arange(n), up(2 * slip))


def _turned_box(sets: Zonotopes) -> Region:
    axes, size = Axes.of(np.concatenate([sets.generators, sets.ball], 2)), sets.centre.shape[1]
    box = axes.box(sets.region.spread(axes.inverse)[0])
    nothing, slip = box[..., :0], box[..., size:].sum(2)
    return Region(sets.centre, box[..., :size], nothing, nothing, slip, unbounded(sets.centre))


def _some_powers(rows: np.ndarray, matrix: np.ndarray, last: int) -> tuple[np.ndarray, np.ndarray]:
    """Times [T] from 0 to `last` that thin out, and rows · matrixᵗ [P, T, ·, ·] at each."""
    times, found, stride, power = [0], [rows], 1, matrix
    while times[-1] + stride < last:
        times, found = [*times, times[-1] + stride], [*found, found[-1] @ power]
        if times[-1] >= _SAMPLES_PER_OCTAVE * 2 * stride:
            stride, power = 2 * stride, power @ power
    end = found[-1] @ np.linalg.matrix_power(matrix, last - times[-1])
    return np.array([*times, last]), np.stack([*found, end], 1)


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

    def stays_in(self, tube: Tube) -> bool:
        """Before the last step. The tube must have this leap's axes."""
        rows, moves = self._rows.reshape(*self._moves.shape, -1)[:, :-1], self._moves[:, :-1]
        stray = tube.stray(rows, moves, np.linspace(0, 1, self._steps))
        return bool((up(stray + self._error_sum + self._rounding) <= tube.margin).all())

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
        blocks = forward @ totals.swapaxes(1, 2).reshape(count, n, totals[0].size // n)
        after = after.plus(lifted(blocks), np.tile(sensitivity, (1, len(edges), 1)))
        after = after.plus(
            lifted(self._axes.box(up(differences, self._responses[0].size))),
            np.eye(sensitivity.shape[2])[ORDER],
        )
        slip = self.slip + of_sum(0) * np.abs(centre[:, :n])
        return after.plus_box(np.arange(n), slip, np.eye(sensitivity.shape[2])[LEAP])
