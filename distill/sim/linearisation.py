"""A plant under a law, near the state where it comes to rest."""

from dataclasses import dataclass

import numpy as np

from distill.laws.law import Law
from distill.plants.plant import Plant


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
    (piece,), actions, middle = law.pieces, plant.interface.actions, plant.initial.mean(0)

    def unsaturated(state: np.ndarray) -> np.ndarray:
        return actions.clip(law.outputs(state)) == law.outputs(state)

    with np.errstate(all="ignore"):
        rest = _equilibrium(plant, law, middle, clipped=False)
        if rest is not None and not unsaturated(rest).all():
            rest = _equilibrium(plant, law, rest, clipped=True)
        at = middle if rest is None else rest
        K = piece.weights if rest is None else piece.weights * unsaturated(rest)[:, None]
        return Linearisation(rest, *jacobians(plant, at, actions.clip(law.outputs(at))), K)


def jacobians(plant: Plant, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """∂x'/∂x and ∂x'/∂u: exact for the linear part, by central differences for the rest."""
    n, both, transition = len(state), np.concatenate([state, action]), plant.transition
    slopes = transition.slopes.copy()
    if not plant.linear:
        steps = np.diag(1e-6 * (np.abs(both) + np.append(plant.safe.unit, np.ones(len(action)))))
        up, down = (transition(z[:, :n], z[:, n:]) for z in (both + steps, both - steps))
        rows = list(transition.nonlinear)
        slopes[rows] = np.nan_to_num((up - down).T / (2 * steps.diagonal()))[rows]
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
