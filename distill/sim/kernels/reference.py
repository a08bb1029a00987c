"""The same rollouts through the torch step: the reference, and the fallback for any device."""

import torch
from torch import Tensor

from distill.sim.environment import TorchPlant
from distill.sim.plant import EDGE, Plant


class TorchKernel:
    def __init__(self, plant: Plant) -> None:
        self._plant = plant

    def __call__(
        self, matrices: Tensor, starts: Tensor, gains: Tensor, noise: Tensor, steps: int
    ) -> Tensor:
        plant = TorchPlant(self._plant, matrices.device, matrices.dtype)
        parts = matrices.split(max(2**22 // starts.numel(), 1))
        return torch.cat([_run(plant, part, starts, gains, noise, steps) for part in parts], dim=1)


def _run(
    plant: TorchPlant, matrices: Tensor, starts: Tensor, gains: Tensor, noise: Tensor, steps: int
) -> Tensor:
    weights, bias = matrices[..., :-1].mT, matrices[:, None, :, -1]
    state, largest = starts.expand(len(matrices), -1, -1), torch.finfo(starts.dtype).max
    cost, length = matrices.new_zeros(2, *state.shape[:2])
    margin = torch.full_like(cost, largest)
    for time in range(steps):
        outputs = torch.baddbmm(bias, state, weights)
        state, paid = plant.step(
            state, outputs, gains[:, None], noise[time].T if noise.numel() else None
        )
        alive = margin >= -EDGE
        cost, length = cost + paid.where(alive, 0), length + alive
        margin = margin.minimum(plant.margins(state).amin(-1)).clamp(min=-largest)
    return torch.stack([cost, margin, length])
