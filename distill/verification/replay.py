"""Stepping one start as `evaluate` would. Only a failure that replays is a counterexample."""

from collections.abc import Iterator

import numpy as np

from distill.core.schema import MAX_HORIZON
from distill.laws.law import Law
from distill.plants.disturbances import Schedule
from distill.plants.plant import Plant
from distill.sim.runs import Run, Tally
from distill.sim.starts import Starts
from distill.verification.verdicts import Refuted, Violation


def replay(
    plant: Plant, law: Law, starts: Starts, steps: int, until: int, rough: bool = False
) -> Refuted | None:
    """The first to fail by step `until`, disturbed as in a run of `steps`."""
    for run, schedules in _steps(plant, law, starts, steps, until, rough):
        if run.tally.broken_at.min() < np.inf:
            times = run.tally.failed_at
            i = int(times.argmin())
            bound = run.tally.failure(plant, i, run.state[i])
            found = Violation.of(plant, starts.states[i], bound, times.item(i), reset_seed=0)
            pushed = schedules[i].text(plant, run.steps) if len(plant.disturbed) else None
            horizon = max(run.steps, plant.last_step)
            return Refuted(
                **vars(found), gain=starts.gains.item(i), disturbance=pushed, horizon=horizon
            )
    return None


def tally_of(plant: Plant, law: Law, starts: Starts, steps: int, until: int) -> Tally:
    """How they all fare by step `until`."""
    *_, (run, _) = _steps(plant, law, starts, steps, until, rough=False)
    return run.tally


def _steps(
    plant: Plant, law: Law, starts: Starts, steps: int, until: int, rough: bool
) -> Iterator[tuple[Run, list[Schedule]]]:
    assert starts.pushes is not None
    at = starts.noise_steps(steps)
    schedules = [Schedule.of(at, push(at)) for push in starts.pushes]
    run, gains = Run(plant, starts.states, rough), starts.gains[:, None]
    for times in np.array_split(np.arange(min(until, MAX_HORIZON)), until // 1000 + 1):
        for noise in np.stack([schedule(times) for schedule in schedules], 1) * plant.noise_bound:
            with np.errstate(all="ignore"):
                run.advance(law.outputs(run.observation), gains, noise)
            yield run, schedules
