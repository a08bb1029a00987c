"""A verdict by reachability, for any plant. docs/safety.md gives the argument."""

import numpy as np

from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.verification.reach.budget import Budget, OutOfBudget
from distill.verification.reach.checks import Check
from distill.verification.reach.cover import (
    Cover,
    Open,
    Outline,
    Pieces,
    middle_and_radius,
)
from distill.verification.reach.flowpipe import first_substeps
from distill.verification.reach.traps import NoTrap, Traps, find_traps
from distill.verification.verdicts import Proved, Refuted, Unknown, Verdict, when

_TIME_CONSTANTS = 30  # of the slowest mode, within which a piece must reach a trap
_GAIN_PARTS = 8  # where one trap does not serve a whole interval
_FINITE_SHARE = 0.1  # of the budget, to find how far a proof gets that cannot be finished


@np.errstate(all="ignore")
def reach(
    plant: Plant, law: Law, gains: np.ndarray, total: int, all_or_nothing: bool = False
) -> Verdict:
    """`gains` [Q, 2] are intervals, and `total` is the budget.

    Where all time is out of reach, it finds how far a proof gets, unless it is `all_or_nothing`.
    """
    budget, traps, steps, endless = Budget(total), None, plant.steps_to_prove, ""
    if plant.endless:
        try:
            traps, gains = _traps(plant, law, gains, budget)
            steps = (
                2 * plant.interface.horizon + 1 + int(_TIME_CONSTANTS * traps.frame.settling.max())
            )
        except (NoTrap, OutOfBudget) as stop:
            endless = str(stop) or f"looking for a set that maps into itself {_spent(total)}"
            if all_or_nothing:
                return Unknown(endless)
            budget, steps = Budget(int(_FINITE_SHARE * total)), plant.interface.horizon
    cover = Cover(plant, law, steps, traps, budget)
    found = cover.run(Pieces.of(plant, gains))
    if isinstance(found, Refuted):
        return found
    if endless:
        covered = found.covered if found else steps
        return Unknown(endless, covered=covered, pieces=cover.closed)
    if found:
        reason = _in_words(found, plant, steps, total)
        return Unknown(reason, covered=found.covered, pieces=cover.closed)
    return Proved(None if plant.endless else plant.last_step, cover.closed)


@np.errstate(all="ignore")
def outline_of(plant: Plant, law: Law, gains: np.ndarray, steps: int, total: int) -> Outline | None:
    """What to draw of the first steps of a proof."""
    hull = np.tile(np.array([np.inf, -np.inf])[:, None], (steps, 1, plant.states))
    outline = Outline(hull, np.full((steps, len(Check.all_of(plant))), np.inf))
    found = Cover(plant, law, steps, None, Budget(total), outline).run(Pieces.of(plant, gains))
    return None if found else outline


def _traps(plant: Plant, law: Law, gains: np.ndarray, budget: Budget) -> tuple[Traps, np.ndarray]:
    """Also gives the intervals of gains that they are for."""

    def over(own: np.ndarray) -> tuple[Traps, np.ndarray]:
        halves = np.column_stack(middle_and_radius(*own.T))
        return find_traps(plant, law, halves, first_substeps(plant, law), budget), own

    try:
        return over(gains)
    except NoTrap:
        if not np.ptp(gains, axis=1).any():
            raise
    cuts = np.linspace(gains[:, 0], gains[:, 1], _GAIN_PARTS + 1)
    return over(np.column_stack([cuts[:-1].ravel(), cuts[1:].ravel()]))


def _spent(total: int) -> str:
    return f"used up the limit of {total:,} steps of pieces, which --budget raises"


def _in_words(left: Open, plant: Plant, steps: int, total: int) -> str:
    dt = plant.interface.dt
    at = when(int(np.ceil(left.time)), left.time * dt if dt else None)
    doubt = f"{left.what} could not be shown {at}"
    if left.what is None:
        doubt = f"the enclosure was lost {at}"
        if plant.endless and left.time >= steps:
            doubt = "the enclosure had not come to the equilibrium by then"
    if not left.out_of_budget:
        return f"{doubt}, and splitting would not help"
    return f"{doubt}, and splitting {_spent(total)}" if left.time else f"the proof {_spent(total)}"
