"""Tubes: guesses at all that some sets will pass through in a leap. The leap checks them."""

from dataclasses import dataclass, field, replace

import numpy as np

from distill.verification.reach.forms import FORMS, Form, Region
from distill.verification.reach.period_maps import Axes, Orbit, PeriodMap
from distill.verification.reach.rounding import EPS, TINY, up, widened
from distill.verification.reach.zonotopes import Zonotopes, unbounded

_INFLATION = 1.2  # of what is predicted
_SAMPLES_PER_OCTAVE = 6  # of the steps, from which it is


@dataclass(frozen=True)
class Tube:
    """It holds whatever is within `margin` of z + θ · drift along the orbit's axes, for θ from 0
    to 1. There z is any start if the starts are `kept`, and else their centre.

    Such a box is far wider than the orbit in most directions. So the tube also keeps each number
    that the loop clips within bounds of its own, which `assumed` lists.
    """

    orbit: Orbit  # as predicted, at only some of the steps
    around: Region  # a turned box that holds the starts
    kept: np.ndarray  # [P]
    margin: np.ndarray  # [P, n]
    assumed: list[tuple[Form, np.ndarray]] = field(default_factory=list)

    @classmethod
    def predicted(cls, period: PeriodMap, starts: Zonotopes, steps: int, moving: int) -> "Tube":
        """The starts, swept and widened, or a plain box where they change so much that this is
        smaller. The map need not hold all the way."""
        orbit = _sampled_orbit(period, starts, steps, moving)
        shares, errors = _times(steps - 1) / (steps - 1), np.abs(orbit.responses).sum((1, 3))
        tube = cls(orbit, _turned_box(starts), np.ones(len(starts), bool), errors)
        swept, boxed = (
            errors + replace(tube, kept=kept).stray(orbit.rows, orbit.moves, shares)
            for kept in (tube.kept, ~tube.kept)
        )
        width = starts.region.spread(orbit.rows[:, 0, :, :-1])[0]
        kept = np.log((width / 2 + swept + TINY) / (boxed + TINY)).sum(1) < 0
        margin = _INFLATION * np.where(kept[:, None], swept, boxed) + 0.02 * np.abs(tube.drift)
        return replace(tube, kept=kept, margin=margin + 1e-3 * margin.max(1, keepdims=True))

    @property
    def drift(self) -> np.ndarray:
        return self.orbit.moves[:, -1]

    def stray(self, rows: np.ndarray, moves: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """How far [P, n] from its middle the starts are taken by those `rows` [P, T, n, N + 1],
        which move their centre by `moves` [P, T, n], at those `shares` [T] of the drift."""
        slopes = rows[..., :-1] - (self.kept[:, None, None, None] * rows[:, :1, :, :-1])
        spread = self.around.spread(slopes.reshape(len(rows), -1, slopes.shape[3]))[0]
        aside = np.abs(moves - shares[:, None] * self.drift[:, None])
        return up((spread.reshape(aside.shape) + aside).max(1) + EPS * np.abs(self.drift))

    def as_sets(self) -> Zonotopes:
        starts, axes, drift = self.orbit.starts, self.orbit.axes, self.drift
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

    def clip(self, v: Form, low: np.ndarray, high: np.ndarray) -> Form:
        """The operation "clip" over this tube. It assumes that `v` stays near what is predicted."""
        least, most = bounds_along(self.orbit, v)
        more = (_INFLATION - 1) * (most - least) / 2
        bounds = np.array([
            np.fmax(least - more, np.where(least > low, low, -np.inf)),
            np.fmin(most + more, np.where(most < high, high, np.inf)),
        ])  # fmt: skip
        self.assumed.append((v, bounds))
        narrower = np.array([np.maximum(v.range[0], bounds[0]), np.minimum(v.range[1], bounds[1])])
        return FORMS["clip"](replace(v, bounds=narrower), low, high)


def bounds_along(orbit: Orbit, v: Form, slip: np.ndarray | float = 0.0) -> np.ndarray:
    """Bounds [2, P, k] on a form over a tube, where the states are within `slip` [P, N] of an
    orbit. The tube's rows after the states may be anything that they are in the tube."""
    assert v.region is not None
    starts, (count, size) = orbit.starts, orbit.starts.centre.shape
    slopes = np.broadcast_to(v.slopes, (count, *v.slopes.shape[1:]))
    gap = starts.centre - v.region.centre[:, :size]
    unknown = np.hstack(
        [slip + EPS * size * (np.abs(gap) + starts.rough.radius), v.region.radius[:, size:]]
    )
    middle = v.middle + (slopes[..., :size] @ gap[..., None])[..., 0]
    error = up(v.error + EPS * v.size + (np.abs(slopes) @ unknown[..., None])[..., 0], size)
    extent = orbit.extent(slopes[..., :size])
    return widened(middle + extent, error + EPS * np.abs(extent))


def _sampled_orbit(period: PeriodMap, starts: Zonotopes, steps: int, moving: int) -> Orbit:
    """Up to the last step but one."""
    move = steps * period.matrix[:, :-1, -1:]
    bend = steps * (period.matrix[:, :-1, :-1] @ move - move) / 8
    spanning = [starts.generators, starts.ball, period.errors, 1e-3 * move, bend]
    axes = Axes.of(np.concatenate(spanning, 2)[:, :moving])
    strides, found = np.diff(_times(steps - 1)), [axes.rows(period)]
    powers = {stride: np.linalg.matrix_power(period.matrix, stride) for stride in set(strides)}
    for stride in strides:
        found.append(found[-1] @ powers[stride])
    rows = np.stack(found, 1)
    moves = ((rows - rows[:, :1]) @ period.offset(starts)[:, None, :, None])[..., 0]
    responses = strides[:, None, None] * (rows[:, :-1, :, :-1] @ period.errors[:, None])
    return Orbit(starts, axes, rows, moves, responses)


def _times(last: int) -> np.ndarray:
    """From 0 to `last`, ever further apart."""
    times = [0]
    while times[-1] < last:
        stride = 1 << max((times[-1] // _SAMPLES_PER_OCTAVE).bit_length() - 1, 0)
        times.append(min(times[-1] + stride, last))
    return np.array(times)


def _turned_box(sets: Zonotopes) -> Region:
    axes, size = Axes.of(np.concatenate([sets.generators, sets.ball], 2)), sets.centre.shape[1]
    box = axes.box(sets.region.spread(axes.inverse)[0])
    nothing, slip = box[..., :0], box[..., size:].sum(2)
    return Region(sets.centre, box[..., :size], nothing, nothing, slip, unbounded(sets.centre))
