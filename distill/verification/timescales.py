"""How long a loop must be simulated before its staying safe means anything."""

import numpy as np

from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.plants.stepping import FEWEST_SUBSTEPS
from distill.sim.linearisation import jacobians, operating_point, slope_of, tangent_under
from distill.verification.linear import states_that_matter

_USUAL_STEPS, MOST_STEPS = 20_000, 10_240_000
_MOST_WORK = 500_000_000  # steps times coefficients
_TIME_CONSTANTS = 20  # of the slowest mode, that a run covers
_PROBES, _MOST_PROBED_STATES = 8, 64
_DOUBLINGS = 40  # beyond 2⁴⁰ steps, rounding would move a loop that stands still


def usual_steps(plant: Plant) -> int:
    """The least that stands in for "for ever", or the horizon where nothing must last."""
    if not plant.endless:
        return plant.interface.horizon
    least = _USUAL_STEPS // (FEWEST_SUBSTEPS if plant.continuous else 1)
    return max(least, plant.interface.horizon, 2 * plant.last_step)


def most_steps(plant: Plant) -> int:
    """The longest run. It is shorter for a large plant, whose steps take longer."""
    return int(np.clip(_MOST_WORK // plant.loop_size, usual_steps(plant), MOST_STEPS))


class Spread:
    """Whether longer runs end further out than shorter ones.

    It watches the states, the observations, and the margins that must last. Two cars may drive on
    for ever, so a state that is only looked at counts through what is seen of it.
    """

    def __init__(self, plant: Plant, law: Law, starts: np.ndarray) -> None:
        self._plant, self._law = plant, law
        first, f = self._features(starts), plant.dynamics
        self._seen = np.stack([first.min(0), first.max(0)])
        free = np.outer([-np.inf, np.inf], np.ones(plant.interface.states))
        margins = np.outer([0, 1], np.ones(first.shape[1] - plant.states - free.shape[1]))
        self._faces = np.hstack([plant.safe.faces(), free, np.where(margins, np.inf, 0)])
        self._bounded = np.isfinite(self._faces).any(0)
        causes = f.reads()[states_that_matter(plant, law)].any(0)[: plant.states]
        self._causes = np.concatenate([causes, law.reads, np.zeros(margins.shape[1], bool)])

    def _features(self, states: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            seen = self._plant.observe(states)
            margins = (each.margins(states, self._law(seen)) for each in self._plant.lasting)
            return np.hstack([states, seen, *(margin.clip(max=1) for margin in margins)])

    def goes_on(self, final: np.ndarray, steps: int, last: bool) -> bool:
        """Given where a run ended. Toward a bound, that is fast enough to reach it within ten of
        the longest runs. What has no bound, such as a clock, may still move in the `last` run."""
        seen, final = self._seen, self._features(final)
        growth = np.stack([seen[0] - final.min(0), final.max(0) - seen[1]])
        room = np.abs(self._faces - seen) * steps / (10 * MOST_STEPS)
        noticeable = np.minimum(room, 0.01 * (seen[1] - seen[0])) + 1e-12 * np.abs(seen)
        self._seen = np.stack(
            [np.minimum(seen[0], final.min(0)), np.maximum(seen[1], final.max(0))]
        )
        return bool(
            ((growth > noticeable).any(0) & (self._bounded | self._causes & (not last))).any()
        )


def steps_needed(plant: Plant, law: Law, gains: list[float]) -> float:
    """From the loop linearised at its operating point, and at some corners of the initial box.

    It is above `most_steps` where no run could show whether the loop settles.
    """
    corners, centre = plant.corners(_PROBES, np.random.default_rng(0)), operating_point(plant, law)
    probes = corners if plant.states <= _MOST_PROBED_STATES else corners[:0]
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
    tangent = tangent_under(plant, law, at, gain)
    after, action = tangent.step(at, law.outputs(plant.observe(at)), gain)
    A, B = jacobians(tangent)
    M = np.nan_to_num(A + gain * B @ slope_of(tangent, law, at))
    rates = np.log(np.linalg.eigvals(M).astype(complex))
    rates = np.abs(np.where(np.abs(rates.real) > 1e-12, rates.real, rates.imag))
    settling = _TIME_CONSTANTS / rates[rates > 1e-12].min(initial=np.inf)

    # After 2ᵏ steps, `pushed` holds what the offset and each steady disturbance have added.
    offset = (after - at) * (np.abs(after - at) > 1e-13 * (plant.safe.unit + np.abs(at)))
    pushed = np.column_stack([offset, tangent.transition.D])
    waiting, leaving = np.ones(len(starts), bool), 0.0
    for doubling in range(_DOUBLINGS):
        states, spread = at + (starts - at) @ M.T + pushed[:, 0], np.abs(pushed[:, 1:]).sum(1)
        inside = plant.may_rest(states - spread, action) & plant.may_rest(states + spread, action)
        inside |= 2.0**doubling < plant.last_step
        leaving = 4 * 2.0**doubling if (waiting & ~inside).any() else leaving
        waiting &= inside
        if not (waiting.any() and M.any()):
            break
        pushed, M = pushed + M @ pushed, M @ M
    return float(settling), leaving
