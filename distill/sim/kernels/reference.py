"""The same rollouts through the torch step: the reference, and the fallback for any device."""

from functools import cache, partial

import torch
from torch import Tensor

from distill.core.devices import Chunks, breadth
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.kernels.closed_loop import ClosedLoop
from distill.sim.kernels.noise import Noise
from distill.sim.tensors import torch_operations

_STATES_PER_BATCH = 1 << 22


class TorchKernel:
    def __init__(
        self, plant: Plant, dtype: torch.dtype, finals: bool = False, regions: int = 1
    ) -> None:
        """It takes laws of any number of `regions`."""
        self._plant, self._dtype, self._finals = plant, dtype, finals
        self._operations = cache(partial(torch_operations, dtype=dtype))

    def __call__(
        self, laws: Law, starts: Tensor, gains: Tensor, noise: Noise, steps: int
    ) -> Tensor:
        chunks = Chunks(_STATES_PER_BATCH * breadth(starts.device) ** 2 // starts.numel())
        parts = chunks.map(lambda at: self._run(laws[at], starts, gains, noise, steps), len(laws))
        return torch.cat(parts, dim=1)

    def _run(self, laws: Law, starts: Tensor, gains: Tensor, noise: Noise, steps: int) -> Tensor:
        plant, operations = self._plant, self._operations(starts.device)
        state = starts.expand(len(laws), -1, -1)
        loop = ClosedLoop(plant, laws, gains[:, None], operations, torch.finfo(self._dtype).max)
        outputs, figures = loop.start(state)
        for time in range(steps):
            push = noise.table[time // noise.hold].T if len(plant.disturbed) else None
            state, outputs, figures = loop.step(state, outputs, push, figures)
        results = *figures.results(plant), *(state.unbind(-1) if self._finals else ())
        return torch.stack([result.expand(state.shape[:2]) for result in results])
