"""Looking for dangerous starts that a fixed set has missed.

A search can bend a large law around the starts that it is checked on, so each check needs new ones.
"""

from dataclasses import replace

import numpy as np

from distill.laws.law import Law
from distill.sim.kernels.rollouts import Rollouts
from distill.sim.starts import Starts

_WORK = 1e9  # operations in the first round
_FEWEST, _MOST, _KEPT = 512, 16_384, 192  # starts
_RADII = (0.4, 0.2, 0.1, 0.05)  # of the later rounds, as shares of the initial box


def explore(rollouts: Rollouts, law: Law, known: Starts, rng: np.random.Generator) -> Starts:
    """The least margins over one horizon: from fresh starts, and then from ever nearer the worst.

    Gains and disturbances are borrowed from the `known` starts.
    """
    plant, steps = rollouts.plant, rollouts.plant.interface.horizon
    work = steps * 4 * plant.stepping.substeps * (plant.step_size + 1)
    count = int(np.clip(_WORK / work, _FEWEST, _MOST))

    def worst_of(starts: Starts) -> Starts:
        margins = rollouts.once(law[None], starts, steps).margins[0].cpu().numpy()
        return starts[lowest(margins, _KEPT)]

    unit = rng.uniform(1, 1.5, (count, 1)) * rng.uniform(-1, 1, (count, plant.states))
    borrowed = known[rng.integers(len(known), size=count)]
    worst = worst_of(replace(borrowed, states=plant.within_initial(unit.clip(-1, 1))))
    for radius in _RADII:
        parents = worst[rng.integers(len(worst), size=count // 4)]
        moves = radius * np.ptp(plant.initial, axis=0) * rng.uniform(-1, 1, parents.states.shape)
        worst = worst_of(
            worst + replace(parents, states=(parents.states + moves).clip(*plant.initial))
        )
    return worst


def lowest(margins: np.ndarray, count: int) -> np.ndarray:
    """About so many rows of margins [S, K], with a share for each clause."""
    return np.unique(margins.argsort(0, kind="stable")[: -(-count // margins.shape[1])])
