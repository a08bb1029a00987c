"""Stepping one start as `evaluate` would. Only a failure that replays is a counterexample."""

import numpy as np

from distill.core.schema import MAX_HORIZON
from distill.laws.law import Law
from distill.plants.disturbances import Schedule
from distill.plants.plant import Plant
from distill.sim.starts import Starts
from distill.verification.verdicts import Refuted


def replay(plant: Plant, law: Law, starts: Starts, steps: int, until: int) -> Refuted | None:
    """The first to leave the safe box by step `until`, disturbed as in a run of `steps`."""
    assert starts.pushes is not None
    at = starts.noise_steps(steps)
    schedules = [Schedule.of(at, push(at)) for push in starts.pushes]
    x, gains = starts.states, starts.gains[:, None]
    with np.errstate(all="ignore"):
        for times in np.array_split(np.arange(min(until, MAX_HORIZON)), until // 1000 + 1):
            noises = np.stack([schedule(times) for schedule in schedules], 1) * plant.noise_bound
            for step, noise in zip(times.tolist(), noises, strict=True):
                x, _ = plant.step(x, law.outputs(x), gains, noise)
                if not (inside := plant.safe.holds(x)).all():
                    i = int(inside.argmin())
                    pushed = schedules[i].text(plant, step + 1) if len(plant.disturbed) else None
                    where = starts.states[i].tolist(), plant.safe.broken(x[i]), step + 1
                    return Refuted(*where, reset_seed=0, gain=gains.item(i), disturbance=pushed)
    return None
