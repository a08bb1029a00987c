"""Warnings of what a claim of safety leaves out."""

from dataclasses import replace

import numpy as np

from distill.core.errors import warn
from distill.laws.law import Law
from distill.plants.dynamics import Dynamics
from distill.plants.plant import Plant
from distill.sim.starts import Starts
from distill.verification.demands import demanding_starts, worst_starts
from distill.verification.proof import prove, unchecked_growth
from distill.verification.verdicts import Unknown

_STEPS, _STARTS, _SUBSTEPS, _MOST_WORK = 1000, 64, 2, 1e8


def warn_of_caveats(plant: Plant, law: Law, safe: bool) -> None:
    """`safe` says that the stepped model was not seen to fail."""
    if not plant.safe.bounded.any():
        warn(f"No state of {plant.name} has a safe bound, so there is nothing to prove.")
        return
    if plant.linear and (growing := unchecked_growth(plant, law)):
        warn(
            f"{', '.join(growing)} has no bound, and grows without limit. Once it overflows, "
            "every action is NaN. Give it a safe bound, or leave it out of the plant."
        )
    if safe and (dt := plant.interface.dt) and (step := _continuous_failure(plant, law, dt)):
        warn(
            f"Safety is about Euler steps of {dt:g} s. The continuous plant, with the action held "
            f"between samples, fails: it leaves the safe box at step {step:,}. Use a smaller dt."
        )


def _continuous_failure(plant: Plant, law: Law, dt: float) -> int | None:
    """At an actuator gain of 1. Finding none proves nothing."""
    with np.errstate(all="ignore"):
        if plant.linear:
            sampled = replace(plant.interface, dt=None)
            found = prove(replace(plant, interface=sampled, dynamics=plant.dynamics.held(dt)), law)
            if isinstance(found, Unknown) and found.fails:
                return found.step
        pool = demanding_starts(plant, [1.0], np.random.default_rng(0))
        return _simulate(plant, law, dt, worst_starts(plant, law, [1.0], _STEPS) + pool[:_STARTS])


def _simulate(plant: Plant, law: Law, dt: float, starts: Starts) -> int | None:
    steps = int(min(_STEPS, _MOST_WORK / (len(starts) * plant.dynamics.slopes.size) + 1))
    x = starts.states
    for step, noise in enumerate(starts.noise(plant, steps) / dt, 1):
        action = plant.interface.actions.clip(law.outputs(x))
        for _ in range(_SUBSTEPS):
            x = _runge_kutta(plant.dynamics, x, action, noise, dt / _SUBSTEPS)
            if not plant.safe.holds(x).all():
                return step
    return None


def _runge_kutta(f: Dynamics, x: np.ndarray, u: np.ndarray, w: np.ndarray, h: float) -> np.ndarray:
    k1 = f(x, u, w)
    k2 = f(x + h / 2 * k1, u, w)
    k3 = f(x + h / 2 * k2, u, w)
    return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + f(x + h * k3, u, w))
