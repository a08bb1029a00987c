"""The same rollouts through the torch step: the reference, and the fallback for any device."""

import torch
from torch import Tensor

from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.kernels.closed_loop import ClosedLoop
from distill.sim.starts import hold_bits
from distill.sim.tensors import torch_operations

_STATES_PER_BATCH = 1 << 22


class TorchKernel:
    def __init__(self, plant: Plant, dtype: torch.dtype, finals: bool = False) -> None:
        self._plant, self._dtype, self._finals = plant, dtype, finals

    def __call__(
        self, laws: Law, starts: Tensor, gains: Tensor, noise: Tensor, steps: int
    ) -> Tensor:
        size = max(_STATES_PER_BATCH // starts.numel(), 1)
        parts = (laws[at : at + size] for at in range(0, len(laws), size))
        return torch.cat([self._run(part, starts, gains, noise, steps) for part in parts], dim=1)

    def _run(self, laws: Law, starts: Tensor, gains: Tensor, noise: Tensor, steps: int) -> Tensor:
        plant, operations = self._plant, torch_operations(starts.device, self._dtype)
        state, hold = starts.expand(len(laws), -1, -1), hold_bits(steps, len(noise))
        loop = ClosedLoop(plant, laws, gains[:, None], operations, torch.finfo(self._dtype).max)
        outputs, figures = loop.start(state)
        for time in range(steps):
            push = noise[time >> hold].T if noise.numel() else None
            state, outputs, figures = loop.step(state, outputs, push, figures)
        results = *figures.results(plant), *(state.unbind(-1) if self._finals else ())
        return torch.stack([result.expand(state.shape[:2]) for result in results])
