"""How long a loop must be simulated before its staying safe means anything."""

import numpy as np

from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.linearisation import jacobians, operating_point, slope_of

MOST_STEPS = 10_240_000
_MOST_WORK = 500_000_000  # steps times coefficients
_TIME_CONSTANTS = 20  # of the slowest mode, that a run covers
_PROBES, _MOST_PROBED_STATES = 8, 64
_DOUBLINGS = 40  # beyond 2⁴⁰ steps, rounding would move a loop that stands still


def usual_steps(plant: Plant) -> int:
    """The least that stands in for "for ever"."""
    return max(20_000, plant.interface.horizon)


def most_steps(plant: Plant) -> int:
    """The longest run. It is shorter for a large plant, whose steps take longer."""
    interface = plant.interface
    size = np.count_nonzero(plant.transition.slopes) + interface.states * interface.actions.size
    return int(np.clip(_MOST_WORK // size, usual_steps(plant), MOST_STEPS))


def is_spreading(plant: Plant, seen: np.ndarray, final: np.ndarray, steps: int) -> np.ndarray:
    """Which states [n] end a run clearly outside the box [2, n] of the shorter runs' states.

    Toward a bound, that is fast enough to reach it within ten of the longest runs.
    """
    growth = np.stack([seen[0] - final.min(0), final.max(0) - seen[1]])
    room = np.abs(plant.safe.faces() - seen) * steps / (10 * MOST_STEPS)
    noticeable = np.minimum(room, 0.01 * (seen[1] - seen[0])) + 1e-12 * np.abs(seen)
    return np.asarray((growth > noticeable).any(0))


def steps_needed(plant: Plant, law: Law, gains: list[float]) -> float:
    """From the loop linearised at its operating point, and at some corners of the initial box.

    It is above `most_steps` where no run could show whether the loop settles.
    """
    corners, centre = plant.corners(_PROBES, np.random.default_rng(0)), operating_point(plant, law)
    probes = corners if plant.interface.states <= _MOST_PROBED_STATES else corners[:0]
    needed = [float(usual_steps(plant))]
    with np.errstate(all="ignore"):
        for gain in gains:
            needed += _local_times(plant, law, gain, centre, corners)
            for corner in probes:
                # A mode may stand still at one corner by chance, and be quick all around it.
                settling, leaving = _local_times(plant, law, gain, corner, corner[None])
                needed += [min(settling, most_steps(plant)), leaving]
    return max(needed)


def _local_times(
    plant: Plant, law: Law, gain: float, at: np.ndarray, starts: np.ndarray
) -> tuple[float, float]:
    """For the loop linearised `at` a state: the steps to settle, and to see any `starts` leave."""
    after, action = plant.step(at, law.outputs(at), gain)
    A, B = jacobians(plant, at, action)
    M = np.nan_to_num(A + gain * B @ slope_of(plant, law, at))
    rates = np.log(np.linalg.eigvals(M).astype(complex))
    rates = np.abs(np.where(np.abs(rates.real) > 1e-12, rates.real, rates.imag))
    settling = _TIME_CONSTANTS / rates[rates > 1e-12].min(initial=np.inf)

    # After 2ᵏ steps, `pushed` holds what the offset and each steady disturbance have added.
    offset = (after - at) * (np.abs(after - at) > 1e-13 * (plant.safe.unit + np.abs(at)))
    pushed = np.column_stack([offset, np.diag(plant.transition.disturbance)[:, plant.disturbed]])
    waiting, leaving = np.ones(len(starts), bool), 0.0
    for doubling in range(_DOUBLINGS):
        states, spread = at + (starts - at) @ M.T + pushed[:, 0], np.abs(pushed[:, 1:]).sum(1)
        inside = plant.safe.holds(states - spread) & plant.safe.holds(states + spread)
        leaving = 4 * 2.0**doubling if (waiting & ~inside).any() else leaving
        waiting &= inside
        if not (waiting.any() and M.any()):
            break
        pushed, M = pushed + M @ pushed, M @ M
    return float(settling), leaving
