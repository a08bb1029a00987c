"""A plant under a law, near the state where it comes to rest."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from distill.core.operations import like
from distill.laws.law import Law, Piece
from distill.plants.plant import Plant

Stability = Literal["stable", "marginal", "unstable"]
MARGINAL = 1e-9  # a modulus this near 1 is taken as 1
_SETTLING_STEPS, _MOST_TRIED = 300, 8  # for a switching law: of one run, and regions near its end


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
    K: np.ndarray  # ∂u/∂x, with zero rows for actions that saturate there
    # Between regions. K is then the least stable one's, and says nothing of the switching loop.
    on_boundary: bool = False

    def eigenvalues(self, gain: float = 1.0) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = np.linalg.eigvals(np.nan_to_num(self.A + gain * self.B @ self.K))
        return values[np.argsort(-np.abs(values), kind="stable")]

    def spectral_radius(self, gain: float = 1.0) -> float:
        return float(np.abs(self.eigenvalues(gain)[0]))


def linearise(
    plant: Plant, law: Law, gain: float = 1.0, resting: np.ndarray | None = None
) -> Linearisation:
    """At that gain of the actuator. Where given, only the `resting` states [n] must stand still."""
    resting = np.ones(plant.states, bool) if resting is None else resting
    if law.switches:
        return _in_its_region(plant, law, gain, resting)
    return _from(plant.initial.mean(0), plant, law, gain, resting)


@np.errstate(all="ignore")
def _in_its_region(plant: Plant, law: Law, gain: float, resting: np.ndarray) -> Linearisation:
    """Each region's law may have an equilibrium. Look near the end of a run, for one in force."""
    end = plant.initial.mean(0)
    for _ in range(min(plant.interface.horizon, _SETTLING_STEPS)):
        after = plant.step(end, law.outputs(plant.observe(end)), gain)[0]
        if not (np.isfinite(plant.observe(after)).all() and plant.safe.holds(after)):
            break
        end = after
    (weights, bias), around = law.gate, partial(_from, plant=plant, gain=gain, resting=resting)
    for region in np.argsort(-(weights @ plant.observe(end) + bias))[:_MOST_TRIED]:
        if (rest := around(end, law=law.local(region)).equilibrium) is not None:
            scores = weights @ plant.observe(rest) + bias
            near = plant.observe(rest + plant.safe.unit) - plant.observe(rest)
            tied = scores >= scores.max() - MARGINAL * np.nan_to_num(
                np.abs(weights - weights[scores.argmax()]) @ np.abs(near)
            )
            if tied[region] and _rests(plant, law, gain, resting, rest):
                loops = [_at(rest, plant, law.local(int(k)), gain) for k in np.flatnonzero(tied)]
                worst = max(loops, key=Linearisation.spectral_radius)
                return replace(worst, on_boundary=len(loops) > 1)
    return _at(None, plant, law.at(plant.observe(plant.initial.mean(0))), gain)


def _rests(plant: Plant, law: Law, gain: float, resting: np.ndarray, state: np.ndarray) -> bool:
    moved = plant.step(state, law.outputs(plant.observe(state)), gain)[0] - state
    return bool((np.abs(moved) <= MARGINAL * (plant.safe.unit + np.abs(state)))[resting].all())


def _from(
    start: np.ndarray, plant: Plant, law: Law, gain: float, resting: np.ndarray
) -> Linearisation:
    solve = partial(_equilibrium, plant, law, gain, resting)
    with np.errstate(all="ignore"):
        rest = solve(start, clipped=False)
        if rest is not None and not _unsaturated(plant, law, rest).all():
            rest = solve(rest, clipped=True)
    return _at(rest, plant, law, gain)


@np.errstate(all="ignore")
def _at(rest: np.ndarray | None, plant: Plant, law: Law, gain: float) -> Linearisation:
    tangent = tangent_under(plant, law, plant.initial.mean(0) if rest is None else rest, gain)
    K = feedback(tangent, law).weights if rest is None else slope_of(tangent, law, rest)
    return Linearisation(rest, *jacobians(tangent), K)


def feedback(plant: Plant, law: Law) -> Piece:
    """One law's outputs as a map of the states, where the observations are linear in those."""
    (piece,), seen = law.pieces, plant.observations
    if seen is None:
        return piece
    C, d = like(piece.bias, seen.slopes), like(piece.bias, seen.c)
    return Piece(piece.weights @ C, piece.weights @ d + piece.bias)


def slope_of(tangent: Plant, law: Law, state: np.ndarray) -> np.ndarray:
    """∂u/∂x [m, n], with zero rows for the actions that saturate there."""
    law = law.at(tangent.observe(state))
    return feedback(tangent, law).weights * _unsaturated(tangent, law, state)[:, None]


def _unsaturated(plant: Plant, law: Law, state: np.ndarray) -> np.ndarray:
    outputs = law.outputs(plant.observe(state))
    return plant.act(outputs) == outputs


def operating_point(plant: Plant, law: Law) -> np.ndarray:
    """The equilibrium, or where the safe box holds none, the middle of the initial box."""
    rest = linearise(plant, law).equilibrium
    return rest if rest is not None and plant.safe.holds(rest) else plant.initial.mean(0)


def tangent_plant(plant: Plant, state: np.ndarray, action: np.ndarray) -> Plant:
    """The linear plant that agrees with this one to first order there."""
    if plant.linear:
        return plant
    scale, seen = np.append(plant.safe.unit, np.ones(len(action))), plant.observations
    return replace(
        plant,
        dynamics=plant.dynamics.tangent(np.append(state, action), scale),
        observations=seen and seen.tangent(state, plant.safe.unit),
        stated_substeps=plant.stepping.substeps,
    )


def tangent_under(plant: Plant, law: Law, state: np.ndarray, gain: float = 1.0) -> Plant:
    """At the action that the law gives there."""
    with np.errstate(all="ignore"):
        return tangent_plant(plant, state, plant.act(law.outputs(plant.observe(state)), gain))


def jacobians(tangent: Plant) -> tuple[np.ndarray, np.ndarray]:
    """∂x'/∂x and ∂x'/∂u, from one sample to the next."""
    return np.nan_to_num(tangent.transition.A), np.nan_to_num(tangent.transition.B)


def _equilibrium(
    plant: Plant, law: Law, gain: float, resting: np.ndarray, x: np.ndarray, clipped: bool
) -> np.ndarray | None:
    """Newton's method on x' = x. An integrator gives a whole line of equilibria, so each step is
    the shortest one, which leaves such a state where it starts."""
    for attempt in range(50):
        wanted = law.outputs(plant.observe(x))
        action = plant.act(wanted) if clipped else wanted
        tangent = tangent_plant(plant, x, gain * action)
        (A, B), residual = jacobians(tangent), (tangent.transition(x, gain * action) - x) * resting
        slope = (
            np.eye(len(x)) - A - (gain * B * (action == wanted)) @ feedback(tangent, law).weights
        )
        finite = residual, slope, plant.dynamics(x, gain * action)
        if not all(np.isfinite(part).all() for part in finite):
            break
        if attempt and (np.abs(residual) <= 1e-13 * (plant.safe.unit + np.abs(x))).all():
            return x
        if attempt > 4 and plant.linear:
            break
        x = x + np.linalg.lstsq(slope * resting[:, None], residual)[0]
    return None
