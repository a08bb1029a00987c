"""How much gain and delay a closed loop stands before it stops being stable."""

import itertools
import math

import numpy as np
from scipy.optimize import brentq

from distill.loops.linearisation import OperatingPoint, stability

MAX_GAIN = 1e3
MAX_MARGIN_STATES = 128


def gain_margin(point: OperatingPoint) -> list[float] | None:
    """The range around 1 of a gain on all actions that keeps a stable loop stable."""
    if not _has_margins(point):
        return None

    def edge(gains: np.ndarray, beyond: float) -> float:
        for good, bad in itertools.pairwise(gains):
            if point.spectral_radius(bad) >= 1:
                return float(brentq(lambda gain: point.spectral_radius(gain) - 1, good, bad))
        return beyond

    return [
        edge(np.geomspace(1, 1 / MAX_GAIN, 200), 0.0),
        edge(np.geomspace(1, MAX_GAIN, 200), math.inf),
    ]


def delay_margin(point: OperatingPoint) -> float | None:
    """The delay of all actions, in steps, at which a stable loop first has a pole on the circle.

    That needs an eigenvalue λ of K (zI − A)⁻¹ B with λ z⁻ᵈ = 1 at some z = exp(iω).
    """
    if not _has_margins(point):
        return None
    n = point.moving
    A, B, K = point.local.A[:n, :n], point.local.B[:n], point.local.K[:, :n]

    def loop_gains(frequency: float) -> np.ndarray:
        shifted = np.exp(1j * frequency) * (1 + 1e-13) * np.eye(len(A)) - A
        values = np.linalg.eigvals(K @ np.linalg.solve(shifted, B))
        return values[np.argsort(np.abs(values))]

    def excess(frequency: float, branch: int) -> float:
        return float(np.abs(loop_gains(frequency))[branch] - 1)

    resonances = np.abs(np.angle(np.linalg.eigvals(A)))
    grid = np.union1d(np.geomspace(1e-7, math.pi, 1500), resonances[resonances > 1e-7])
    above = np.abs([loop_gains(frequency) for frequency in grid]) > 1
    delays = [math.inf]
    for index, branch in np.argwhere(above[1:] != above[:-1]):
        crossover = brentq(excess, grid[index], grid[index + 1], args=(branch,), xtol=1e-20)
        delays.append(np.angle(loop_gains(crossover)[branch]) % (2 * math.pi) / crossover)
    return float(min(delays))


def _has_margins(point: OperatingPoint) -> bool:
    small = max(point.local.B.shape) <= MAX_MARGIN_STATES
    smooth = point.at_rest and not point.on_boundary
    return small and smooth and stability(point.spectral_radius()) == "stable"
