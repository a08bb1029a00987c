"""Counting a law's switches while its episodes run."""

import torch
from torch import Tensor

from distill.evaluation.figures import Switching
from distill.laws.law import Law
from distill.sim.episodes import Moment


class Switches:
    """Shown each `Moment` that the law sees, sensor noise included."""

    def __init__(self, law: Law, episodes: int, device: torch.device) -> None:
        self._law = law.beside(like := torch.zeros(1, dtype=torch.float64, device=device))
        self._time, self._count, self._jump = like.repeat(law.regions), like.clone(), like.clone()
        self._regions = like.new_zeros(episodes, dtype=torch.long)
        self._actions = like.new_zeros(episodes, law.actions.size)

    def __call__(self, now: Moment, actions: Tensor) -> None:
        region = self._law.region(now.frames[:, -1])
        switched = (region != self._regions[now.episode]) & (now.step > 0)
        jumps = (actions - self._actions[now.episode]).abs().amax(1).nan_to_num(0)
        self._time += region.bincount(minlength=self._law.regions)
        self._count += switched.sum()
        self._jump = self._jump.maximum(jumps.where(switched, 0).max())
        self._regions[now.episode], self._actions[now.episode] = region, actions

    def figures(self, dt: float | None) -> Switching:
        rate = (self._count / self._time.sum()).item()
        jump = None if self._law.actions.discrete else self._jump.item()
        return Switching((self._time / self._time.sum()).tolist(), rate, dt and rate / dt, jump)
