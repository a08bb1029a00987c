"""Allowances for floating-point rounding, which is to nearest."""

from typing import Any

import numpy as np

# Of a short formula or a library function, as a share of the size of its terms: 32 units in the
# last place. numpy's functions are within 4.
EPS = 2.0**-47
TINY = 1e-200  # covers underflow, even when multiplied by `HUGE`
HUGE = 1e100  # a set that reaches this is lost
_OUTWARD = np.array([-1.0, 1.0])[:, None, None]


def of_sum(terms: int) -> float:
    """The allowance for a sum of so many products: twice the classical bound, and a little more."""
    return (terms + 4) * 2.0**-52


def up(size: np.ndarray, terms: int = 0) -> np.ndarray:
    """At least the true value of a computed sum of magnitudes."""
    return size * (1 + EPS + of_sum(terms)) + TINY


def length(vectors: np.ndarray, axis: int = -1) -> np.ndarray:
    """At least the Euclidean length, even where the squares underflow."""
    return up(np.sqrt(np.square(vectors).sum(axis)), vectors.shape[axis]) + 1e-150


def summed(sizes: np.ndarray, round_leads: int) -> np.ndarray:
    """The most that Σ sizesᵢ ξᵢ can be along the last axis, but for rounding. So many of the first
    ξᵢ lie within the unit ball, and each of the others within ±1."""
    if not round_leads:
        return np.asarray(sizes.sum(-1))
    return np.asarray(length(sizes[..., :round_leads]) + sizes[..., round_leads:].sum(-1))


def hull(values: np.ndarray, exact: Any = False) -> np.ndarray:
    """Bounds [2, ...] on the true values behind computed ones [k, ...] that are not `exact`.

    Rounding never changes a sign, so a square stays fit for a root.
    """
    size, negative = np.abs(values), np.signbit(values)
    away = np.where(exact, 0, EPS * size + TINY)
    toward = np.minimum(away, size)
    low, high = values - np.where(negative, away, toward), values + np.where(negative, toward, away)
    return np.array([low.min(0), high.max(0)])


def widened(bounds: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Of bounds [2, P, k]. The allowance must cover this addition's rounding too."""
    return np.asarray(bounds + _OUTWARD * by)


def interval_sum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of bounds [2, P, k]. Exact where a term or the sum is zero, so a state may touch a bound."""
    total = a + b
    return widened(total, np.where((a == 0) | (b == 0), 0, EPS * np.abs(total)))
