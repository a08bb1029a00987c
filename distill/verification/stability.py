"""How much gain, phase and delay a linearised loop stands before it stops being stable.

The loop is broken at the plant's inputs, and all of those change together.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import schur
from scipy.optimize import brentq

from distill.loops.linearisation import OperatingPoint, stability

MAX_GAIN = 1e3
MAX_MARGIN_STATES = 128
_GAINS, _AT_ONCE = 200, 20  # that are tried on each side of 1
_FREQUENCIES = np.geomspace(1e-7, math.pi, 1500)  # radians per sample


class Margins(NamedTuple):
    lower_gain: float
    upper_gain: float
    phase: float  # degrees, either way
    delay: float  # samples


def margins_at(point: OperatingPoint) -> Margins | None:
    """None unless the loop is stable there."""
    small = max(point.local.B.shape) <= MAX_MARGIN_STATES
    smooth = point.at_rest and not point.on_boundary
    if not (small and smooth and stability(point.spectral_radius()) == "stable"):
        return None
    n = point.moving
    A, B, K = point.local.A[:n, :n], point.local.B[:n], point.local.K[:, :n]
    frequencies, phases = _crossovers(A, B, K)
    return Margins(
        _first_unstable(A, B @ K, 1 / MAX_GAIN) or 0.0,
        _first_unstable(A, B @ K, MAX_GAIN) or math.inf,
        math.degrees(np.abs(phases).min(initial=math.inf)),
        float((phases % (2 * math.pi) / frequencies).min(initial=math.inf)),
    )


def least_damping(point: OperatingPoint) -> float:
    """The least damping ratio −Re s / |s| of a pole exp(s). It is 1 at zero, and 0 at 1."""
    rates = np.log(point.eigenvalues().astype(complex) + 1e-300)
    return float((-rates.real / (np.abs(rates) + 1e-300)).min())


def _first_unstable(A: np.ndarray, feedback: np.ndarray, last: float) -> float | None:
    """Of the gains from 1 to `last`."""

    def excess(gains: np.ndarray | float) -> np.ndarray:
        return np.abs(np.linalg.eigvals(A + np.multiply.outer(gains, feedback))).max(-1) - 1

    gains = np.geomspace(1, last, _GAINS)
    for first in range(1, _GAINS, _AT_ONCE):
        if (unstable := excess(gains[first : first + _AT_ONCE]) >= 0).any():
            index = first + int(unstable.argmax())
            return float(brentq(excess, gains[index - 1], gains[index]))
    return None


def _crossovers(A: np.ndarray, B: np.ndarray, K: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each ω at which an eigenvalue of K (exp(iω) I − A)⁻¹ B has modulus 1, and its angle there.

    To lag by that angle would put a pole of the closed loop on the unit circle.
    """
    loop_gains = _loop_gains(A, B, K)

    def excess(frequency: float, branch: int) -> float:
        return float(np.abs(loop_gains(np.array([frequency])))[0, branch] - 1)

    resonances = np.abs(np.angle(np.linalg.eigvals(A)))
    grid = np.union1d(_FREQUENCIES, resonances[resonances > _FREQUENCIES[0]])
    above = np.abs(loop_gains(grid)) > 1
    places, branches = np.nonzero(above[1:] != above[:-1])
    brackets = zip(grid[places], grid[places + 1], branches, strict=True)
    found = np.array([brentq(excess, *ends, args=(k,), xtol=1e-20) for *ends, k in brackets])
    return found, np.angle(loop_gains(found)[np.arange(len(found)), branches])


def _loop_gains(A: np.ndarray, B: np.ndarray, K: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From frequencies [F] to those eigenvalues [F, m], by rising modulus."""
    triangle, basis = schur(A, output="complex")
    into, out_of = basis.conj().T @ B, K @ basis

    def at(frequencies: np.ndarray) -> np.ndarray:
        z = np.exp(1j * frequencies)[:, None] * (1 + 1e-13)
        solved = np.zeros((len(A), len(z), len(K)), complex)
        for row in reversed(range(len(A))):
            later = np.tensordot(triangle[row, row + 1 :], solved[row + 1 :], 1)
            solved[row] = (into[row] + later) / (z - triangle[row, row])
        responses = np.tensordot(out_of, solved, 1).swapaxes(0, 1)
        values = responses[:, 0] if len(K) == 1 else np.linalg.eigvals(responses)
        return np.take_along_axis(values, np.abs(values).argsort(1), 1)

    return at
