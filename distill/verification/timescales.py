"""How long a loop must be simulated before its staying safe means anything."""

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import Linearisation, OperatingPoint, linearise, natural_scale
from distill.loops.structure import Structure
from distill.loops.worst_cases import near_operating_point
from distill.plants.plant import Plant
from distill.plants.stepping import FEWEST_SUBSTEPS

_USUAL_STEPS, MOST_STEPS = 20_000, 10_240_000
_MOST_WORK = 500_000_000  # steps times coefficients
_TIME_CONSTANTS = 20  # of the slowest mode, that a run covers
_PROBES, _MOST_PROBED_STATES = 16, 64
_DOUBLINGS = 40  # beyond 2⁴⁰ steps, rounding would move a loop that stands still


def usual_steps(plant: Plant) -> int:
    """The least that stands in for "for ever", or the horizon where nothing must last."""
    if not plant.endless:
        return max(plant.interface.horizon, plant.steps_to_prove)
    least = _USUAL_STEPS // (FEWEST_SUBSTEPS if plant.continuous else 1)
    return max(least, plant.interface.horizon, 2 * plant.last_step)


def most_steps(plant: Plant) -> int:
    """The longest run. It is shorter for a large plant, whose steps take longer."""
    return int(np.clip(_MOST_WORK // plant.loop_size, usual_steps(plant), MOST_STEPS))


class Spread:
    """Whether longer runs end further out than shorter ones.

    It watches the states, the readings, and the margins that must last. Two cars may drive on
    for ever, so a state that is only looked at counts through what is seen of it.
    """

    def __init__(self, loop: ClosedLoop, starts: np.ndarray) -> None:
        self._loop, plant, structure = loop, loop.plant, Structure(loop)
        first, seen = self._features(loop.begin(starts, loop.calm(starts))), plant.interface.states
        self._seen = np.stack([first.min(0), first.max(0)])
        self._faces = np.outer([-np.inf, np.inf], np.ones(first.shape[1]))
        self._faces[:, : plant.states], self._faces[0, loop.size + seen :] = plant.safe.bounds, 0
        self._bounded = np.isfinite(self._faces).any(0)
        matter = structure.essential(node for each, _ in plant.checks for node in each.clauses)
        self._causes = np.arange(first.shape[1]) < loop.size + (seen if plant.sensed else 0)
        self._causes[: loop.size] = structure.drives(matter) | (
            structure.fed_back & (not plant.sensed)
        )
        self._read = np.zeros(first.shape[1], bool)
        self._read[loop.moving - len(loop.law.memory_names) : loop.moving] = True
        self._read[loop.size : loop.size + seen] = loop.law.reads
        self.drifts = False  # whether something that the law reads went on in the latest run
        self._growth = np.zeros_like(self._seen)

    @property
    def reach(self) -> np.ndarray:
        """A box [2, ·] around the loop's moving entries, where the runs began and ended."""
        return self._seen[:, : self._loop.moving]

    @np.errstate(all="ignore")
    def _features(self, states: np.ndarray) -> np.ndarray:
        loop, x, calm = self._loop, self._loop.split(states)[0], self._loop.calm(states)
        held = loop.held(states, loop.sample(states, calm).inputs, calm)
        margins = (each.margins(x, held).clip(max=1) for each in loop.plant.lasting)
        return np.hstack([states, loop.read(states, calm), *margins])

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
        # A steady drift, however slow, grows by more in each longer run.
        steady = (growth > 3 * self._growth) & (self._growth > 1e-12 * np.abs(seen))
        self.drifts = bool((((growth > noticeable) | steady).any(0) & self._read).any())
        self._growth = growth
        watched = self._bounded | (self._causes & (not last))
        return bool(((growth > noticeable).any(0) & watched).any())


@np.errstate(all="ignore")
def steps_needed(loop: ClosedLoop, point: OperatingPoint) -> float:
    """From the loop linearised at its operating point, and at some corners of the initial box.

    It is above `most_steps` where no run could show whether the loop settles.
    """
    plant, scale = loop.plant, natural_scale(loop)
    corners = loop.within_initial(np.random.default_rng(0).choice([-1, 1], (_PROBES, loop.size)))
    corners = loop.begin(corners, loop.calm(corners))
    needed, central = [float(usual_steps(plant))], near_operating_point(loop, point)
    for index in range(len(central.state)):
        needed += _local_times(loop, central[index], corners, scale)
    if plant.states <= _MOST_PROBED_STATES:
        probes = linearise(loop, np.unique(corners, axis=0))
        for index, corner in enumerate(probes.state):
            # A mode may stand still at one corner by chance, and be quick all around it.
            settling, leaving = _local_times(loop, probes[index], corner[None], scale)
            needed += [min(settling, most_steps(plant)), leaving]
    return max(needed)


def _local_times(
    loop: ClosedLoop, local: Linearisation, starts: np.ndarray, scale: np.ndarray
) -> tuple[float, float]:
    """For a linearised loop: the steps to settle, and to see any of the `starts` leave."""
    plant, n = loop.plant, loop.moving
    M, at = local.M[:n, :n], local.state[:n]
    rates = np.log(np.linalg.eigvals(M).astype(complex))
    rates = np.abs(np.where(np.abs(rates.real) > 1e-12, rates.real, rates.imag))
    settling = _TIME_CONSTANTS / rates[rates > 1e-12].min(initial=np.inf)

    # After 2ᵏ steps, `added` holds what the offset and each steady signal have added.
    offset = local.following[:n] - at
    added = np.column_stack(
        [offset * (np.abs(offset) > 1e-13 * (scale[:n] + np.abs(at))), local.D[:n]]
    )
    waiting, leaving = np.ones(len(starts), bool), 0.0
    for doubling in range(_DOUBLINGS):
        states, spread = at + (starts[:, :n] - at) @ M.T + added[:, 0], np.abs(added[:, 1:]).sum(1)
        ends = np.tile(local.state, (2, len(states), 1))
        ends[..., :n] = states - spread, states + spread
        inside = loop.may_rest(ends, local.inputs).all(0) | (2.0**doubling < plant.last_step)
        leaving = 4 * 2.0**doubling if (waiting & ~inside).any() else leaving
        waiting &= inside
        if not (waiting.any() and M.any()):
            break
        added, M = added + M @ added, M @ M
    return float(settling), leaving
