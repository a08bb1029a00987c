"""Safety by simulation, on the fused kernels."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from distill.core.devices import resolve_device
from distill.core.progress import progress
from distill.laws.law import Law
from distill.plants.disturbances import Schedule, SquareWave
from distill.plants.plant import Plant
from distill.plants.requirements import is_met
from distill.sim.kernels.rollouts import Outcome, Rollouts
from distill.sim.starts import Starts
from distill.verification.demands import demanding_starts, worst_starts
from distill.verification.exploring import explore, lowest
from distill.verification.linear import states_that_matter
from distill.verification.replay import tally_of
from distill.verification.timescales import Spread, most_steps, steps_needed, usual_steps
from distill.verification.verdicts import Refuted

_FIRST_STEPS, _GROWTH, _FEWEST_STARTS = 64, 8, 32
_CLOSE_LOOKS = 256  # starts that are run again as episodes are


@dataclass(frozen=True)
class Sample:
    """The last and longest run of a check. It ends with the first in which a start fails."""

    starts: Starts
    steps: int
    margin: np.ndarray  # [S]
    length: np.ndarray  # [S], up to and with the step that fails
    long_enough: bool  # for the loop's own time scales
    overlooked: float = (
        0.0  # by how much the kernel's margin was too high, where that hid a failure
    )

    @property
    def failed(self) -> np.ndarray:
        return ~is_met(self.margin)

    @property
    def passed(self) -> bool:
        return self.long_enough and not self.failed.any()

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
        self._rng = rng
        self.rollouts = Rollouts(plant, resolve_device(device), torch.float64, finals=True)

    def remember(self, failure: Refuted) -> None:
        """Try that start too from now on."""
        text, steady = failure.disturbance, SquareWave(np.ones(0), np.ones(0))
        push = Schedule.parse(text, self._plant) if text else steady
        self._pool += Starts(
            np.array([failure.state]),
            np.zeros(1, int),
            np.array([failure.gain]),
            np.array([push], object),
        )

    def check(self, law: Law) -> Sample:
        """Runs grow longer until one fails, or the loop has had its time and no longer spreads.

        Past the usual length they keep only the worst starts.
        """
        plant, law = self._plant, law.numpy()
        usual, most = usual_steps(plant), most_steps(plant)
        needed = steps_needed(plant, law, self._gains) if plant.endless else usual
        matters = states_that_matter(plant, law)
        if plant.timed:
            self._pool += explore(self.rollouts, law, self._pool, self._rng)
        worst = worst_starts(plant, law, self._gains, usual)
        starts, looked = worst + self._pool, not plant.continuous
        spread = Spread(plant, law, starts.states)
        steps = min(max(_FIRST_STEPS, plant.last_step), usual) if plant.endless else usual
        while True:
            progress("checking every start", steps, max(steps, int(min(needed, most))))
            outcome = self.rollouts.once(law[None], starts, steps)
            fields = outcome.margin, outcome.lasted, outcome.final
            margin, length, final = (field[0].cpu().numpy() for field in fields)
            if not is_met(margin).all():
                return Sample(starts, steps, margin, length, long_enough=False)
            spreading = plant.endless and spread.goes_on(final, steps, last=steps == most)
            settled = steps >= needed and not spreading
            sample = Sample(starts, steps, margin, length, settled)
            if not looked and steps >= usual:
                sample, looked = self._look_closer(law, sample, outcome), True
            if settled or steps == most or sample.failed.any():
                return sample
            if steps < usual:
                steps = min(_GROWTH * steps, usual)
            else:
                kept = sample.by_danger()[: max(len(starts) // _GROWTH, _FEWEST_STARTS)]
                extremes = np.append(final.argmin(0)[matters], final.argmax(0)[matters])
                steps = min(_GROWTH * steps, most)
                worst = worst_starts(plant, law, self._gains, steps)
                starts = worst + starts[np.union1d(kept, extremes)]

    def _look_closer(self, law: Law, sample: Sample, outcome: Outcome) -> Sample:
        """A kernel looks only at its substeps. Run the starts nearest to each clause again."""
        rows = lowest(outcome.margins[0].cpu().numpy(), _CLOSE_LOOKS)
        horizon = self._plant.interface.horizon
        tally = tally_of(self._plant, law, sample.starts[rows], sample.steps, horizon)
        if not (failed := tally.failed_at < np.inf).any():
            return sample
        rows, margin, length = rows[failed], sample.margin.copy(), sample.length.copy()
        margin[rows] = np.hstack(tally.margins)[failed].min(1, initial=0).clip(-1, -1e-12)
        length[rows] = np.ceil(tally.failed_at[failed]).clip(min=1)
        overlooked = float((sample.margin - margin)[rows].min())
        return replace(sample, margin=margin, length=length, overlooked=overlooked)
