"""Safety by simulation, on the fused kernels."""

from dataclasses import dataclass

import numpy as np
import torch

from distill.core.devices import resolve_device
from distill.core.progress import progress
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.plants.requirements import is_met
from distill.sim.kernels.rollouts import Rollouts
from distill.sim.starts import Starts
from distill.verification.demands import demanding_starts, worst_starts
from distill.verification.timescales import MOST_STEPS, steps_needed, usual_steps

_FIRST_STEPS, _GROWTH, _FEWEST_STARTS = 64, 8, 32


@dataclass(frozen=True)
class Sample:
    """The last and longest run of a check. It ends with the first in which a start fails."""

    starts: Starts
    steps: int
    margin: np.ndarray  # [S]
    length: np.ndarray  # [S]
    long_enough: bool  # for the loop's own time scales

    @property
    def left(self) -> np.ndarray:
        return ~is_met(self.margin)

    @property
    def passed(self) -> bool:
        return self.long_enough and not self.left.any()

    def by_danger(self) -> np.ndarray:
        """Indices, worst first but spread out: near neighbours of a worse start come later."""
        starts, order = self.starts, np.lexsort((self.margin, self.length))
        assert starts.pushes is not None
        first_pushes = np.vstack([push(np.zeros(1, int)) for push in starts.pushes])
        above = starts.states > np.median(starts.states, axis=0)
        sides = np.column_stack([above, starts.gains, first_pushes])[order]
        first = np.zeros(len(order), bool)
        first[np.unique(sides, axis=0, return_index=True)[1]] = True
        return np.concatenate([order[first], order[~first]])


class Sampler:
    def __init__(
        self, plant: Plant, gains: list[float], rng: np.random.Generator, device: str
    ) -> None:
        self._plant, self._gains, self._pool = plant, gains, demanding_starts(plant, gains, rng)
        self.rollouts = Rollouts(plant, resolve_device(device), torch.float64)

    def check(self, law: Law) -> Sample:
        """Runs grow longer until one fails. Past the usual length they keep the worst starts."""
        plant, law, usual = self._plant, law.numpy(), usual_steps(self._plant)
        needed = steps_needed(plant, law, self._gains)
        worst = worst_starts(plant, law, self._gains, usual)
        starts, steps, last = worst + self._pool, _FIRST_STEPS, int(min(needed, MOST_STEPS))
        while True:
            progress("checking every start", steps, last)
            outcome = self.rollouts.once(law[None], starts, steps)
            margin, length = (field[0].cpu().numpy() for field in (outcome.margin, outcome.length))
            sample = Sample(starts, steps, margin, length, steps >= int(needed))
            if steps == last or sample.left.any():
                return sample
            if steps >= usual:
                kept = max(len(starts) // _GROWTH, _FEWEST_STARTS)
                starts = worst + starts[sample.by_danger()[:kept]]
            steps = min(_GROWTH * steps, usual if steps < usual else last)
