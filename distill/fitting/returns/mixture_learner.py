"""DAgger for several laws, whose gradients go on from round to round.

A few laws cannot follow the teacher everywhere, so what matters most is which states count.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.fitting.context import Context
from distill.fitting.data import Data
from distill.fitting.match.critic_labels import sensitivities
from distill.fitting.match.whitening import Samples
from distill.fitting.regions.mixture import Mixture, Phase
from distill.fitting.returns.simulator import Simulator
from distill.laws.law import Law

_ROUNDS, _MOST_STEPS = 30, 20_000  # rounds that would fill the budget, and steps in one
_EFFORT = (0.25, 200, 2500)  # Adam's steps: for each of a round's, the fewest and the most
_RATE = 0.04  # as each round begins. If it fell from round to round, the boundaries would freeze.
_RIVALS, _RIVAL_ROUNDS, _RIVAL_RATE = 4, (0, 3, 6), 0.06  # fresh starts, which may take over
_SHARPNESS = 4  # of the gate, once it has no more rivals
_FADING = 0.88  # of a state's weight, in each round
_EARLY_WEIGHT, _EARLY_STEPS = 3, 30  # every episode must get through its first few steps
_RECOVERY = 10  # steps after leaving the teacher's states, in which a law may still get back


class MixtureLearner:
    """A learner for DAgger, whose rounds should each run so many `episodes`."""

    def __init__(
        self, simulator: Simulator, data: Data, one: Law, regions: int, context: Context
    ) -> None:
        (samples,), self._times = data.plain.parts, data.episodes.trace.step
        self._teacher, generator = simulator.task.need_teacher(), context.generator(samples.states)
        self._mixture = Mixture(data.plain, one, regions, generator, root=True)
        felt = sensitivities(self._teacher, samples, self._times)
        self._usually = felt.mean().item() or 1.0
        self._table = self._mixture.table(samples, _stakes(felt / self._usually))
        remoteness = self._mixture.remoteness(self._table)
        self._edges = _edges(remoteness, self._times, simulator.task.horizon)
        self._ages, self._round = torch.ones_like(remoteness), 0
        steps = min(simulator.budget / _ROUNDS, _MOST_STEPS)
        self.episodes = max(round(steps / simulator.task.horizon), 2)
        self._effort = int(np.clip(_EFFORT[0] * steps, *_EFFORT[1:]))

    def fit(self) -> list[Law]:
        mixture, table, times = self._mixture, self._table, self._times
        odds = self._ages * (1 + _EARLY_WEIGHT * (-times / _EARLY_STEPS).exp())
        lately = pad(mixture.remoteness(table), (_RECOVERY, 0)).unfold(0, _RECOVERY + 1, 1).amin(1)
        odds, even = odds / (1 + (lately / self._edges[times]) ** 2), torch.ones_like(odds)
        if self._round in _RIVAL_ROUNDS:
            mixture.add_starts(_RIVALS)
            mixture.train(table, odds, even, Phase(2 * self._effort, _RIVAL_RATE))
            mixture.keep_best(table, odds)
        sharpness = _SHARPNESS if self._round > max(_RIVAL_ROUNDS) else 1
        mixture.train(table, odds, even, Phase(self._effort, _RATE, sharpness))
        self._round += 1
        return [mixture.law()]

    def add(self, samples: Samples, times: Tensor) -> None:
        felt = sensitivities(self._teacher, samples, times)
        fresh = self._mixture.table(samples, _stakes(felt / self._usually))
        self._table, self._times = torch.cat([self._table, fresh]), torch.cat([self._times, times])
        self._ages = torch.cat([_FADING * self._ages, torch.ones_like(fresh[:, 0])])


def _stakes(felt: Tensor) -> Tensor:
    """What a squared error counts for, where the critic feels it so many times as much as usual."""
    return (felt + 0.1).clamp(max=10) ** 3


def _edges(remoteness: Tensor, times: Tensor, horizon: int) -> Tensor:
    """For each step, how remote a state is that counts for half: as far as the teacher's rarest,
    or as its own at that time. States beyond that follow a fall, and no law will serve them."""
    sums, counts = times.bincount(remoteness, horizon), times.bincount(minlength=horizon)
    rarest = remoteness[:: len(times) // 1_000_000 + 1].quantile(0.95)
    return (1.2 * sums / counts.clamp(min=1)).maximum(0.8 * rarest) + 1e-9
