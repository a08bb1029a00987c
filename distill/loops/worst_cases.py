"""The worst cases of a linearised loop, in closed form. They seed a search, and prove nothing.

For δz' = M δz + c + D s, the least that h · δz can be at step T comes from the corner −sign(h Mᵀ)
of the initial box, under the signals s(t) = −sign(h M^(T−1−t) D).
"""

import math
from typing import NamedTuple

import numpy as np

from distill.core.duals import NUMPY_DUALS, seeded
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import (
    Linearisation,
    OperatingPoint,
    beginning,
    first_box,
    in_region,
    linearise,
)
from distill.loops.scenarios import Scenario, Scenarios, hold_of
from distill.plants.cases import Cases
from distill.plants.courses import Course
from distill.plants.ranges import corners_of

_MOST_NUMBERS = 1 << 22  # in the responses from which worst cases are worked out
_MOST_CORNERS = 32  # of the constants' ranges
_MOST_AIMS = 256


class LinearMargins(NamedTuple):
    """K margins near a state: values + by_state · δx + by_input · δu, in their clauses' units."""

    values: np.ndarray  # [K]
    by_state: np.ndarray  # [K, N]
    by_input: np.ndarray  # [K, m]
    spans: np.ndarray  # [K, 2], the first and the last step at which each counts
    necessary: np.ndarray  # [K], whether a requirement is broken where it is below zero

    @classmethod
    @np.errstate(all="ignore")
    def at(cls, loop: ClosedLoop, local: Linearisation) -> "LinearMargins":
        plant, size, m = loop.plant, loop.size, len(local.inputs)
        width, none = size + m, np.zeros(0)
        parts = [(none, np.zeros((0, size)), np.zeros((0, m)), np.zeros((0, 2)), none > 0)]
        state, inputs = seeded(local.state[None], width), seeded(local.inputs[None], width, size)
        calm = seeded(loop.calm(local.state[None]), width, width)
        x, held = loop.split(state, NUMPY_DUALS)[0], loop.held(state, inputs, calm, NUMPY_DUALS)
        values = plant.values(x, held, NUMPY_DUALS)
        for each, schedule in plant.checks:
            cases = Cases(plant, each)
            if not cases.nodes:
                continue
            duals = [node.compute(values, NUMPY_DUALS) for node in cases.nodes]
            rows = np.array(
                [np.append(np.ravel(v)[0], np.broadcast_to(d, width)) for v, d, _ in duals]
            )
            rows = np.nan_to_num(
                rows / each.clause_units[cases.clause_of, None], posinf=0, neginf=0
            )
            first = each.window.last if schedule.some else each.window.first
            needed = np.isin(
                np.arange(len(rows)), [] if schedule.some else cases.junction.necessary()
            )
            spans = np.tile([first, each.window.last], (len(rows), 1))
            parts.append((rows[:, 0], rows[:, 1 : 1 + size], rows[:, 1 + size :], spans, needed))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def extreme_constants(loop: ClosedLoop) -> np.ndarray:
    """[Q, c]: the middle of their ranges, and then some of the corners."""
    box = loop.initial[:, loop.moving :]
    return np.array([box.mean(0), *(corners_of(box, _MOST_CORNERS) if box.size else [])])


def near_operating_point(loop: ClosedLoop, point: OperatingPoint) -> Linearisation:
    """For each of the `extreme_constants`: at the equilibrium, or where the safe box holds none, at
    the middle of the initial box."""
    state, constants = point.local.state, extreme_constants(loop)
    state = state if loop.plant.safe.holds(state[: loop.plant.states]) else first_box(loop).mean(0)
    states = np.hstack([np.tile(state[: loop.moving], (len(constants), 1)), constants])
    return linearise(loop, states, in_region(NUMPY_DUALS, point.region))


class WorstCases(NamedTuple):
    scenarios: Scenarios
    fails_at: np.ndarray  # [S], the step at which the linearised loop fails, or inf


@np.errstate(all="ignore")
def worst_cases(loop: ClosedLoop, point: OperatingPoint, steps: int) -> WorstCases:
    """For each margin and each of the `extreme_constants`: where it first fails, and is least."""
    linear = near_operating_point(loop, point)
    margins = LinearMargins.at(loop, linear[0])
    found = [
        case
        for index in range(len(linear.state))
        for case in _worst(loop, linear[index], margins, steps)
    ]
    scenarios, fails_at = zip(*found, strict=True)
    return WorstCases(Scenarios.of(list(scenarios)), np.array(fails_at))


def _worst(
    loop: ClosedLoop, local: Linearisation, margins: LinearMargins, steps: int
) -> list[tuple[Scenario, float]]:
    n, hold = loop.moving, hold_of(steps)
    M, D, c = local.M[:n, :n], local.D[:n], (local.following - local.state)[:n]
    for _ in range(hold.bit_length() - 1):  # from here on, one step stands for `hold` of them
        c, D, M = c + M @ c, D + M @ D, M @ M
    seen = (margins.by_state + margins.by_input @ local.K)[None, :_MOST_AIMS, :n]  # [T, K, n]: h Mᵗ
    while len(seen) * hold <= steps and 2 * seen.size <= _MOST_NUMBERS and np.abs(M).max() > 1e-12:
        seen, M = np.concatenate([seen, seen @ M]), M @ M
    seen = np.nan_to_num(seen[: steps // hold + 1])
    low, high = loop.initial[:, :n] - local.state[:n]
    responses, drifts = np.nan_to_num(seen @ D), seen @ c
    added, offsets = drifts - np.abs(responses).sum(-1), np.zeros(drifts.shape)
    if loop.begins:  # from here on, `seen` is in the start
        begun, slopes = beginning(loop, local.state)
        offsets, seen = seen @ (begun - local.state)[:n], seen @ slopes[:n, :n]
    least = seen @ (low + high) / 2 - np.abs(seen) @ (high - low) / 2 + added.cumsum(0) - added
    least += offsets

    cases = []
    for row in range(seen.shape[1]):
        first, last = (int(min(np.ceil(time / hold), len(seen) - 1)) for time in margins.spans[row])
        reached = np.nan_to_num(margins.values[row] + least[first : last + 1, row])
        lowest = reached.min() + 1e-6 * np.nan_to_num(np.ptp(reached), posinf=0)
        steady = np.where(responses[:, row].sum(0) > 0, -1.0, 1.0)
        for end in {
            first + int(np.argmax(reached <= level)) for level in (lowest, max(lowest, -1e-300))
        }:
            signs = np.vstack([-np.sign(responses[:end, row][::-1]), steady])
            corner = loop.within_initial(
                np.append(np.where(seen[end, row] > 0, -1, 1), np.zeros(loop.size - n))
            )
            corner[n:] = local.state[n:]
            fails = margins.necessary[row] and reached[end - first] < 0
            cases.append(
                (
                    Scenario(corner, Course.of(np.where(signs, signs, steady), hold)),
                    end * hold if fails else math.inf,
                )
            )
    return cases
