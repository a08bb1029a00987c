"""How far a law's readings, memory and actions go, and so what ranges its integers should have.

Nothing here needs to be exact: saturation is inside the proof of the integer code.
"""

from collections.abc import Sequence

import numpy as np

from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import natural_scale
from distill.sim.runs import simulate
from distill.verification.envelope import extreme_scenarios
from distill.verification.reach.forms import FORMS
from distill.verification.reach.zonotopes import Zonotopes

# Times the usual distance from the middle. The widest still leaves that distance 2¹⁷ counts.
_NARROW, _WIDE, _WIDEST = 4, 16, 1 << 12
_STILL = 1e-13  # of its size: an entry that varies less than this does so only by rounding
_DIVERGED = 1e3  # times a state's natural scale
_MOST_STEPS = 2000
_BEYOND_A_SWING = 256  # times the value whose term alone would take an action to its limit
_WITH_NO_CLUE = 2.0**14  # which leaves 16 bits after the binary point


@np.errstate(all="ignore")
def usual_box(loop: ClosedLoop) -> np.ndarray:
    """A box [2, n + k + m] around the readings, the memory and the actions in extreme scenarios, up
    to where those fail."""
    steps = min(loop.plant.interface.horizon, _MOST_STEPS)
    scenarios, far = extreme_scenarios(loop, steps), _DIVERGED * natural_scale(loop)
    met, state = [], None
    sound = np.ones(len(scenarios), bool)
    for run, signals in simulate(loop, scenarios, steps):
        state = loop.begin(scenarios.starts, signals) if state is None else state
        met.append(_hull(_with_actions(loop.law, loop.seen(state, signals))[sound]))
        state = run.state
        sound &= ~run.monitor.ended & (np.abs(state) <= far).all(1)
        if not sound.any():
            break
    box = _hull(np.vstack(met))
    return np.where(np.isnan(box), guessed_box(loop.law), box)


@np.errstate(all="ignore")
def ranges_for(
    loop: ClosedLoop, usual: np.ndarray, proved: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Two choices of the magnitudes [n + k + m] at which to saturate, the wider first.

    Both hold the `usual_box` and the `proved` boxes of states, with room to spare. The wide ones
    also hold the safe box and the actions' limits, unless those are vastly larger.
    """
    law = loop.law
    guessed = guessed_ranges(law)
    box = _hull(np.vstack([usual, *(_seen_within(loop, states) for states in proved)]))
    m, middle, radius = law.actions.size, np.abs(box.mean(0)), np.ptp(box, axis=0) / 2
    safe = np.full((2, loop.moving), np.nan)
    safe[:, : loop.plant.states] = loop.plant.safe.bounds
    natural = natural_scale(loop)[: loop.moving] * [[-1], [1]]
    stated = np.abs(_seen_within(loop, np.where(np.isfinite(safe), safe, natural))).max(0)
    limits = np.abs(law.actions.limits).max(0)
    stated[-m:] = np.where(np.isfinite(limits), limits, stated[-m:])
    stated[~(stated > 1e-100) | (stated > 1e100)] = np.nan
    wide = np.fmin(np.fmax(stated, middle + _WIDE * radius), middle + _WIDEST * radius)
    moves = radius > np.maximum(_STILL * middle, 1e-100)
    found = [
        np.where(moves, each, np.fmax(np.where(stated > 0, stated, guessed), 2 * middle))
        for each in (wide, middle + _NARROW * radius)
    ]
    for ranges in found:
        ranges[-m:] = np.minimum(ranges[-m:], np.where(limits > 0, limits, np.inf))
    return found


@np.errstate(all="ignore")
def guessed_ranges(law: Law) -> np.ndarray:
    """From the law alone, where it has no plant: an input saturates only far beyond where its own
    term outweighs an action's limits and bias, or the range of an entry of memory."""
    k, limits = len(law.memory_names), np.abs(law.actions.limits).max(0)
    rows = np.abs(law.blocks[:, 1:] if law.switches else law.matrix[None])
    swings = np.where(limits > 0, limits + rows[..., -1], np.inf)[..., None] / rows[..., :-1]
    ranges = _BEYOND_A_SWING * swings.min((0, 1))
    if law.switches:  # a gate has no units to go by
        ranges = np.where(law.gate.weights.any(0), np.minimum(ranges, _WITH_NO_CLUE), ranges)
    for _ in range(k):
        assert law.memory is not None
        fed = ranges[-k:, None] / np.abs(law.memory.update[:, : len(ranges)])
        ranges = np.where(np.isfinite(ranges), ranges, fed.min(0))
    ranges = np.where(np.isfinite(ranges), ranges, _WITH_NO_CLUE).clip(1e-100, 1e100)
    outputs = (rows @ np.append(ranges, 1)).max(0).clip(1e-100, 1e100)
    return np.append(ranges, np.where((limits > 0) & np.isfinite(limits), limits, outputs))


def guessed_box(law: Law) -> np.ndarray:
    """In place of the `usual_box`, where there is no plant."""
    ranges, m = guessed_ranges(law), law.actions.size
    ranges[:-m] /= _BEYOND_A_SWING
    return np.outer([-1, 1], ranges)


def _seen_within(loop: ClosedLoop, states: np.ndarray) -> np.ndarray:
    """From a box [2, ·] of the loop's moving entries. NaN where a sensor may have no value."""
    low, high = np.hstack([states, loop.initial[:, loop.moving :]])[:, None]
    region = Zonotopes.boxes(low, high, np.arange(loop.size)).region
    seen = loop.seen(region.variables(), region.unknowns(len(loop.signals)), FORMS)
    outputs = [FORMS["affine"](*piece, seen).range[:, 0] for piece in loop.law.pieces]
    box = np.hstack([seen.range[:, 0], loop.law.actions.clip(_hull(np.vstack(outputs)))])
    return np.where(np.abs(box) < 1e100, box, np.nan)


def _with_actions(law: Law, seen: np.ndarray) -> np.ndarray:
    return np.hstack([seen, law(seen)])


def _hull(points: np.ndarray) -> np.ndarray:
    """It passes over what is not finite."""
    points = np.where(np.isfinite(points), points, np.nan)
    return np.array([np.fmin.reduce(points), np.fmax.reduce(points)])
