"""How far a law's readings, memory and actions go, and so what ranges its integers should have.

Nothing here needs to be exact: saturation is inside the proof of the integer code.
"""

from collections.abc import Sequence

import numpy as np

from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import natural_scale
from distill.plants.intervals import INTERVALS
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
_NO_LIMIT = 64  # stands for the limit of an action or a score that has none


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
    loop: ClosedLoop, usual: np.ndarray, reached: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Two choices of the magnitudes [n + k + m] at which to saturate, the wider first.

    Both hold the `usual_box` and the boxes of states that a verdict `reached`, with room to spare.
    The wide ones also hold the safe box and the actions' limits, unless those are vastly larger.
    """
    box = _hull(np.vstack([usual, *(_seen_within(loop, states) for states in reached)]))
    safe = np.full((2, loop.moving), np.nan)
    safe[:, : loop.plant.states] = loop.plant.safe.bounds
    natural = natural_scale(loop)[: loop.moving] * [[-1], [1]]
    stated = np.abs(_seen_within(loop, np.where(np.isfinite(safe), safe, natural))).max(0)
    return ranges_around(loop.law, box, stated)


@np.errstate(all="ignore")
def ranges_around(law: Law, box: np.ndarray, stated: np.ndarray) -> list[np.ndarray]:
    """The same choices, around a box [2, n + k + m]. The wide ones reach for those `stated`."""
    m, middle, radius = law.actions.size, np.abs(box.mean(0)), np.ptp(box, axis=0) / 2
    guessed, stated = guessed_ranges(law), stated.copy()
    limits = np.abs(law.actions.limits).max(0)
    stated[-m:] = np.where(np.isfinite(limits), limits, stated[-m:])
    stated[~(stated > 1e-100) | (stated > 1e100)] = np.nan
    wide = np.fmin(np.fmax(stated, middle + _WIDE * radius), middle + _WIDEST * radius)
    moves = radius > np.maximum(_STILL * middle, 1e-100)
    return [
        np.where(moves, each, np.fmax(np.where(stated > 0, stated, guessed), 2 * middle))
        for each in (wide, middle + _NARROW * radius)
    ]


@np.errstate(all="ignore")
def guessed_ranges(law: Law) -> np.ndarray:
    """From the law alone: an input saturates only far beyond where its own term outweighs an
    action's limit and bias, or the range of an entry of memory."""
    k, limits = len(law.memory_names), np.abs(law.actions.limits).max(0)
    limited = (limits > 0) & np.isfinite(limits)
    rows = np.abs(law.blocks[:, 1:] if law.switches else law.matrix[None])
    sizes = np.where(limited, limits, _NO_LIMIT)
    ranges = _BEYOND_A_SWING * ((sizes + rows[..., -1])[..., None] / rows[..., :-1]).min((0, 1))
    if law.switches:  # a gate's scale means nothing, so its terms go by the least of them
        gate = np.abs(law.gate.weights).max(0)
        least = (gate * ranges)[gate > 0].min(initial=np.inf) + np.abs(law.gate.bias).max()
        ranges = np.fmin(ranges, _BEYOND_A_SWING * least / gate)
    for _ in range(k):
        assert law.memory is not None
        fed = ranges[-k:, None] / np.abs(law.memory.update[:, : len(ranges)])
        ranges = np.where(np.isfinite(ranges), ranges, np.fmin.reduce(fed))
    ranges = np.where(np.isfinite(ranges), ranges, _BEYOND_A_SWING * _NO_LIMIT).clip(1e-100, 1e100)
    return np.append(ranges, sizes.clip(1e-100, 1e100))


def box_of_data(law: Law, readings: np.ndarray) -> np.ndarray:
    """In place of the `usual_box`, from bounds [2, n] on the readings of a law with no memory."""
    outputs = [INTERVALS["affine"](*piece, readings) for piece in law.pieces]
    return np.hstack([readings, law.actions.clip(_hull(np.vstack(outputs)))])


def guessed_box(law: Law) -> np.ndarray:
    """In place of the `usual_box`, where there is neither a plant nor data."""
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
