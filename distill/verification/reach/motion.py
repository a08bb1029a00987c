"""One substep of a continuous plant, for a batch of sets. docs/safety.md gives the argument."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distill.plants.dynamics import Dynamics
from distill.verification.reach.forms import FORMS, Form, Region
from distill.verification.reach.rounding import EPS, TINY, of_sum, up

_ATTEMPTS = 6  # at a tube that holds the motion
_INFLATION = 1.25
_MOST_TERMS, _NEGLIGIBLE = 18, 1e-11  # of the exponential's series


def parts(z: Form, f: Dynamics) -> tuple[Form, Form, Form]:
    """During a period the rows are the states, the actuator's gain, the actions and the noise."""
    n, m = f.B.shape
    return z[:n], z[n + 1 : n + 1 + m], z[n + 1 + m :]


class Motion(NamedTuple):
    """From z₀, the states at the share θ of the substep are within θ · error + curve of
    x₀ + θ (shift + slopes · (z₀ − centre)), and within `margin` of x₀ + θ · drift."""

    slopes: np.ndarray  # [P, n, N]
    shift: np.ndarray  # [P, n]
    error: np.ndarray  # [P, n]; NaN where no tube was found
    curve: np.ndarray  # [P, n]
    blame: np.ndarray  # [P, n, J], of the error
    centre: np.ndarray  # [P, N]
    drift: np.ndarray  # [P, n]
    margin: np.ndarray  # [P, n]

    def end(self, start: Region) -> Form:
        """The states at the end of the substep."""
        (_, n, width), radius = self.slopes.shape, start.radius[..., None]
        slopes, middle = self.slopes + np.eye(n, width), start.centre[:, :n] + self.shift
        size = np.abs(middle) + (np.abs(slopes) @ radius)[..., 0] + self.error
        return Form(start, slopes, middle, self.error + EPS * size, size, np.zeros(0), self.blame)

    def tube(self, start: Region) -> Region:
        return _tube(start, self.drift, self.margin)

    def pick(self, rows: np.ndarray) -> "Motion":
        return Motion(*(column[rows] for column in self))


@dataclass(frozen=True)
class Mover:
    rates: Dynamics
    h: float

    def __call__(self, start: Region, before: Motion | None) -> Motion:
        """Guess a tube from the substep `before`, and widen it until it holds its own motion."""
        drift = margin = 0 * start.centre[:, : len(self.rates.c)]
        if before:
            drift = (
                before.shift + (before.slopes @ (start.centre - before.centre)[..., None])[..., 0]
            )
            margin = _INFLATION * (
                _needed(before, start, before.shift) + before.error + before.curve
            )
            margin += 0.02 * np.abs(drift) + 0.1 * np.abs(drift - before.shift)
        rows, found = np.arange(len(drift)), None
        for attempt in range(_ATTEMPTS):
            motion = self._within(start, drift, margin + TINY)
            held = np.asarray((_needed(motion, start, drift) < motion.margin).all(1))
            found = found or motion
            for ours, theirs in zip(found, motion, strict=True):
                if attempt:
                    ours[rows] = theirs
            if not len(rows := rows[~held]):
                return found
            start, motion = start[~held], motion.pick(~held)
            drift = motion.shift
            margin = _INFLATION ** (attempt + 1) * (
                _needed(motion, start, drift) + 0.02 * np.abs(drift)
            )
        assert found is not None
        found.error[rows] = np.nan
        return found

    def _within(self, start: Region, drift: np.ndarray, margin: np.ndarray) -> Motion:
        """Inside the tube, ż = A (z − centre) + v + e with e bounded. Solve that linear system."""
        tube, (count, n), width = _tube(start, drift, margin), drift.shape, start.centre.shape[1]
        f = self.rates(*parts(tube.variables(), self.rates), FORMS)
        A = np.broadcast_to(self.h * f.slopes, (count, n, width))
        v = self.h * f.middle + (A @ (start.centre - tube.centre)[..., None])[..., 0]
        e = self.h * (f.error + 4 * of_sum(width) * f.size)
        change, error, curve = _exponential(
            np.dstack([A, v]), np.hstack([start.radius, np.ones((count, 1))]), e
        )
        blame = self.h * f.blame + np.zeros((count, n, start.lead.shape[2]))
        blame[..., -1] += (error - e).clip(min=0)
        return Motion(
            change[..., :-1],
            change[..., -1],
            error,
            curve,
            blame,
            start.centre.copy(),
            drift,
            margin,
        )


def _tube(start: Region, drift: np.ndarray, margin: np.ndarray) -> Region:
    """Every z₀ + θ · drift + δ with θ from 0 to 1 and |δ| ≤ margin."""
    n, centre, lead, box = drift.shape[1], start.centre.copy(), start.lead.copy(), start.box.copy()
    centre[:, :n] += drift / 2
    lead[:, :n, -1] = drift / 2
    box[:, :n] = up(box[:, :n] + margin + EPS * np.abs(centre[:, :n]))
    return Region(centre, lead, start.rest, box)


def _needed(motion: Motion, start: Region, drift: np.ndarray) -> np.ndarray:
    """The furthest that the motion can stray from that drift."""
    return up(
        start.spread(motion.slopes)[0] + np.abs(motion.shift - drift) + motion.error + motion.curve
    )


def _exponential(M: np.ndarray, size: np.ndarray, e: np.ndarray) -> tuple[np.ndarray, ...]:
    """For y' = M y + e over unit time, where only the first n of y move and |y(0)| ≤ `size`:
    the rows of exp(M) − I, a bound on what that leaves out, and one on the bend from the chord."""
    n, sizes = M.shape[1], size[..., None]
    A, growth = M[..., :n], np.abs(M[..., :n])
    term, change = A @ M / 2, M.copy()
    curve = (np.abs(term) @ sizes)[..., 0] / 4  # θ − θ² is at most a quarter
    totals = np.dstack([np.abs(M) @ sizes, e]) + TINY  # of the series' terms in magnitude
    bounds = growth @ totals / 2
    for order in range(3, _MOST_TERMS):
        change, totals, bounds = change + term, totals + bounds, growth @ bounds / order
        if not (bounds.sum(2) > _NEGLIGIBLE * totals.sum(2)).any():
            break
        term, curve = A @ term / order, curve + bounds[..., 0]
    # Where |A| v ≤ ρ v for some v > 0, the rest of the series is within exp(ρ) of its first term.
    v = totals.sum(2)
    rho = ((growth @ v[..., None])[..., 0] / v).max(1, keepdims=True)
    tail = 2 * np.exp(rho) * (bounds.sum(2) / v).max(1, keepdims=True) * v
    rounding = _MOST_TERMS * of_sum(M.shape[2]) * v
    return change, up(totals[..., 1] + tail + rounding), up(curve + rounding)
