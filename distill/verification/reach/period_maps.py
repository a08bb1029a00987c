"""One period as a linear map with a bounded error, and where such a map takes some sets."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distill.verification.reach.rounding import length, of_sum, up
from distill.verification.reach.zonotopes import Zonotopes

_NEGLIGIBLE = 1e-12  # an error, as a share of the state
_STEPS_AT_ONCE = 64  # so that the products stay in the processor's cache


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


class Orbit(NamedTuple):
    """Some sets at T times, as a map takes them there. Each is given along the `axes`."""

    starts: Zonotopes
    axes: Axes
    rows: np.ndarray  # [P, T, n, N + 1]: `axes.rows`, times the map's powers
    moves: np.ndarray  # [P, T, n], of the centre
    responses: np.ndarray  # [P, T − 1, n, G], to the errors between each time and the next

    def extent(self, directions: np.ndarray) -> np.ndarray:
        """Bounds [2, P, k] on directions [P, k, N] · (z − the starts' centre), but for rounding."""
        (count, times, n), k = self.moves.shape, directions.shape[1]
        along = directions[..., :n] @ self.axes.forward
        slopes = along[:, None] @ self.rows[..., :-1]
        slopes[..., n:] += directions[:, None, :, n:]
        parts = np.array_split(slopes, -(-times // _STEPS_AT_ONCE), axis=1)
        spreads = [
            self.starts.region.spread(part.reshape(count, -1, part.shape[3])) for part in parts
        ]
        radius = np.hstack([spread for spread, _ in spreads]).reshape(count, times, k)
        radius[:, 1:] += np.abs(along[:, None] @ self.responses).sum(3).cumsum(1)
        radius, centres = up(radius, self.responses[0].size), self.moves @ along.swapaxes(1, 2)
        return np.array([(centres - radius).min(1), (centres + radius).max(1)])
