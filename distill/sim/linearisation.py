"""A plant under a law, near the state where it comes to rest."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from distill.laws.law import Law
from distill.plants.dynamics import Dynamics
from distill.plants.plant import Plant

Stability = Literal["stable", "marginal", "unstable"]
MARGINAL = 1e-9  # a modulus this near 1 is taken as 1


def stability(radius: float) -> Stability:
    return (
        "stable" if radius < 1 - MARGINAL else "marginal" if radius <= 1 + MARGINAL else "unstable"
    )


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


def linearise(plant: Plant, law: Law) -> Linearisation:
    middle = plant.initial.mean(0)
    with np.errstate(all="ignore"):
        rest = _equilibrium(plant, law, middle, clipped=False)
        if rest is not None and not _unsaturated(plant, law, rest).all():
            rest = _equilibrium(plant, law, rest, clipped=True)
        at, (piece,) = middle if rest is None else rest, law.pieces
        K = piece.weights if rest is None else slope_of(plant, law, rest)
        action = plant.interface.actions.clip(law.outputs(at))
        return Linearisation(rest, *jacobians(plant, at, action), K)


def slope_of(plant: Plant, law: Law, state: np.ndarray) -> np.ndarray:
    """∂u/∂x [m, n]: the weights, with zero rows for the actions that saturate there."""
    (piece,) = law.pieces
    return piece.weights * _unsaturated(plant, law, state)[:, None]


def _unsaturated(plant: Plant, law: Law, state: np.ndarray) -> np.ndarray:
    return plant.interface.actions.clip(law.outputs(state)) == law.outputs(state)


def operating_point(plant: Plant, law: Law) -> np.ndarray:
    """The equilibrium, or where the safe box holds none, the middle of the initial box."""
    rest = linearise(plant, law).equilibrium
    return rest if rest is not None and plant.safe.holds(rest) else plant.initial.mean(0)


def tangent_plant(plant: Plant, state: np.ndarray, action: np.ndarray) -> Plant:
    """The linear plant that agrees with this one to first order there."""
    if plant.linear:
        return plant
    with np.errstate(all="ignore"):
        slopes, f = np.hstack(jacobians(plant, state, action)), plant.transition
        offset = np.nan_to_num(f(state, action) - slopes @ np.append(state, action))
    tangent = Dynamics(slopes, offset, {}, f.disturbance)
    return replace(plant, interface=replace(plant.interface, dt=None), dynamics=tangent)


def jacobians(plant: Plant, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """∂x'/∂x and ∂x'/∂u: exact for the linear part, by central differences for the rest."""
    n, both, slopes = len(state), np.append(state, action), plant.transition.slopes.copy()
    steps = 1e-6 * (np.abs(both) + np.append(plant.safe.unit, np.ones(len(action))))
    up, down = both[:, None] + np.diag(steps), both[:, None] - np.diag(steps)
    for row, node in plant.transition.nonlinear.items():
        slopes[row] += np.nan_to_num((node.compute(up) - node.compute(down)) / (2 * steps))
    return slopes[:, :n], slopes[:, n:]


def _equilibrium(plant: Plant, law: Law, x: np.ndarray, clipped: bool) -> np.ndarray | None:
    """Newton's method on x' = x. An integrator gives a whole line of equilibria, so each step is
    the shortest one, which leaves such a state where it starts."""
    (piece,) = law.pieces
    for attempt in range(50):
        wanted = law.outputs(x)
        action = plant.interface.actions.clip(wanted) if clipped else wanted
        residual = plant.transition(x, action) - x
        A, B = jacobians(plant, x, action)
        slope = np.eye(len(x)) - A - (B * (action == wanted)) @ piece.weights
        if not (np.isfinite(residual).all() and np.isfinite(slope).all()):
            break
        if attempt and (np.abs(residual) <= 1e-13 * (plant.safe.unit + np.abs(x))).all():
            return x
        if attempt > 4 and plant.linear:
            break
        x = x + np.linalg.lstsq(slope, residual)[0]
    return None
