"""Allowances for floating-point rounding, which is to nearest."""

import numpy as np

# Of a short formula or a library function, as a share of the size of its terms: 32 units in the
# last place. numpy's functions are within 4.
EPS = 2.0**-47
TINY = 1e-200  # covers underflow, even when multiplied by `HUGE`
HUGE = 1e100  # a set that reaches this is lost


def of_sum(terms: int) -> float:
    """The allowance for a sum of so many products."""
    return EPS + terms * 2.0**-52


def up(size: np.ndarray, terms: int = 0) -> np.ndarray:
    """At least the true value of a computed sum of magnitudes."""
    return size * (1 + of_sum(terms)) + TINY


def hull(values: np.ndarray) -> np.ndarray:
    """Bounds [2, ...] on the true values behind some computed ones [k, ...].

    Rounding never changes a sign, so a square stays fit for a root.
    """
    pad = EPS * np.abs(values) + TINY
    low = values - np.where(np.signbit(values), pad, np.minimum(pad, values))
    return np.array([low.min(0), (values + pad).max(0)])
