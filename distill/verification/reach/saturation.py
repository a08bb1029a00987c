"""Cutting sets in two where an action saturates, so that the clip is nearly exact on each part."""

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.verification.reach.forms import FORMS
from distill.verification.reach.periods import with_switches
from distill.verification.reach.zonotopes import Zonotopes

# A cut is worth its cost where the clip's error is above these: a share of the output's range, and
# so many times what a cut leaves undecided.
_OF_THE_RANGE, _OF_THE_REST = 0.02, 3


def cut_at_limits(
    loop: ClosedLoop, sets: Zonotopes, may: np.ndarray
) -> tuple[np.ndarray, Zonotopes]:
    """Cut each set that `may` [P] at the limit where that gains most, if it gains enough.

    Gives the set that each part came from, and the parts.
    """
    region, limits = sets.region, loop.plant.interface.actions.limits
    table, signals = with_switches(sets)[0], region.unknowns(len(loop.signals))
    outputs = loop.outputs(loop.seen(region.variables(), signals, table), signals, table)
    low, high = outputs.range_beside(*limits)
    errors = (
        (high - limits[:, None]).clip(min=0) * (limits[:, None] - low).clip(min=0) / (high - low)
    )
    enough = np.maximum(_OF_THE_RANGE * (high - low), _OF_THE_REST * sets.beside_the_leads(outputs))
    worth = np.hstack(np.nan_to_num(errors / enough, posinf=0))
    forked = np.flatnonzero(may & (worth.max(1) > 1))
    if not len(forked):
        return np.arange(len(sets)), sets
    rows = np.append(np.arange(len(sets)), forked)
    # For each part, the sign of its outputs less each limit [P', 2 m], or zero where that is free.
    sides = np.zeros((len(rows), worth.shape[1]))
    sides[forked, worth[forked].argmax(1)] = 1
    sides[len(sets) :] = -sides[forked]
    finite = np.nan_to_num(limits.ravel(), posinf=0, neginf=0)
    beyond = FORMS["affine"](np.vstack([np.eye(limits.shape[1])] * 2), -finite, outputs)
    return rows, sets.cut(beyond, rows, sides)
