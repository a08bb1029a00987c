"""Linear conditions at a sample that keep a linear plant in its box until the next.

docs/safety.md gives the argument.
"""

import math
from typing import NamedTuple

import numpy as np

from distill.plants.dynamics import Dynamics

_REMAINDER = 1e-6  # of a state's unit: the room that the cubics' error takes
_MOST_ROWS = 20_000


class Limits(NamedTuple):
    """`bounds[0]` ≤ X x + U u ≤ `bounds[1]`. The bounds allow for disturbance and constants."""

    X: np.ndarray  # [k, n]
    U: np.ndarray  # [k, m]
    bounds: np.ndarray  # [2, k]

    @classmethod
    def none(cls, states: int, actions: int) -> "Limits":
        return cls(np.zeros((0, states)), np.zeros((0, actions)), np.zeros((2, 0)))


def between_samples(f: Dynamics, dt: float, box: np.ndarray, speed: np.ndarray) -> Limits | None:
    """For the rates `f` and a box [2, n]. That no rate passes `speed` [n] is among the conditions.

    None where the period would need too many intervals.
    """
    (n, width), bounded = f.slopes.shape, np.isfinite(box).any(0)
    third, rates = np.linalg.matrix_power(f.A, 3), _columns(f)
    rows, bounds = [rates], [np.stack([-speed, speed])]
    now, time, h = f.held(0), 0.0, 1.0  # time and h are shares of dt, and so exact
    while time < 1:
        h = min(2 * h, 1 - time)
        # The fourth derivative is A³ Φ(time) Φ(s) x'(0), for s within the interval.
        fourth = np.abs(third @ now.A)[bounded]
        while (
            not (fourth @ _largest_growth(f.A, h * dt) @ speed).max() * (h * dt) ** 4
            <= 144 * _REMAINDER
        ):
            if (h := h / 2) < 1e-12:
                return None
        later = f.held((time := time + h) * dt)
        first, last = (_columns(at)[bounded] for at in (now, later))
        leaving, arriving = (h * dt * (at.A @ rates)[bounded] for at in (now, later))
        # The cubic's Bernstein coefficients, as a quartic. The error is in the middle one.
        middle = (first + last) / 2 + (leaving - arriving) / 6
        rows += [first + leaving / 4, middle, last - arriving / 4, last]
        bounds += [box[:, bounded] + np.array([[k], [-k]]) for k in (0, _REMAINDER, 0, 0)]
        if len(rows) * bounded.sum() > _MOST_ROWS:
            return None
        now = later
    X, U, c, D = np.split(np.vstack(rows), [n, width, width + 1], axis=1)
    return Limits(X, U, np.hstack(bounds) - c.T + np.outer([1, -1], np.abs(D).sum(1)))


def _columns(f: Dynamics) -> np.ndarray:
    return np.column_stack([f.slopes, f.c, f.D])


def _largest_growth(A: np.ndarray, span: float) -> np.ndarray:
    """A bound on each entry of |exp(A s)| for s up to `span`.

    With M as |A| off the diagonal and A on it, |exp(A s)| ≤ exp(M s) ≤ I + ∫ exp(M s) ds max(M, 0).
    """
    from scipy.linalg import expm  # slow to import

    n = len(A)
    M = np.where(np.eye(n, dtype=bool), A, np.abs(A))
    if np.abs(M).sum() * span > 1e12:
        return np.full((n, n), math.inf)
    integral = expm(span * np.block([[M, np.eye(n)], [np.zeros((n, 2 * n))]]))[:n, n:]
    return np.eye(n) + np.abs(integral) @ M.clip(min=0)
