"""Many periods at once, for a loop that moves little in each.

One period is enclosed over a whole tube, as a linear map with a bounded error. That map holds for
as long as the sets stay in the tube, which is checked. docs/safety.md gives the argument.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distill.verification.reach.rounding import EPS, TINY, length, of_sum, up
from distill.verification.reach.zonotopes import LEAP, Zonotopes, unbounded

_INFLATION = 1.25  # of the tube that is predicted


def with_shadow(sets: Zonotopes) -> Zonotopes:
    """The shadow is a box about the same centre, so its leads come to hold the period's slopes."""
    box = _box_radius(sets)[..., None] * np.eye(sets.centre.shape[1])
    return replace(sets, shadow=Zonotopes.spanned(sets.centre, box, sets.sensitivity.shape[2]))


def _box_radius(sets: Zonotopes) -> np.ndarray:
    """Powers of two, so that dividing by them is exact."""
    return np.ldexp(1.0, np.frexp(np.maximum(sets.rough.radius, 1e-100))[1])


class PeriodMap(NamedTuple):
    """z' − centre = matrix · [z − centre; 1] + errors · η, with |η|∞ ≤ 1."""

    centre: np.ndarray  # [P, N]
    matrix: np.ndarray  # [P, N + 1, N + 1], whose last row keeps the 1
    errors: np.ndarray  # [P, N, G]
    sensitivity: np.ndarray  # [P, G, J]

    @classmethod
    def of(cls, before: Zonotopes, after: Zonotopes) -> "PeriodMap":
        """It holds on `before`, which was followed with its shadow."""
        shadow, (count, size) = after.shadow, before.centre.shape
        assert shadow is not None
        matrix = np.tile(np.eye(size + 1), (count, 1, 1))
        matrix[:, :size, :size] = shadow.generators[..., :size] / _box_radius(before)[:, None]
        matrix[:, :size, size] = shadow.centre - before.centre
        columns = np.concatenate([shadow.errors, shadow.ball], 2)  # a box holds a ball
        rows = np.minimum(np.arange(columns.shape[2]), shadow.errors.shape[2])
        return cls(before.centre, matrix, columns, shadow.sensitivity[:, rows])

    def effect(self, metric: np.ndarray) -> np.ndarray:
        """Of the errors [P]."""
        return np.asarray(length(metric @ self.errors, 1).sum(1))


class Leap:
    """Where a map takes some sets in each of so many steps.

    The computed powers Φⱼ need not be accurate. What each differs from the map times the one before
    is bounded, and counts as one more error in every step.
    """

    def __init__(self, period: PeriodMap, sets: Zonotopes, steps: int) -> None:
        (count, size), matrix = sets.centre.shape, period.matrix[:, None]
        powers = np.broadcast_to(np.eye(size + 1), matrix.shape)
        while powers.shape[1] <= steps:
            powers = np.concatenate([powers, matrix @ powers[:, -1:] @ powers[:, : steps + 1 - powers.shape[1]]], 1)
        # This covers the rounding of the map's last column too.
        rounding = of_sum(size + 1) * np.abs(matrix) @ np.abs(powers[:, :-1])
        residuals = up(np.abs(powers[:, 1:] - matrix @ powers[:, :-1]) + rounding)[:, :, :size]

        start = np.column_stack([sets.centre - period.centre, np.ones(count)])
        reach = up(np.abs(start) + np.pad(sets.rough.radius, ((0, 0), (0, 1))))[..., None]
        summed = up(residuals[..., :size].sum(1), steps)
        known = residuals.max(1) @ reach + summed @ np.abs(period.errors).sum(2, keepdims=True)
        known = up(known, size + period.errors.shape[2])
        extra = 2 * (known + 2 * summed @ known)
        extra = np.where(up(known + summed @ extra, size) <= extra, extra, np.nan)
        errors = np.concatenate([period.errors, extra * np.eye(size)], 2)
        sensitivity = np.pad(period.sensitivity, ((0, 0), (0, size), (0, 0)))
        self.period = period._replace(errors=errors, sensitivity=sensitivity)

        self._sets, self._steps, self._slopes = sets, steps, powers[:, :, :size, :size]
        self._responses = self._slopes[:, :-1] @ errors[:, None]  # [P, steps, N, G]
        self._moves = (powers[:, :, :size] @ start[:, None, :, None])[..., 0] - start[:, None, :size]
        # All that the products above, and those that `end` takes, can be off by.
        sizes = np.abs(powers[:, :, :size])
        terms = sizes.max(1) @ reach + sizes[..., :size].sum(1) @ np.abs(errors).sum(2, keepdims=True)
        self._rounding = up(2 * of_sum(size + 1) * (terms[..., 0] + np.abs(sets.centre)))

    @property
    def drift(self) -> np.ndarray:
        return self._moves[:, -2]

    def stray(self, drift: np.ndarray) -> np.ndarray:
        """How far [P, N] a state can be from z₀ + θ · drift, before the last step."""
        (count, size), steps = drift.shape, self._steps
        changes = (self._slopes[:, :-1] - np.eye(size)).reshape(count, -1, size)
        spread = self._sets.region.spread(changes)[0].reshape(count, steps, size)
        aside = np.abs(self._moves[:, :-1] - np.linspace(0, 1, steps)[:, None] * drift[:, None])
        errors = up(np.abs(self._responses).sum((1, 3)), self._responses[0].size)
        return up((spread + aside).max(1) + errors + self._rounding + EPS * np.abs(drift))

    def tube(self, moving: int) -> tuple[Zonotopes, np.ndarray]:
        """A set that is likely to hold all the steps, and how far [P, N] it lets a state stray."""
        sets, drift = self._sets, self.drift
        margin = _INFLATION * self.stray(drift) + 0.02 * np.abs(drift) + TINY
        centre = sets.centre + drift / 2
        tube = replace(sets, centre=centre, bounds=unbounded(centre)).plus(drift[..., None] / 2)
        return tube.plus_box(np.arange(moving), up(margin + EPS * np.abs(centre))[:, :moving]), margin

    def end(self, moving: int, coarseness: np.ndarray) -> Zonotopes:
        """The sets after the last step. That share [P] of the errors is due to leaping."""
        sets, (count, size), last = self._sets, self._sets.centre.shape, self._slopes[:, -1]
        moves = np.arange(size) < moving  # the constants stay exactly as they are
        sensitivity = self.period.sensitivity * (1 - coarseness)[:, None, None]
        sensitivity[..., LEAP] += coarseness[:, None]
        after = replace(
            sets,
            centre=sets.centre + moves * self._moves[:, -1],
            generators=np.where(moves[:, None], last @ sets.generators, sets.generators),
            ball=np.where(moves[:, None], last @ sets.ball, sets.ball),
            bounds=np.where(moves, unbounded(sets.centre), sets.bounds),
        )
        responses = moves[:, None] * self._responses.swapaxes(1, 2).reshape(count, size, -1)
        after = after.plus(responses, np.tile(sensitivity, (1, self._steps, 1)))
        return after.plus_box(np.arange(moving), self._rounding[:, :moving])
