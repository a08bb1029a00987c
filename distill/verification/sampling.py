"""Safety by simulation: the starts to try, and replaying the ones that fail."""

import numpy as np

from distill.core.seeds import search_seeds
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.starts import Starts
from distill.verification.verdicts import Refuted


def sampled_steps(plant: Plant) -> int:
    """How many steps stand in for "for ever" where there is no proof."""
    return max(20_000, plant.interface.horizon)


def demanding_starts(plant: Plant, gains: list[float], rng: np.random.Generator) -> Starts:
    """The corners, and 1,024 states of which most lie on faces and edges, at each gain."""
    spread = rng.uniform(1, 2, (1024, 1)) * rng.uniform(-1, 1, (1024, plant.interface.states))
    states = np.vstack([plant.corners(1024, rng), plant.within_initial(spread.clip(-1, 1))])
    seeds = search_seeds(rng, len(states) * len(gains))
    return Starts(np.tile(states, (len(gains), 1)), seeds, np.repeat(gains, len(states)))


def replay(plant: Plant, law: Law, start: Starts, steps: int) -> Refuted | None:
    """Step one start as `evaluate` would, and say where it leaves the safe box, if it does."""
    (state,), (seed,), (gain,) = start
    x = state
    with np.errstate(all="ignore"):
        for step, noise in enumerate(plant.noise(start.seeds, np.arange(steps))[:, 0], 1):
            x, _ = plant.step(x, law.outputs(x), gain, noise)
            if not plant.safe.holds(x):
                return Refuted(state.tolist(), plant.safe.broken(x), step, int(seed), float(gain))
    return None
