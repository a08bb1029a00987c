"""Warnings of what a claim of safety leaves out."""

from dataclasses import replace

import numpy as np

from distill.core.errors import warn
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.verification.demands import demanding_starts, worst_starts
from distill.verification.linear import prove, unchecked_growth
from distill.verification.replay import replay
from distill.verification.verdicts import Unknown

_STEPS, _STARTS, _SUBSTEPS, _MOST_WORK = 1000, 64, 2, 1e8


def warn_of_caveats(plant: Plant, law: Law, safe: bool) -> None:
    """`safe` says that the stepped model was not seen to fail."""
    if not plant.constrained:
        warn(
            f"No state of {plant.name} has a safe bound, and it has no requirements, "
            "so there is nothing to prove."
        )
        return
    if plant.linear and plant.endless and (growing := unchecked_growth(plant, law)):
        warn(
            f"{', '.join(growing)} has no bound, and grows without limit. Once it overflows, "
            "every action is NaN. Give it a safe bound, or leave it out of the plant."
        )
    dt = None if plant.continuous else plant.interface.dt
    if safe and dt and (failure := _continuous_failure(plant, law, dt)):
        warn(
            f"Safety holds in Euler steps of {dt:g} s. The continuous plant, with the action held "
            f'between samples, fails: it {failure}. Set stepping = "continuous", or a smaller dt.'
        )


def _continuous_failure(plant: Plant, law: Law, dt: float) -> str | None:
    """At an actuator gain of 1. Finding none proves nothing."""
    if plant.linear:
        sampled = replace(plant.interface, dt=None)
        held = replace(plant, interface=sampled, dynamics=plant.dynamics.held(dt), requirements=())
        if isinstance(found := prove(held, law), Unknown) and found.fails:
            return f"leaves the safe box at step {found.step:,}"
    pool = demanding_starts(plant, [1.0], np.random.default_rng(0))
    starts = worst_starts(plant, law, [1.0], _STEPS) + pool[:_STARTS]
    steps = int(min(_STEPS, _MOST_WORK / (len(starts) * plant.dynamics.slopes.size) + 1))
    steps = steps if plant.endless else min(steps, plant.interface.horizon)
    continuous = replace(plant, continuous=True, stated_substeps=_SUBSTEPS)
    failure = replay(continuous, law, starts, steps, steps, rough=True)
    return f"breaks {failure.bound} at step {failure.step:,}" if failure else None
