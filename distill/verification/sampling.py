"""Safety by simulation, on the fused kernels."""

from dataclasses import dataclass

import numpy as np
import torch

from distill.core.devices import resolve_device
from distill.core.progress import progress
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.plants.requirements import is_met
from distill.sim.kernels.rollouts import Rollouts, select_kernel
from distill.sim.starts import Starts
from distill.verification.demands import demanding_starts, worst_starts
from distill.verification.proof import states_that_matter
from distill.verification.timescales import is_spreading, most_steps, steps_needed, usual_steps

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
        on = resolve_device(device), torch.float64
        self.rollouts = Rollouts(plant, *on, kernel=select_kernel(plant, *on, finals=True))

    def check(self, law: Law) -> Sample:
        """Runs grow longer until one fails, or the loop has had its time and no longer spreads.

        Past the usual length they keep only the worst starts.
        """
        plant, law = self._plant, law.numpy()
        usual, most = usual_steps(plant), most_steps(plant)
        needed, matters = steps_needed(plant, law, self._gains), states_that_matter(plant, law)
        worst = worst_starts(plant, law, self._gains, usual)
        starts, steps, seen = worst + self._pool, _FIRST_STEPS, plant.initial
        while True:
            progress("checking every start", steps, max(steps, int(min(needed, most))))
            outcome = self.rollouts.once(law[None], starts, steps)
            _, margin, length, final = (field[0].cpu().numpy() for field in outcome)
            if not is_met(margin).all():
                return Sample(starts, steps, margin, length, long_enough=False)
            # A state with no bound, such as a clock, may still be running when time is up.
            watched = matters if steps < most else plant.safe.bounded
            settled = (
                steps >= needed and not (is_spreading(plant, seen, final, steps) & watched).any()
            )
            sample = Sample(starts, steps, margin, length, settled)
            if settled or steps == most:
                return sample
            seen = np.stack([np.minimum(seen[0], final.min(0)), np.maximum(seen[1], final.max(0))])
            if steps < usual:
                steps = min(_GROWTH * steps, usual)
            else:
                kept = sample.by_danger()[: max(len(starts) // _GROWTH, _FEWEST_STARTS)]
                extremes = np.append(final.argmin(0)[matters], final.argmax(0)[matters])
                steps = min(_GROWTH * steps, most)
                worst = worst_starts(plant, law, self._gains, steps)
                starts = worst + starts[np.union1d(kept, extremes)]
