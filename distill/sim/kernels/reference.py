"""The same rollouts through the torch step: the reference, and the fallback for any device."""

import torch
from torch import Tensor

from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.plants.requirements import is_met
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
        state, largest = starts.expand(len(laws), -1, -1), torch.finfo(self._dtype).max
        cost, length = starts.new_zeros(2, *state.shape[:2])
        margin = torch.full_like(cost, largest)
        hold = hold_bits(steps, len(noise))
        for time in range(steps):
            push = noise[time >> hold].T if noise.numel() else None
            state, action = plant.step(state, laws.outputs(state), gains[:, None], push, operations)
            alive = is_met(margin)
            cost = cost + plant.step_cost(state, action, operations).where(alive, 0)
            length = length + alive
            margin = margin.minimum(plant.safe.margin(state, operations).nan_to_num(-largest))
        return torch.stack([cost, margin, length, *(state.unbind(-1) if self._finals else ())])
