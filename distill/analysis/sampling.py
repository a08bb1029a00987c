"""Safety by simulation: the starts to try, and replaying the ones that fail."""

from typing import NamedTuple

import numpy as np

from distill.core.seeds import search_seeds
from distill.sim.kernels.rollouts import Starts
from distill.sim.plant import Plant


class Failure(NamedTuple):
    state: list[float]
    bound: str
    step: int
    reset_seed: int
    gain: float


def long_run(plant: Plant) -> int:
    """How many steps stand in for "for ever" where there is no proof."""
    return max(20_000, plant.interface.horizon)


def demanding_starts(plant: Plant, gains: list[float], rng: np.random.Generator) -> Starts:
    """The corners, and 1,024 states of which most lie on faces and edges, at each gain."""
    spread = rng.uniform(1, 2, (1024, 1)) * rng.uniform(-1, 1, (1024, len(plant.scale)))
    states = np.vstack([plant.corners(1024, rng), plant.within_initial(spread.clip(-1, 1))])
    seeds = search_seeds(rng, len(states) * len(gains))
    return Starts(np.tile(states, (len(gains), 1)), seeds, np.repeat(gains, len(states)))


def replay(plant: Plant, matrix: np.ndarray, start: Starts, steps: int) -> Failure | None:
    """Step one start as `evaluate` would, and say where it leaves the safe box, if it does."""
    (state,), (seed,), (gain,) = start
    noise = plant.noise(start.seeds, np.arange(steps))[:, 0]
    x, actions, disturbed = state, plant.interface.actions, plant.disturbed
    with np.errstate(all="ignore"):
        for time in range(steps):
            x = plant.advance(x, gain * actions.apply(matrix[:, :-1] @ x + matrix[:, -1]))
            x[disturbed] += noise[time]
            if not plant.contains(x):
                return Failure(
                    state.tolist(), plant.broken_bound(x), time + 1, int(seed), float(gain)
                )
    return None
