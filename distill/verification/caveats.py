"""Warnings of what a claim of safety leaves out."""

from dataclasses import replace

import numpy as np

from distill.core.errors import warn
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import MARGINAL, linearise, operating_point
from distill.loops.structure import Structure
from distill.loops.worst_cases import worst_cases
from distill.verification.replay import refute

_STEPS, _SUBSTEPS, _MOST_WORK = 1000, 2, 1e7


def warn_of_caveats(loop: ClosedLoop, safe: bool) -> None:
    """`safe` says that the stepped model was not seen to fail."""
    plant = loop.plant
    if not plant.constrained:
        warn(
            f"No state of {plant.name} has a safe bound, and it has no requirements, "
            "so there is nothing to prove."
        )
        return
    if plant.linear and plant.endless and (growing := _unchecked_growth(loop)):
        warn(
            f"{', '.join(growing)} has no bound, and grows without limit. Once it overflows, "
            "the law has no action. Give it a safe bound, or leave it out of the plant."
        )
    dt = None if plant.continuous else plant.interface.dt
    if safe and dt and (failure := _continuous_failure(loop)):
        warn(
            f"Safety holds in Euler steps of {dt:g} s. The continuous plant, with the action held "
            f'between samples, fails: it {failure}. Set stepping = "continuous", or a smaller dt.'
        )


def _unchecked_growth(loop: ClosedLoop) -> list[str]:
    """The states of a linear plant that no bound or action depends on, and that are unstable."""
    plant = loop.plant
    matter = Structure(loop).essential(node for each, _ in plant.checks for node in each.clauses)
    free = np.flatnonzero(~matter[: plant.states])
    A = linearise(loop, loop.initial.mean(0)[None]).A[0]
    values, vectors = np.linalg.eig(A[np.ix_(free, free)])
    moved = vectors[:, np.abs(values) > 1 + MARGINAL].any(1)
    return [plant.state_names[index] for index in free[moved]]


def _continuous_failure(loop: ClosedLoop) -> str | None:
    """From the linearised loop's worst cases, at a gain of 1. Finding none proves nothing."""
    plant = replace(loop.plant, continuous=True, stated_substeps=_SUBSTEPS)
    loop = ClosedLoop(plant, loop.law)
    steps = (
        int(min(_STEPS, _MOST_WORK / plant.loop_size + 1))
        if plant.endless
        else plant.steps_to_prove
    )
    scenarios, fails_at = worst_cases(loop, operating_point(loop), steps)
    predicted = fails_at.min() < np.inf
    if plant.linear and not predicted:
        return None
    until = min(fails_at.min() + 1, steps) if predicted else plant.interface.horizon
    found = refute(loop, scenarios, steps, int(until))
    return f"breaks {found.violation.bound} at step {found.violation.step:,}" if found else None
