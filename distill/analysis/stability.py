"""The closed loop near its equilibrium: eigenvalues, and margins of gain and delay."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from distill.sim.plant import Plant

MAX_GAIN = 1e3
MAX_MARGIN_STATES = 128


@dataclass(frozen=True)
class Linearisation:
    """δx' = (A + B K) δx. Without an equilibrium, it is taken at the middle of the initial box."""

    equilibrium: np.ndarray | None
    A: np.ndarray
    B: np.ndarray
    K: np.ndarray  # the weights, with zero rows for actions that saturate there

    def eigenvalues(self, gain: float = 1.0) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = np.linalg.eigvals(np.nan_to_num(self.A + gain * self.B @ self.K))
        return values[np.argsort(-np.abs(values), kind="stable")]

    def spectral_radius(self, gain: float = 1.0) -> float:
        return float(np.abs(self.eigenvalues(gain)[0]))


def linearise(plant: Plant, matrix: np.ndarray) -> Linearisation:
    weights, bias, actions = matrix[:, :-1], matrix[:, -1], plant.interface.actions
    with np.errstate(all="ignore"):
        rest, K = _fixed_point(plant, matrix, plant.initial.mean(0), clipped=False), weights
        if rest is not None and (actions.apply(wanted := weights @ rest + bias) != wanted).any():
            rest = _fixed_point(plant, matrix, rest, clipped=True)
            if rest is not None:
                K = weights * _within_limits(plant, weights @ rest + bias)[:, None]
        at = plant.initial.mean(0) if rest is None else rest
        return Linearisation(rest, *jacobians(plant, at, actions.apply(weights @ at + bias)), K)


def _within_limits(plant: Plant, action: np.ndarray) -> np.ndarray:
    return plant.interface.actions.apply(action) == action


def jacobians(plant: Plant, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """∂x'/∂x and ∂x'/∂u: exact for the linear part, by central differences for the rest."""
    n, both = len(state), np.concatenate([state, action])
    slopes = plant.transition[:, :-1].copy()
    if not plant.linear:
        steps = 1e-6 * (np.abs(both) + np.append(plant.scale, np.ones(len(action))))
        up, down = (plant.advance(*np.hsplit(both + s * np.diag(steps), [n])) for s in (1, -1))
        rows = list(plant.nonlinear)
        slopes[rows] = np.nan_to_num((up - down).T / (2 * steps))[rows]
    return slopes[:, :n], slopes[:, n:]


def _fixed_point(
    plant: Plant, matrix: np.ndarray, x: np.ndarray, clipped: bool
) -> np.ndarray | None:
    """Newton's method on x' = x."""
    weights = matrix[:, :-1]
    for attempt in range(50):
        wanted = weights @ x + matrix[:, -1]
        action = plant.interface.actions.apply(wanted) if clipped else wanted
        residual = plant.advance(x, action) - x
        A, B = jacobians(plant, x, action)
        slope = np.eye(len(x)) - A - (B * (action == wanted)) @ weights
        if not (np.isfinite(residual).all() and np.isfinite(slope).all()):
            break
        if attempt and (np.abs(residual) <= 1e-13 * (plant.scale + np.abs(x))).all():
            return x
        if attempt > 4 and plant.linear:
            break
        x = x + np.linalg.lstsq(slope, residual)[0]
    return None


def gain_margin(loop: Linearisation) -> list[float] | None:
    """The range around 1 of a gain on all actions that keeps a stable loop stable."""
    if not _has_margins(loop):
        return None

    def edge(gains: np.ndarray, beyond: float) -> float:
        for good, bad in itertools.pairwise(gains):
            if loop.spectral_radius(bad) >= 1:
                for _ in range(30):
                    middle = (good + bad) / 2
                    good, bad = (
                        (middle, bad) if loop.spectral_radius(middle) < 1 else (good, middle)
                    )
                return float(good)
        return beyond

    return [
        edge(np.geomspace(1, 1 / MAX_GAIN, 200), 0.0),
        edge(np.geomspace(1, MAX_GAIN, 200), math.inf),
    ]


def delay_margin(loop: Linearisation) -> float | None:
    """The delay of all actions, in steps, at which a stable loop first has a pole on the circle.

    That needs an eigenvalue λ of K (zI − A)⁻¹ B with λ z⁻ᵈ = 1 at some z = exp(iω).
    """
    if not _has_margins(loop):
        return None

    def loop_gains(frequency: float) -> np.ndarray:
        shifted = np.exp(1j * frequency) * (1 + 1e-13) * np.eye(len(loop.A)) - loop.A
        values = np.linalg.eigvals(loop.K @ np.linalg.solve(shifted, loop.B))
        return values[np.argsort(np.abs(values))]

    resonances = np.abs(np.angle(np.linalg.eigvals(loop.A)))
    grid = np.union1d(np.geomspace(1e-7, math.pi, 1500), resonances[resonances > 1e-7])
    above = np.abs([loop_gains(frequency) for frequency in grid]) > 1
    delays = [math.inf]
    for index, branch in np.argwhere(above[1:] != above[:-1]):
        low, high = grid[index], grid[index + 1]
        for _ in range(30):
            middle = (low + high) / 2
            same = (abs(loop_gains(middle)[branch]) > 1) == above[index, branch]
            low, high = (middle, high) if same else (low, middle)
        delays.append(np.angle(loop_gains(low)[branch]) % (2 * math.pi) / low)
    return float(min(delays))


def _has_margins(loop: Linearisation) -> bool:
    small = max(loop.B.shape) <= MAX_MARGIN_STATES
    return small and loop.equilibrium is not None and loop.spectral_radius() < 1
